"""``python -m benchmarks.revision REVISION [GROUP ...]``: the working tree's speed over a commit's.

Each side runs in a process of its own, and they take turns on the same files.
"""

import argparse
import contextlib
import gc
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import feedline as fl
from benchmarks.harness import figure, table, timed
from benchmarks.own_runs import GROUPS

_ROOT = Path(__file__).resolve().parents[1]
_TURN_SECONDS = 0.15


def serve(group: str, folder: str) -> None:
    """Says which runs it has, then times each that it is sent."""
    if not Path(fl.__file__).is_relative_to(Path.cwd()):
        raise RuntimeError(f"the wrong Feedline was imported: {fl.__file__}")
    runs = GROUPS[group](Path(folder))
    for run in runs.values():
        run()
    gc.collect()
    gc.freeze()  # Or a turn could pay for walking all of torch's objects.
    print(json.dumps(list(runs)), flush=True)
    for line in sys.stdin:
        gc.collect()
        print(timed(runs[line.strip()], None, _TURN_SECONDS)[0], flush=True)


@contextlib.contextmanager
def _side(tree: Path, group: str, folder: str) -> Iterator[tuple[Any, list[str]]]:
    code = f"from benchmarks.revision import serve; serve({group!r}, {folder!r})"
    environment = os.environ | {"PYTHONPATH": str(_ROOT)}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tree, env=environment, **pipes) as side:
        try:
            yield side, json.loads(side.stdout.readline())
        finally:
            side.terminate()  # Closing its input is not enough: peers' forked workers keep it open.


def _ask(side: Any, name: str) -> float:
    print(name, file=side.stdin, flush=True)
    return float(side.stdout.readline())


@contextlib.contextmanager
def _checked_out(revision: str) -> Iterator[Path]:
    command = ["git", "archive", revision, "feedline"]
    archive = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as tree, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(tree, filter="data")
        yield Path(tree)


def compare(group: str, other: Path, pairs: int, rounds: int) -> dict[str, list[list[float]]]:
    """For each run, our rate and theirs in each round. Processes differ, so there are several."""
    rates: dict[str, list[list[float]]] = {}
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
        for _ in range(pairs):
            with _side(other, group, folder) as (theirs, _), _side(_ROOT, group, folder) as ours:
                side, names = ours
                for name in names:
                    for number in range(rounds):
                        order = 1 if number % 2 else -1
                        pair = [_ask(each, name) for each in (side, theirs)[::order]]
                        rates.setdefault(name, []).append(pair[::order])
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--pairs", type=int, default=2, help="pairs of processes")
    parser.add_argument("--rounds", type=int, default=10, help="turns for each pair")
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"unknown group {unknown.pop()}; choose from {', '.join(GROUPS)}")
    columns: dict[str, dict[str, str]] = {
        "Now": {},
        options.revision: {},
        "Ratio": {},
        "Middle half": {},
    }
    with _checked_out(options.revision) as other:
        for group in options.groups or GROUPS:
            for name, pairs in compare(group, other, options.pairs, options.rounds).items():
                low, ratio, high = statistics.quantiles(ours / theirs for ours, theirs in pairs)
                medians = [figure(statistics.median(side)) for side in zip(*pairs, strict=True)]
                cells = [*medians, f"{ratio:.2f}×", f"{low:.2f} to {high:.2f}"]
                print(f"  {name}: {', '.join(cells)}", file=sys.stderr)
                for column, cell in zip(columns.values(), cells, strict=True):
                    column[name] = cell
    print(table("A second", columns))


if __name__ == "__main__":
    main()
