from feedline.core.runtime.chunks import ChunkSizer


def lengths(sizer, stop, row_bytes=0, row_seconds=0):
    found = []
    for span in sizer.spans(0, stop):
        assert span.start == sum(found)
        found.append(rows := span.stop - span.start)
        sizer.learn(rows, rows * row_bytes, rows * row_seconds)
    return found


def test_chunks_grow_up_to_the_tightest_limit():
    assert lengths(ChunkSizer(2, most_rows=20), 60) == [2, 8, 20, 20, 10]
    assert lengths(ChunkSizer(2, 20, most_bytes=100), 35, row_bytes=10) == [2, 8, 10, 10, 5]
    assert lengths(ChunkSizer(8, 20, 100, most_seconds=3), 15, 10, 1) == [8, 3, 3, 1]


def test_a_row_beyond_the_limit_is_still_read():
    assert lengths(ChunkSizer(4, most_bytes=1, least_rows=2), 8, row_bytes=10) == [4, 2, 2]


def test_a_short_last_chunk_teaches_nothing():
    sizer = ChunkSizer(100, most_seconds=1)
    sizer.learn(2, seconds=0.1)
    assert sizer.rows == 100
