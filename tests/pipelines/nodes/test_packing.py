"""Packed rows against the documents that they were made from."""

import json
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.support import assert_same, ranks, seeded, whole

pytestmark = pytest.mark.kernels

#: A token says which document it belongs to, and where.
STRIDE = 10_000
both_ways = pytest.mark.parametrize("is_whole", [True, False])
some_lengths = st.lists(st.integers(0, 40), min_size=1, max_size=60).filter(any)


def documents(lengths, dtype=np.int64, **columns):
    tokens = [(n * STRIDE + 1 + np.arange(size)).astype(dtype) for n, size in enumerate(lengths)]
    return fl.source("arrays", data={"tokens": tokens, **columns})


def varied(count=600, longest=60):
    return np.random.default_rng(0).integers(1, longest, count)


def in_epoch(pipeline, number):
    return pipeline.read(np.arange(len(pipeline)) + number * len(pipeline))


def pieces_of(batch):
    """For each row, the tokens of its pieces."""
    rows = zip(batch["tokens"], batch["document_ids"], strict=True)
    return [[tokens[ids == n].tolist() for n in range(ids.max() + 1)] for tokens, ids in rows]


def rooms_by_best_fit(lengths, room):
    sizes = [min(room, size - start) for size in lengths for start in range(0, size, room)]
    rooms = []
    for size in sorted(sizes, reverse=True):
        fitting = min((each for each in rooms if each >= size), default=None)
        if fitting is not None:
            rooms.remove(fitting)
        rooms.append((fitting or room) - size)
    return sorted(rooms)


@seeded
@given(some_lengths, st.integers(1, 30), st.booleans(), st.integers(0, 5))
def test_each_token_comes_once_an_epoch(lengths, room, is_whole, number):
    batch = in_epoch(documents(lengths).pack("tokens", room, is_whole, pad=-7), number)
    is_padding = batch["document_ids"] == -1
    assert sorted(batch["tokens"][~is_padding]) == [
        t for d in documents(lengths) for t in d["tokens"]
    ]
    assert (batch["tokens"][is_padding] == -7).all()
    for pieces, positions, ids in zip(
        pieces_of(batch), batch["position_ids"], batch["document_ids"], strict=True
    ):
        sizes = [*map(len, pieces), (ids == -1).sum()]
        assert positions.tolist() == [place for size in sizes for place in range(size)]
        assert ids.tolist() == np.repeat([*range(len(pieces)), -1], sizes).tolist()
        assert all(piece == [*range(piece[0], piece[-1] + 1)] for piece in pieces)


@seeded
@given(some_lengths, st.integers(1, 30), st.integers(0, 3))
def test_whole_documents_are_packed_by_best_fit(lengths, room, number):
    batch = in_epoch(documents(lengths).pack("tokens", room), number)
    assert sorted((batch["document_ids"] == -1).sum(axis=1)) == rooms_by_best_fit(lengths, room)
    for piece in (piece for row in pieces_of(batch) for piece in row):
        document, start = divmod(piece[0] - 1, STRIDE)
        assert (start % room, len(piece)) == (0, min(room, lengths[document] - start))


def test_best_fit_is_not_first_fit():
    rows = pieces_of(whole(documents([7, 4, 4, 2]).pack("tokens", 10)))
    assert sorted([*map(len, row)] for row in rows) == [[4, 4, 2], [7]]


