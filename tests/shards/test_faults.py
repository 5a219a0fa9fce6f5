"""Damage, kills and full disks never give a wrong, lost or repeated sample."""

import errno
import multiprocessing
import os
import signal

import numpy as np
import pytest

import feedline as fl
from feedline.storage.cache.page_cache import HugePageWriter
from tests.support import assert_same, contents, whole, with_noise


def data():
    return fl.source("gaussian", size=240, shape=200).map(with_noise, thread_safe=True).balance()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    data().write(folder, 20)
    return contents(folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*indexed anew")
def test_six_hundred_cuts_and_bit_flips(tmp_path):
    rng, source = np.random.default_rng(0), data().take(12)
    source.write(tmp_path, 4)
    sound, samples, seen_on_reading = contents(tmp_path), whole(source), 0
    for number in range(600):
        name = rng.choice([name for name in sound if name != "index.json"])
        damaged, at = bytearray(sound[name]), int(rng.integers(len(sound[name])))
        if number % 2:
            damaged[at] ^= 1 << rng.integers(8)
        else:
            del damaged[at // 512 * 512 if number % 4 else at :]
        (tmp_path / name).unlink(), (tmp_path / name).write_bytes(damaged)
        try:
            # A flip in a header or in padding changes no sample, and is for verify to find.
            # So is any fault of a sidecar, which is rebuilt.
            assert_same(whole(fl.open(tmp_path)), samples)
            assert number % 2 or name.endswith(".idx")
        except fl.ShardError as error:
            assert name in str(error)  # noqa: PT017
            seen_on_reading += 1
        (fault,) = fl.verify(tmp_path)
        assert name in fault
        others = {
            path: path.stat().st_ino for path in tmp_path.glob("shard*") if path.stem != name[:-4]
        }
        source.write(tmp_path, 4, workers=0)
        assert contents(tmp_path) == sound
        assert others == {path: path.stat().st_ino for path in others}
    assert seen_on_reading > 150


def test_a_flipped_bit_in_the_index_is_seen_or_harmless(tmp_path):
    samples = whole(data().take(12).write(tmp_path, 4))
    sound, refused = (tmp_path / "index.json").read_bytes(), 0
    for at in range(0, len(sound), 7):
        (tmp_path / "index.json").write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        try:
            assert_same(whole(fl.open(tmp_path)), samples)
        except fl.ShardError:
            refused += 1
    assert refused > len(sound) // 9


def write_until_killed(folder, calls):
    """Dies at one of the system calls by which files appear."""
    counter = iter(range(calls, -1, -1))

    def fatal(call):
        return lambda *arguments: call(*arguments) if next(counter, 0) else os.kill(os.getpid(), 9)

    os.fsync, os.replace = fatal(os.fsync), fatal(os.replace)
    data().write(folder, 20, workers=calls % 3)


@pytest.mark.slow
def test_twenty_kills_of_a_writer(expected, tmp_path):
    for number, calls in enumerate(np.random.default_rng(0).permutation(51)[:20].tolist()):
        folder = tmp_path / str(number)
        writer = multiprocessing.get_context("fork").Process(
            target=write_until_killed, args=(folder, calls)
        )
        writer.start(), writer.join()
        assert writer.exitcode == -signal.SIGKILL
        with pytest.raises(fl.ShardError, match="unfinished|no shard set"):
            fl.open(folder)
        data().write(folder, 20)
        assert contents(folder) == expected


def test_a_full_disk(expected, tmp_path, monkeypatch):
    room, write = iter(range(9, -1, -1)), HugePageWriter.write

    def filling(*arguments):
        if not next(room, 0):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(HugePageWriter, "write", filling)
        with pytest.raises(fl.ShardError, match="No space left.*same write continues"):
            data().write(tmp_path, 20)
    data().write(tmp_path, 20)
    assert contents(tmp_path) == expected


def write_part(folder, number):
    os.environ |= {
        "SLURM_ARRAY_TASK_ID": f"{number + 1}",
        "SLURM_ARRAY_TASK_MIN": "1",
        "SLURM_ARRAY_TASK_COUNT": "5",
    }
    return data().write(folder, 20, part="auto") is not None


def test_parts_at_the_same_time(expected, tmp_path):
    with multiprocessing.get_context("fork").Pool(5) as pool:
        assert any(pool.starmap(write_part, [(tmp_path, number) for number in range(5)]))
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"part": (2, 2)}, "count from 0 to 1"),
        ({"part": (0, 2), "overwrite": True}, "Remove the old set"),
        ({"part": "auto"}, "needs torchrun"),
        ({"executor": "dask"}, "unknown executor"),
    ],
)
def test_bad_divisions(options, message, tmp_path):
    with pytest.raises(fl.UsageError, match=message):
        data().write(tmp_path, **options)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_the_systems_refusal_to_write_is_raised():
    with open("/dev/full", "wb") as file, pytest.raises(OSError, match="No space left"):
        HugePageWriter(file).write(fl.Members(np.zeros(2**21, np.uint8), [2**21]))
