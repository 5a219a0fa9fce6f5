import numpy as np
import pytest
import torch

import feedline as fl
from tests.support import assert_same, epoch, numbered, whole

COUNTS = np.array([2, 0, 3, 1, 4, 0, 2, 5])
PAIRS = [(row, part) for row, count in enumerate(COUNTS) for part in range(count)]


def with_part(sample, part):
    return sample | {"part": part}


def pairs(data, number=0):
    return [*zip(epoch(data, number), epoch(data, number, "part"), strict=True)]


class Counted:
    """Notes the rows that are read."""

    def __init__(self):
        self.rows = []

    def __len__(self):
        return len(COUNTS)

    def column(self, name):
        return {"n": COUNTS}[name]

    def __getitem__(self, row):
        self.rows.append(row)
        return {"id": row, "x": np.full(4, row)}


@pytest.mark.parametrize("counts", [COUNTS, COUNTS.tolist(), COUNTS * 1.0, "n", "items"])
def test_counts_may_be_an_array_a_column_or_lengths(counts):
    data = numbered(8, n=COUNTS, items=[np.ones(n) for n in COUNTS]).expand(counts, with_part)
    assert pairs(data) == pairs(data, 3) == PAIRS


def test_a_column_spares_the_samples_and_a_read_gets_each_row_once():
    data = fl.source(source := Counted()).expand("n", with_part).shuffle()
    assert (len(data), source.rows) == (17, [])
    whole(data)
    assert sorted(source.rows) == np.flatnonzero(COUNTS).tolist()


@pytest.mark.parametrize("counts", ["n", 3])
def test_after_a_shuffle_the_parts_of_a_row_follow_each_other(counts):
    rows = numbered(8, n=COUNTS).shuffle()
    data = rows.expand(counts, with_part)
    for number in range(3):
        sizes = COUNTS if counts == "n" else [3] * 8
        assert pairs(data, number) == [(r, p) for r in epoch(rows, number) for p in range(sizes[r])]
    alike = [batch["part"].unique().tolist() for batch in data.batch("part", size=2).loader()]
    assert {*map(len, alike)} == {1}


def test_parts_stay_together_in_a_split_also_through_shards(tmp_path):
    parts = numbered(40).expand(np.arange(40) % 5 + 1, with_part)
    shards = parts.shuffle().write(tmp_path, 9)
    for data in (parts, shards):
        train, valid = (set(epoch(each)) for each in data.split({"a": 0.7, "b": 0.3}).values())
        assert not train & valid
        assert len(train | valid) == 40
    assert sorted(pairs(shards)) == pairs(parts)


def test_a_join_cannot_hide_the_parts_from_a_split():
    parts, scores = numbered(20).expand(3, with_part), fl.source([{"y": n} for n in range(60)])
    with pytest.raises(fl.UsageError, match="Put that part first"):
        fl.join([scores, parts]).split({"a": 0.5, "b": 0.5})
    names = fl.source([{"label": n, "name": str(n)} for n in range(3)])
    for joined in (fl.join([parts, scores]), fl.join([parts, names], on="label")):
        first, second = (set(epoch(each)) for each in joined.split({"a": 0.5, "b": 0.5}).values())
        assert (len(first), len(second - first)) == (10, 10)


def test_a_windowed_shuffle_keeps_the_parts_of_a_row_near(tmp_path):
    rows = numbered(60)
    for data, most in ((rows, 2 * 5), (rows.write(tmp_path, 3), 2 * 15)):
        ids = np.array(epoch(data.expand(5, with_part).shuffle(window=2, lanes=1)))
        assert max(np.ptp(np.flatnonzero(ids == row)) for row in range(60)) < most
        assert (np.diff(ids) != 0).mean() > 0.4


def test_each_part_has_its_own_draws_and_cannot_change_its_row():
    def drawn(sample, part, rng):
        return {"noise": rng.integers(2**62), "global": np.random.randint(2**62)}

    batch = numbered(5).expand(4, drawn).read(range(40))
    assert len({*batch["noise"], *batch["global"]}) == 80

    def spoil(sample, part):
        sample["x"] += 1

    with pytest.raises(fl.SampleError, match="sample 2 of Counted.*read-only"):
        fl.source(Counted()).expand(1, spoil)[2]

    def shifted(sample, part):
        sample["target"]["boxes"] += 1
        return sample

    tiles = fl.source([{"target": {"boxes": torch.zeros(1)}}]).expand(3, shifted)
    assert [sample["target"]["boxes"].item() for sample in tiles] == [1, 1, 1]
    notes = fl.source([{"note": {"seen": []}}])
    noted = notes.expand(3, lambda s, part: s["note"]["seen"].append(part) or s)
    assert [sample["note"]["seen"] for sample in noted] == [[0], [1], [2]]


def test_other_fields_pass_by_and_their_columns_run_no_function():
    calls = []

    def piece(sample, part):
        calls.append(part)
        return {"x": sample["x"][part]}

    rows = numbered(4, x=np.arange(8).reshape(4, 2), y=np.ones((4, 3)))
    data = rows.expand(2, piece, reads="x", writes="x")
    assert (data.column("id").tolist(), calls) == ([0, 0, 1, 1, 2, 2, 3, 3], [])
    batch = whole(data)
    assert (batch["x"].tolist(), batch.keys()) == ([*range(8)], {"id", "label", "x", "y"})
    assert_same(batch["y"], np.ones((8, 3)))


