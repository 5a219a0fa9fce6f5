"""A write never mixes or loses data."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from tests.support import assert_same, contents, numbered, whole
from tests.support.servers import s3_bucket, web_server


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket() as found:
        yield found


def times(factor, size=80):
    return numbered(size).map(lambda sample: {"x": sample["id"] * factor})


def race(rivals, place, **options):
    """Those whose write returned."""
    gate = threading.Barrier(len(rivals))

    def write(pipeline):
        gate.wait()
        try:
            return pipeline.write(place, 10, workers=0, **options) and pipeline
        except fl.ShardError:
            return None

    with ThreadPoolExecutor(len(rivals)) as pool:
        return list(filter(None, pool.map(write, rivals)))


@pytest.mark.slow
@pytest.mark.parametrize("differing", ["seed", "code"])
def test_of_two_different_writers_one_wins(differing, tmp_path):
    rivals = [numbered(80).shuffle(n) if differing == "seed" else times(n) for n in (1, 2)]
    for attempt in range(8):
        (winner,) = race(rivals, folder := tmp_path / str(attempt))
        winner.write(tmp_path / "alone", 10, overwrite=True)
        assert contents(folder) == contents(tmp_path / "alone")


@pytest.mark.slow
def test_of_two_different_writers_one_wins_on_s3(bucket):
    url, options, _ = bucket
    (winner,) = race([times(1), times(2)], f"{url}/race", storage_options=options)
    assert fl.verify(f"{url}/race", storage_options=options) == []
    assert_same(whole(fl.open(f"{url}/race", storage_options=options)), whole(winner))


def test_a_writer_whose_folder_is_taken_by_force_stops(tmp_path):
    def interrupted(sample):
        if sample["id"] == 50:
            times(2).write(tmp_path, 10, overwrite=True)
        return sample

    with pytest.raises(fl.ShardError, match="another write has taken"):
        numbered(80).map(interrupted).write(tmp_path, 10, workers=0)
    assert fl.verify(tmp_path) == []
    assert_same(whole(fl.open(tmp_path)), whole(times(2)))


def test_parts_made_by_different_code_are_not_published(tmp_path):
    times(1).write(tmp_path, 10, part=(0, 2))
    with pytest.raises(fl.ShardError, match="differs from what this pipeline gives now"):
        times(255).write(tmp_path, 10, part=(1, 2))
    with pytest.raises(fl.ShardError, match="unfinished"):
        fl.open(tmp_path)


def test_a_set_is_known_as_the_input_however_it_is_spelled(tmp_path):
    numbered(20).write(folder := tmp_path / "set", 10)
    (tmp_path / "link").symlink_to(folder)
    before = contents(folder)
    with web_server(folder) as server:
        for url in (tmp_path / "link", f"file://{folder}/", f"{folder}/../set", server.url):
            for copy in (fl.open(url).shuffle(), fl.stream(fl.open(url))):
                with pytest.raises(fl.ShardError, match="that this pipeline reads"):
                    copy.write(folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.slow
def test_an_s3_set_is_known_as_the_input_under_another_scheme(bucket):
    url, options, _ = bucket
    shards = numbered(20).write(f"{url}/in", storage_options=options)
    with pytest.raises(fl.ShardError, match="that this pipeline reads"):
        shards.write(f"{url}/in".replace("s3:", "s3a:"), overwrite=True, storage_options=options)
    assert fl.verify(f"{url}/in", storage_options=options) == []


@pytest.mark.slow
@pytest.mark.parametrize("start", [fl.source, fl.stream])
def test_memory_stays_within_a_few_large_samples(start, tmp_path):
    class Volumes:
        def __init__(self, size):
            self.size = size

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return {"x": np.full(self.size, range(12)[index], np.uint8)}

    def write(size):
        volumes = Volumes(size)
        given = volumes if start is fl.source else lambda: iter(volumes)
        start(given).write(tmp_path / str(size), 1, codecs={"x": "npy.zst"})

    write(10)
    tracemalloc.start()
    try:
        write(size := 2**27 + 1)
        assert tracemalloc.get_traced_memory()[1] < 6 * size
    finally:
        tracemalloc.stop()
