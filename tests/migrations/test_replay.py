"""Every call is recorded, so any number of releases can be told apart by replaying them."""

import pickle

import numpy as np
import pytest

import feedline as fl
from feedline.migrations import releases
from feedline.pipelines.nodes.draw.shuffle import shuffle
from feedline.pipelines.nodes.select.split import split
from tests.stored import pinned
from tests.support import assert_same, epoch, numbered, whole, with_noise


def replayed(data, monkeypatch):
    monkeypatch.setattr(releases, "RELEASES", [releases.Release(1, {})])
    _, again = releases.as_released(data._built)
    assert again.built.node is not data._built.node
    return type(data)(again.built)


def words():
    return pinned.table().apply("select", fields=["id", "words"])


FURTHER = {
    "subset": lambda folder: words().subset([3, 1, 1]).repeat_each(2),
    "sample": lambda folder: words().sample("id", 30).with_meta(a=1),
    "reorder": lambda folder: words().reorder(lambda epoch, rng: rng.permutation(9)),
    "pack": lambda folder: words().pack("words", 8, whole=False).tracks(4),
    "bucket": lambda folder: words().shuffle().bucket("words", 4),
    "join": lambda folder: fl.join([words(), numbered(60)], on="id"),
}


@pytest.mark.parametrize("name", pinned.PIPELINES | FURTHER)
def test_replaying_a_pipeline_gives_it_again(name, tmp_path, monkeypatch):
    data = (pinned.PIPELINES | FURTHER)[name](tmp_path)
    assert pinned.record_pipeline(replayed(data, monkeypatch)) == pinned.record_pipeline(data)


@pytest.mark.parametrize("name", pinned.STREAMS)
def test_replaying_a_stream_gives_it_again(name, monkeypatch):
    stream = pinned.STREAMS[name]()
    assert pinned.record_stream(replayed(stream, monkeypatch)) == pinned.record_stream(stream)


def chain(split_seed=None, shuffle_seed=None):
    parts = numbered(40).split({"train": 0.5, "valid": 0.5}, seed=split_seed)
    return parts["train"].map(with_noise).shuffle(shuffle_seed)


@pytest.fixture
def two_releases(monkeypatch):
    """The last release split by another seed. The one before it also shuffled by another."""

    def seeded_by(seed):
        return lambda later, base, **arguments: later(base, **arguments | {"seed": seed})

    changes = {split: seeded_by(7)}, {shuffle: seeded_by(8)}
    monkeypatch.setattr(releases, "RELEASES", [releases.Release(1, each) for each in changes])


def begun(data, version):
    loader = data.loader(5)
    next(iter(loader))
    return loader.state_dict() | {"version": version}


@pytest.mark.usefixtures("two_releases")
@pytest.mark.parametrize("seeds", [(7, None), (7, 8)])
def test_each_release_has_its_own_changes_and_those_of_later_ones(seeds):
    state = begun(chain(*seeds), 1)
    for start in (5, 10):  # The state that is saved then resumes too.
        loader = chain().loader(5)
        with pytest.warns(fl.FeedlineWarning, match="earlier release.*split otherwise"):
            loader.load_state_dict(state)
        batch = next(iter(loader))
        expected = chain(*seeds).read(range(start, start + 5))
        assert_same({name: batch[name] for name in expected}, expected)
        state = loader.state_dict()


@pytest.mark.usefixtures("two_releases")
def test_a_state_that_no_release_would_have_saved_is_refused():
    for state in (begun(chain(7), 2), begun(chain(None, 8), 1)):
        with pytest.raises(fl.CheckpointError, match="another pipeline"):
            chain().loader(5).load_state_dict(state)


@pytest.mark.filterwarnings("error")
def test_an_old_state_that_matches_is_saved_as_a_new_one():
    loader = chain().loader(5)
    loader.load_state_dict(begun(chain(), 1))
    assert loader.state_dict() == begun(chain(), 2)
    assert chain().loader(5).state_dict()["version"] == 2


@pytest.mark.usefixtures("two_releases")
def test_calls_after_pickling_are_still_replayed():
    loader = pickle.loads(pickle.dumps(numbered(40))).shuffle().loader(5)
    with pytest.warns(fl.FeedlineWarning, match="earlier release"):
        loader.load_state_dict(begun(numbered(40).shuffle(8), 1))
    assert next(iter(loader))["id"].tolist() == epoch(numbered(40).shuffle(8))[5:10]


def test_an_argument_need_not_be_picklable():
    data = numbered(9).subset(number for number in (4, 2))
    assert np.array_equal(whole(pickle.loads(pickle.dumps(data)))["id"], [4, 2])
