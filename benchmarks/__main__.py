"""``python -m benchmarks [SUITE ...]`` prints each suite's table as Markdown."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import Settings, machine

SUITES = ("reading", "writing", "photos", "augmenting", "svrt", "landcover", "words")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--disk", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--ram", type=Path, default=Path("/dev/shm"), help="a RAM-backed folder")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}; choose from {', '.join(SUITES)}")
    settings = Settings(options.rounds, options.disk, options.ram)
    print(machine(), flush=True)
    for name in options.suites or SUITES:
        report = importlib.import_module(f"benchmarks.{name}").run(settings)
        print(f"\n## {name}\n\n{report}", flush=True)


if __name__ == "__main__":
    main()
