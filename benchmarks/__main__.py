"""``python -m benchmarks [SUITE ...]`` prints each suite's table as Markdown."""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Settings, machine
from benchmarks.publishing import publish
from benchmarks.sizes import be_quick, sized

# Real data first.
SUITES = (
    "encoded",
    "recipe",
    "views",
    "gil",
    "own_code",
    "stores",
    "fetched",
    "packing",
    "budgets",
    "tables",
    "landcover",
    "mosaic",
    "reading",
    "writing",
    "augmenting",
    "words",
    "svrt",
    "costs",
    "starting",
    "cold",
    "scale",
)
# Run only by name, since its figures mean something only on a GPU.
OPTIONAL = ("gpu",)


def main() -> None:
    names = ", ".join(SUITES + OPTIONAL)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {names}")
    parser.add_argument("--rounds", type=int, help="3 by default, and 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="small data, for rough figures")
    parser.add_argument("--disk", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--ram", type=Path, default=Path("/dev/shm"), help="a RAM-backed folder")
    parser.add_argument("--publish", action="store_true", help="put the tables and chart in docs/")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *OPTIONAL}:
        parser.error(f"unknown suite {unknown.pop()}; choose from {names}")
    if options.publish and (options.suites or options.quick):
        parser.error("the docs show one whole run, so --publish takes no suites and no --quick")
    if options.quick:
        be_quick()
    settings = Settings(options.rounds or sized(3, 1), options.disk, options.ram)
    reports = {"machine": machine()}
    print(reports["machine"], flush=True)
    for name in options.suites or SUITES:
        began = time.monotonic()
        reports[name] = importlib.import_module(f"benchmarks.{name}").run(settings)
        print(f"\n## {name}\n\n{reports[name]}", flush=True)
        print(f"  {name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if options.publish:
        publish(reports, settings.bars)


if __name__ == "__main__":
    main()
