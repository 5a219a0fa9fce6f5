"""What several test files share."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import settings

import feedline as fl

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests" / "stored" / "format-1"
JOBS = ROOT / "tests" / "support" / "jobs"

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "OMP_NUM_THREADS": "1"}

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def numbered(size, classes=3, **columns):
    """Samples that know their own index. Class 0 is the commonest."""
    ids = np.arange(size)
    labels = np.where(ids % 2, ids // 2 % classes, 0)
    return fl.source("arrays", data={"id": ids, "label": labels, **columns})


def with_noise(sample, rng):
    return {**sample, "noise": int(rng.integers(2**62))}


def epoch(pipeline, number=0, field="id"):
    size = len(pipeline)
    return pipeline.read(np.arange(number * size, (number + 1) * size))[field].tolist()


def rows_of(batch, fields=("id", "noise")):
    """The valid rows of a loader's batch, as tuples."""
    valid = batch["__valid__"]
    return list(zip(*(batch[f][valid].tolist() for f in fields if f in batch), strict=True))


def global_rows(batches, fields=("id", "noise")):
    """One step of every rank, back in the order of positions."""
    per_rank = [rows_of(batch, fields) for batch in batches]
    longest = max(map(len, per_rank))
    return [rows[place] for place in range(longest) for rows in per_rank if place < len(rows)]


def ranks(pipeline, world_size, batch_size, **options):
    return [
        pipeline.loader(batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def one_pass(loaders):
    return [global_rows(step) for step in zip(*loaders, strict=True)]


def assert_same(left, right):
    """Equal batches, samples, columns or values, dtypes included."""
    if isinstance(left, dict):
        assert left.keys() == right.keys()
        for name in left:
            assert_same(left[name], right[name])
    elif isinstance(left, list):
        assert len(left) == len(right)
        for ours, theirs in zip(left, right, strict=True):
            assert_same(ours, theirs)
    else:
        np.testing.assert_array_equal(np.asarray(left), np.asarray(right), strict=True)


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_identical(ours, theirs)
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same(found, expected)
    else:
        assert repr(found) == repr(expected)


def whole(pipeline):
    return pipeline.read(np.arange(len(pipeline)))


def contents(folder):
    """Without the notes of what a set was made from, which follow the times of files."""
    paths = (path for path in sorted(Path(folder).iterdir()) if not path.name.startswith(".made-"))
    return {path.name: path.read_bytes() for path in paths}


def as_released(data, commit):
    """The pipeline or stream as that release built it."""
    from feedline.migrations.releases import RELEASES, Replay

    count = ("4abc4dd", "ae291b4").index(commit) + 1
    return type(data)(Replay(data._built, RELEASES[:count]).built)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def python(*arguments, check=True, env=None, path=(), timeout=280, **options):
    """``path`` has more folders to import from."""
    folders = [*path, Path(__file__).with_name("startup"), os.getenv("PYTHONPATH", ROOT)]
    usual = {"COLUMNS": "200", "PYTHONPATH": os.pathsep.join(map(str, folders))}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | usual | (env or {}),
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def feedline(*arguments, **options):
    return python("-m", "feedline", *arguments, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(world_size, *arguments, port=None, **options):
    launcher = [f"--nproc-per-node={world_size}", "--master-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", *launcher, f"--master-port={port or free_port()}"]
    return python(*command, *arguments, env=ON_LOOPBACK, **options)
