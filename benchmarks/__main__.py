"""``python -m benchmarks [SUITE ...]`` prints each suite's table as Markdown."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import Settings, machine
from benchmarks.publishing import publish

SUITES = (
    "reading",
    "writing",
    "encoded",
    "packing",
    "photos",
    "tables",
    "augmenting",
    "recipe",
    "svrt",
    "landcover",
    "mosaic",
    "words",
    "costs",
    "cold",
    "scale",
)
# Run only by name, since its figures mean something only on a GPU.
OPTIONAL = ("gpu",)


def main() -> None:
    names = ", ".join(SUITES + OPTIONAL)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {names}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--disk", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--ram", type=Path, default=Path("/dev/shm"), help="a RAM-backed folder")
    parser.add_argument("--publish", action="store_true", help="put the tables and chart in docs/")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *OPTIONAL}:
        parser.error(f"unknown suite {unknown.pop()}; choose from {names}")
    if options.publish and options.suites:
        parser.error("the docs show one whole run, so --publish takes no suites")
    settings, reports = Settings(options.rounds, options.disk, options.ram), {"machine": machine()}
    print(reports["machine"], flush=True)
    for name in options.suites or SUITES:
        reports[name] = importlib.import_module(f"benchmarks.{name}").run(settings)
        print(f"\n## {name}\n\n{reports[name]}", flush=True)
    if options.publish:
        publish(reports, settings.gains)


if __name__ == "__main__":
    main()