@seeded
@given(some_lengths, st.integers(1, 30))
def test_cut_documents_waste_nothing_and_go_on_in_the_next_row(lengths, room):
    packed = documents(lengths).pack("tokens", room, whole=False)
    assert len(packed) == -(-sum(lengths) // room)
    line = in_epoch(packed, 1)["tokens"].reshape(-1)[: sum(lengths)]
    assert (np.diff(line) != 1).sum() == np.count_nonzero(lengths) - 1


@both_ways
def test_the_next_epoch_and_another_seed_have_other_packs(is_whole):
    def shared_rows(batch):
        rows = (frozenset(piece[0] // STRIDE for piece in row) for row in pieces_of(batch))
        return {row for row in rows if len(row) > 1}

    data = documents(varied(3000))
    packed = data.pack("tokens", 128, is_whole)
    first = shared_rows(in_epoch(packed, 0))
    for other in (in_epoch(packed, 1), whole(data.pack("tokens", 128, is_whole, seed=1))):
        assert len(first & shared_rows(other)) < 0.02 * len(first)


CHAINS = {
    "alone": lambda packed: packed,
    "shuffle": lambda packed: packed.shuffle(),
    "window": lambda packed: packed.shuffle(window=1, lanes=2),
    "mix": lambda packed: fl.mix([packed.shuffle(), packed], [2, 1]),
}


@seeded
@given(some_lengths, st.booleans(), st.sampled_from(sorted(CHAINS)), st.data())
def test_rows_are_the_same_in_any_world_with_a_resume_at_every_step(lengths, is_whole, chain, draw):
    def build():
        return CHAINS[chain](documents(lengths).pack("tokens", 50, is_whole))

    reference, seen = build(), []
    state = reference.loader(1).state_dict()
    while len(seen) < 2 * len(reference):
        world_size, batch_size = draw.draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
        loaders = ranks(build(), world_size, batch_size, workers=0)
        for loader in loaders:
            loader.load_state_dict(json.loads(json.dumps(state)))
        step = [next(iter(loader)) for loader in loaders]
        rows = [batch["tokens"][batch["__valid__"]].tolist() for batch in step]
        seen += [own[n] for n in range(batch_size) for own in rows if n < len(own)]
        state = loaders[0].state_dict()
    assert seen == [reference.read([at])["tokens"][0].tolist() for at in range(len(seen))]


@both_ways
def test_aligned_fields_keep_their_dtypes_and_further_axes(is_whole):
    def more(sample):
        tokens = sample["tokens"]
        return sample | {"odd": tokens % 2 == 1, "pairs": np.c_[tokens, -tokens].astype("float32")}

    data = documents(varied(50), np.int32, label=np.arange(50)).map(more)
    batch = whole(data.pack(["tokens", "odd", "pairs"], 32, is_whole, pad={"pairs": 0.5}))
    assert list(batch) == ["tokens", "odd", "pairs", "position_ids", "document_ids"]
    tokens, is_padding = batch["tokens"], batch["document_ids"][..., None] == -1
    assert [batch[n].dtype for n in ("tokens", "position_ids", "document_ids")] == [
        "i4",
        "i8",
        "i4",
    ]
    assert_same(batch["odd"], tokens % 2 == 1)
    pairs = np.stack([tokens, -tokens], -1).astype("float32")
    assert_same(batch["pairs"], np.where(is_padding, np.float32(0.5), pairs))


@pytest.mark.parametrize("inner", [(), (3,), (1, 2)])
def test_shards_are_planned_from_their_sidecars_alone(tmp_path, inner):
    lengths = [0, 9, 10, 99, 100, 1000, 100_000, 5]
    arrays = [np.ones((size, *inner), np.uint16) for size in lengths]
    data = fl.source("arrays", data={"text": ["a"] * 8, "tokens": arrays})
    data.write(tmp_path, 3)
    stored = fl.open(tmp_path)
    for tar in sorted(tmp_path.glob("*.tar"))[1:]:  # The first shows which fields there are.
        tar.unlink()
    renamed = stored.apply("rename", tokens="ids").map(lambda sample: sample, writes="text")
    assert len(renamed.pack("ids", 2000, whole=False)) == -(-sum(lengths) // 2000)
    assert stored._node.lengths("tokens").tolist() == lengths


@both_ways
@pytest.mark.parametrize("codec", ["npy", "npy.zst"])
def test_shards_of_any_codec_give_every_token(tmp_path, codec, is_whole):
    data = documents(varied(100))
    batch = whole(data.write(tmp_path, 30, codecs={"tokens": codec}).pack("tokens", 64, is_whole))
    assert sorted(batch["tokens"][batch["tokens"] > 0]) == [t for d in data for t in d["tokens"]]


class Counted:
    def __init__(self, lengths, stated=None):
        self.lengths, self.stated, self.reads = lengths, stated or lengths, 0

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        self.reads += 1
        return {"tokens": np.ones(self.lengths[index], np.int64)}


class WithColumn(Counted):
    def column(self, name):
        return {"tokens_length": self.stated, "size": self.stated}[name]


class WithTrait(Counted):
    def feedline_lengths(self, field):
        return self.stated


@pytest.mark.parametrize(
    ("kind", "by", "reads"),
    [(Counted, None, 3), (WithColumn, None, 0), (WithColumn, "size", 0), (WithTrait, None, 0)],
)
def test_lengths_that_a_source_knows_spare_all_reads_but_a_look_at_its_fields(kind, by, reads):
    data = fl.source(source := kind([3, 5, 2] * 20))
    before = source.reads
    assert len(data.pack("tokens", 5, lengths=by)) == 40
    assert source.reads - before == 16 + 20 * reads


@pytest.mark.parametrize("stated", [[3, 4, 2], [3, 6, 2]])
def test_a_wrong_length_is_an_error_that_names_the_sample(stated):
    packed = fl.source(WithColumn([3, 5, 2], stated)).pack("tokens", 6)
    with pytest.raises(fl.SampleError, match=r"sample 1 of .*length 5, not .*Fix the column"):
        whole(packed)


def test_fields_of_other_lengths_are_refused():
    data = documents([3, 4], mask=[[1, 1, 1], [1]])
    with pytest.raises(
        fl.SampleError, match=r"'mask' has the length 1, not 4.*as long as 'tokens'"
    ):
        whole(data.pack(["tokens", "mask"], 8))


@both_ways
def test_rows_stay_within_neighbouring_blocks(is_whole):
    parts = [
        documents(varied(2000, 20)).map(lambda s, n=n: {"tokens": s["tokens"] * 0 + n})
        for n in (1, 2, 3)
    ]
    packed = fl.concat(parts).pack("tokens", 16, is_whole)
    assert len(packed.blocks) == 3
    for number, block in enumerate(
        np.split(whole(packed)["tokens"], np.cumsum(packed.blocks)[:-1])
    ):
        assert np.unique(block[:-1][block[:-1] > 0]).tolist() == [number + 1]


def test_augmentation_before_packing_is_new_each_epoch_and_one_for_all_pieces():
    data = documents([9]).map(lambda s, rng: {"tokens": s["tokens"] * 0 + rng.integers(1, 2**40)})
    packed = data.pack("tokens", 3)
    first, second = (np.unique(in_epoch(packed, n)["tokens"]).tolist() for n in (0, 1))
    assert [first, second] == data.read([0, 1])["tokens"][:, :1].tolist()


def test_a_shuffle_before_packing_shuffles_the_rows():
    data = documents(varied())
    packed, plain = data.shuffle().pack("tokens", 64), data.pack("tokens", 64)
    rows, unshuffled = whole(packed)["tokens"].tolist(), whole(plain)["tokens"].tolist()
    assert rows != unshuffled
    assert sorted(rows) == sorted(unshuffled)


@both_ways
def test_rows_are_named_pickled_and_written(tmp_path, is_whole):
    packed = documents(varied(40)).pack("tokens", 64, is_whole)
    batch = whole(packed)
    named = [f"sample {piece[0] // STRIDE} of arrays" for piece in pieces_of(batch)[3]]
    assert packed.names([3]) == ["; ".join(named)]
    assert_same(whole(pickle.loads(pickle.dumps(packed))), batch)
    assert_same(whole(packed.write(tmp_path)), batch)
    assert_same(packed.column("position_ids"), batch["position_ids"])


def test_a_failing_document_fails_its_own_row():
    def check(sample):
        assert sample["tokens"][0] // STRIDE != 7
        return sample

    good = documents(varied(40)).pack("tokens", 64)
    packed = documents(varied(40)).map(check, writes="other").pack("tokens", 64)
    with pytest.raises(fl.SampleError, match="sample 7 of") as caught:
        whole(packed)
    assert 7 * STRIDE + 1 in good[caught.value.position]["tokens"]


def test_a_state_is_refused_when_the_lengths_have_changed():
    def loader(cut):
        data = documents(varied()).map(lambda sample: {"tokens": sample["tokens"][:cut]})
        return data.pack("tokens", 64).loader(2)

    with pytest.raises(fl.CheckpointError, match="lengths"):
        loader(50).load_state_dict(loader(51).state_dict())


def cropped(sample, rng):
    return {"tokens": sample["tokens"][: rng.integers(1, 9)]}


REFUSED = {
    "Pack each part": lambda d: fl.mix([d, d]).pack("tokens", 8),
    r"follows balance\(\).*Pack each part": lambda d: d.balance().pack("tokens", 8),
    "changes the length": lambda d: d.map(cropped).pack("tokens", 8),
    "would pack the padding": lambda d: d.apply("pad", field="tokens").pack("tokens", 8),
    "must hold a sequence": lambda d: d.pack("label", 8),
    "'tokens'": lambda d: d.pack("token", 8),
    "unknown field 'mask'": lambda d: d.pack(["tokens", "mask"], 8)[0],
    "Tokenise text": lambda d: d.map(lambda s: {"text": "abc"}).pack("text", 8)[0],
    "cannot hold the fill -1": lambda d: d.pack("tokens", 8, pad=-1)[0],
    "unknown field 'mask' for the pad": lambda d: d.pack("tokens", 8, pad={"mask": 1}),
    "would see each other": lambda d: d.pack(["tokens", "attention_mask"], 8),
    "has 0 tokens": lambda d: documents([0, 0]).pack("tokens", 8),
    "whole number": lambda d: d.pack("tokens", 8, lengths="tokens"),
    "length of pack": lambda d: d.pack("tokens", 0),
    "True or False": lambda d: d.pack("tokens", 8, "no"),
    r"follows pack\(\)": lambda d: d.pack("tokens", 8).split({"a": 0.5, "b": 0.5}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_packed_is_refused(message):
    with pytest.raises(fl.UsageError, match=message):
        REFUSED[message](documents(varied(20), np.uint32, label=np.arange(20) % 2))


def test_very_long_documents_get_a_warning():
    with pytest.warns(UserWarning, match="every token about 500 times"):
        documents([5000]).pack("tokens", 10)
    with warnings.catch_warnings(action="error"):
        documents([500]).pack("tokens", 10)


def test_a_recipe_packs_buckets_and_lays_tracks(tmp_path):
    stored = documents(varied(40)).write(tmp_path / "set")
    chains = {
        'name = "pack"\nfield = ["tokens"]\nlength = 16\nwhole = false\npad = {tokens = 3}\n'
        '[[stages]]\nname = "tracks"\nn = 4': stored.pack("tokens", 16, False, 3).tracks(4),
        'name = "bucket"\nby = "tokens"\nsize = 4': stored.bucket("tokens", 4),
    }
    for stages, expected in chains.items():
        text = f'[source]\nname = "shards"\npath = "set"\n[[stages]]\n{stages}'
        (tmp_path / "recipe.toml").write_text(text)
        assert_same(whole(fl.load(tmp_path / "recipe.toml")), whole(expected))