@pytest.mark.parametrize("counts", [2, "n"])
def test_all_parts_of_a_split_are_normalised_by_the_training_pieces(counts):
    x = np.random.default_rng(0).normal(size=(20, 2, 3))
    parts = numbered(20, x=x, n=np.full(20, 2)).split({"train": 0.5, "valid": 0.5})
    pieces = [each.expand(counts, lambda s, n: {"x": s["x"][n]}) for each in parts.values()]
    train, valid = (each.apply("normalize").meta["normalize"] for each in pieces)
    assert train == valid
    np.testing.assert_allclose(train["mean"], parts["train"].column("x").mean(axis=(0, 1)))
    with pytest.raises(fl.UsageError, match="name of a field"):
        parts["valid"].expand([2] * 10, with_part).apply("normalize")


def test_a_state_knows_the_counts_and_a_write_the_function(tmp_path):
    state = numbered(8).expand(COUNTS, with_part).loader(2).state_dict()
    with pytest.raises(fl.CheckpointError):
        numbered(8).expand(COUNTS[::-1], with_part).loader(2).load_state_dict(state)
    numbered(8).expand(2, lambda s, n: s | {"part": n}).write(tmp_path)
    with pytest.raises(fl.ShardError):
        numbered(8).expand(2, lambda s, n: s | {"part": -n}).write(tmp_path)


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (lambda p: p.expand([1, 2], with_part), "each of its 8 rows"),
        (lambda p: p.expand(COUNTS - 1, with_part), "row 1 has the count -1"),
        (lambda p: p.expand(COUNTS / 2, with_part), "row 2 has the count 1.5"),
        (lambda p: p.expand(COUNTS * 0, with_part), "add up to 0"),
        (lambda p: p.expand(0, with_part), "at least 1"),
        (lambda p: p.expand("m", with_part), "unknown field"),
        (lambda p: p.expand(2, "flip"), "expected a function"),
        (lambda p: p.shuffle().expand(COUNTS, with_part), "unclear which rows"),
        (lambda p: p.balance().expand("n", with_part), "follows balance"),
        (lambda p: p.map(lambda s, rng: {"n": rng.integers(99)}).expand("n", with_part), "random"),
        (lambda p: p.shuffle().expand(2, with_part).where("id", lambda i: i > 2), "after both"),
    ],
)
def test_refusals(chain, message):
    with pytest.raises(fl.UsageError, match=message):
        chain(numbered(8, n=COUNTS))


def test_chunks_are_counted_from_the_lengths_that_shards_know(tmp_path):
    documents = numbered(8, tokens=[np.arange(n) for n in 3 * COUNTS]).write(tmp_path)
    assert_same(documents.column("tokens_length"), 3 * COUNTS)
    cut = documents.map(lambda s: s | {"tokens": s["tokens"][:4]}, writes="tokens")
    assert_same(cut.column("tokens_length"), np.minimum(3 * COUNTS, 4))
    with pytest.raises(fl.UsageError, match="unknown field 'words_length'"):
        documents.column("words_length")


@pytest.mark.parametrize("declared", [{}, {"reads": "id", "writes": "part"}])
def test_parts_share_no_value_that_a_later_stage_may_change(declared):
    def count(sample):
        sample["x"] += 1
        sample["notes"]["seen"].append(1)
        return sample

    rows = [{"id": i, "x": np.zeros(i + 1), "notes": {"seen": []}} for i in range(2)]
    batch = whole(fl.source(rows).expand(2, with_part, **declared).map(count))
    assert [each.tolist() for each in batch["x"]] == [[1], [1], [1, 1], [1, 1]]
    assert batch["notes"] == [{"seen": [1]}] * 4


def test_counts_that_a_stage_changes_only_in_late_rows_are_refused_when_read():
    def draw(sample, rng):
        return sample | {"t": np.zeros(rng.integers(1, 9) if sample["id"] >= 64 else 2)}

    data = numbered(100).map(draw, writes="t").expand("t", with_part)
    assert len(epoch(data, 0)) == len(data)
    with pytest.raises(fl.SampleError, match="changes the field 't' from epoch to epoch"):
        epoch(data, 1)


def test_figures_are_not_measured_with_the_counts_of_other_rows():
    def shifted(sample, part):
        return {"x": np.float32([sample["id"] + part])}

    train = numbered(10).split({"train": 0.8, "valid": 0.2})["train"]
    counts = [0] * (len(train) - 1) + [5]
    kept = train.expand(counts, shifted).apply("normalize", field="x")
    assert kept.column("x").mean() == pytest.approx(0, abs=1e-6)
    backwards = train.subset(np.arange(len(train))[::-1]).expand(counts, shifted)
    with pytest.raises(fl.UsageError, match="are for other rows"):
        backwards.apply("normalize", field="x")
