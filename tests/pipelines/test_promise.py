"""Each position yields the same sample, however it is read."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from tests.support import (
    epoch,
    global_rows,
    numbered,
    one_pass,
    ranks,
    rows_of,
    seeded,
    with_noise,
)

pytestmark = pytest.mark.filterwarnings("ignore:bucket")


def with_shares(pipeline, on=None):
    ids = np.arange(len(pipeline))[::-1]
    columns = {"shares": np.c_[ids % 5 + 0.5, ids % 2], **({on: ids} if on else {})}
    return fl.join([pipeline, fl.source("arrays", data=columns)], on=on)


def mixed_up(pipeline):
    def paint(sample):
        return sample | {
            "image": np.full((3, 4, 4), sample["id"], np.uint8),
            "soft": sample["id"] % 3,
        }

    painted = pipeline.map(paint).apply("rand_augment").apply("affine", degrees=30)
    return painted.apply("mixup", cutmix=1, classes=3, label="soft", distance=4)


def packed(pipeline, whole):
    def spelled(sample):
        return {name: np.full(sample["id"] % 7 + 1, sample[name]) for name in ("id", "noise")}

    rows = pipeline.map(spelled).pack(["id", "noise"], 5, whole)
    return rows.map(lambda row: {"id": row["id"].sum(), "noise": row["noise"][0]})


def piece(sample, part, rng):
    return sample | {"noise": sample["noise"] ^ int(rng.integers(2**62))}


def viewed(pipeline):
    def branch(view):
        return view.map(with_noise, writes="noise", thread_safe=True)

    views = pipeline.views({"a": branch, "b": branch})
    return views.map(lambda s: s | {"noise": s["a_noise"] ^ s["b_noise"]}, thread_safe=True)


CHAINS = {
    "expand": lambda p: p.expand((np.arange(len(p)) + 1) % 3, piece).shuffle(window=2),
    "expand of shuffled rows": lambda p: p.shuffle().expand(2, piece, thread_safe=True),
    "views": lambda p: viewed(p.shuffle()),
    "views of draws": lambda p: viewed(p.balance()).repeat_each(2),
    "pack": lambda p: packed(p, True).shuffle(),
    "pack and cut": lambda p: packed(p, False),
    "bucket": lambda p: p.shuffle().bucket("id", 4, pool=3),
    "bucket of draws": lambda p: p.balance().bucket("noise", 3, pool=2),
    "plain": lambda p: p,
    "shuffle": lambda p: p.shuffle(seed=3),
    "windowed": lambda p: fl.concat([p, p]).shuffle(window=1, lanes=2),
    "balance": lambda p: p.balance(),
    "windowed balance": lambda p: p.balance(window=2),
    "mix": lambda p: fl.mix([p.shuffle(), p.take(1)], [3, 1]),
    "redraw": lambda p: p.shuffle().redraw(lambda sample, rng: rng.random() < 0.5),
    "where": lambda p: p.shuffle().where("label", lambda label: label == 0),
    "repeat": lambda p: p.shuffle().take(7).repeat(3).shuffle(),
    "rare classes": lambda p: p.balance("id", {n: 1 + 99 * (n == 0) for n in range(len(p))}),
    "rare part": lambda p: fl.mix([p.shuffle(), p.take(1), p], [99, 1, 3]),
    "changing mix": lambda p: fl.mix([p.shuffle(), p], {0: [9, 1], 13: [0, 1], 50: [1, 99]}),
    "changing lanes": lambda p: fl.mix([p.shuffle(window=1, lanes=2), p], {0: [1, 1], 9: [1, 3]}),
    "sample": lambda p: p.sample(np.arange(len(p)) % 4 + 0.3),
    "windowed sample": lambda p: fl.concat([p, p]).sample(np.arange(2 * len(p)) + 1, window=1),
    "shares": lambda p: with_shares(p).balance("shares", max_repeats=3),
    "joint classes": lambda p: p.balance(["label", "id"]),
    "subset": lambda p: p.subset(np.arange(len(p) + 3)[::-1] // 2 % len(p)),
    "reorder": lambda p: p.reorder(lambda epoch, rng: rng.integers(len(p), size=len(p))),
    "draws of repeats": lambda p: p.subset(np.arange(2 * len(p)) // 2).sample([1] * 2 * len(p)),
    "repeat_each": lambda p: p.shuffle().take(30).repeat_each(3),
    "split by key": lambda p: p.split({"all": 1}, key="id")["all"].shuffle(),
    "mixup": lambda p: mixed_up(p.shuffle()),
    "mixup in order": lambda p: mixed_up(p),
    "join": lambda p: with_shares(p, on="id").shuffle(),
}
pipelines = st.builds(
    lambda name, size: CHAINS[name](numbered(size).map(with_noise, writes="noise")),
    st.sampled_from(sorted(CHAINS)),
    st.integers(1, 70),
)
worlds, workers = st.integers(1, 5), st.integers(0, 3)


def rows_at(pipeline, start, stop):
    """The reference: every position read alone."""
    samples = (pipeline.read([position]) for position in range(start, stop))
    return [(int(sample["id"][0]), int(sample["noise"][0])) for sample in samples]


def flat(steps):
    return [row for step in steps for row in step]


@pytest.mark.parametrize("chain", CHAINS)
def test_global_batches_are_the_same_for_any_world_and_workers(chain):
    pipeline = CHAINS[chain](numbered(131).map(with_noise, writes="noise", thread_safe=True))
    rows = rows_at(pipeline, 0, len(pipeline))
    expected = [rows[start : start + 60] for start in range(0, len(rows), 60)]
    for world_size in range(1, 6):
        for count in range(4):
            loaders = ranks(pipeline, world_size, 60 // world_size, workers=count)
            assert one_pass(loaders) == expected


@seeded
@given(pipelines, worlds, st.integers(1, 9), workers, st.sampled_from(["keep", "pad"]))
def test_passes_are_whole_epochs_in_equal_steps(pipeline, world_size, batch_size, count, tail):
    loaders = ranks(pipeline, world_size, batch_size, workers=count, tail=tail)
    size = len(pipeline)
    for number in range(2):
        steps = one_pass(loaders)
        assert [len(loader) for loader in loaders] == [len(steps)] * world_size
        assert flat(steps) == rows_at(pipeline, number * size, (number + 1) * size)


@seeded
@given(st.integers(1, 300), worlds, st.integers(1, 40), st.sampled_from([None, 1, 3]))
def test_each_sample_comes_exactly_once_an_epoch(size, world_size, batch_size, window):
    loaders = ranks(numbered(size).shuffle(window=window), world_size, batch_size)
    for _ in range(2):
        assert sorted(flat(one_pass(loaders))) == [(index,) for index in range(size)]


@pytest.mark.parametrize("chain", CHAINS)
def test_every_chain_resumes_under_other_layouts(chain):
    pipeline = CHAINS[chain](numbered(23).map(with_noise, writes="noise"))
    state, seen = pipeline.loader(1).state_dict(), []
    for world_size, batch_size in [(3, 2), (1, 7), (4, 5), (2, 9)] * 3:
        loaders = resumed(pipeline, state, world_size, batch_size)
        rows, state = next(run_and_save(loaders, 1))
        seen += rows
    assert seen == rows_at(pipeline, 0, len(seen))


def test_tracks_resume_under_other_layouts_of_their_width():
    pipeline = numbered(23).map(with_noise).tracks(4)
    state, seen = pipeline.loader(4).state_dict(), []
    for world_size in [1, 2, 4] * 4:
        loaders = resumed(pipeline, state, world_size, 4 // world_size)
        rows, state = next(run_and_save(loaders, 1))
        seen += rows
    assert seen == rows_at(pipeline, 0, 46)


def run_and_save(loaders, passes):
    """Each step's rows, and the state after it."""
    for _ in range(passes):
        for step in zip(*loaders, strict=True):
            states = [json.dumps(loader.state_dict()) for loader in loaders]
            assert len(set(states)) == 1
            yield global_rows(step), json.loads(states[0])


def resumed(pipeline, state, world_size, batch_size, **options):
    loaders = ranks(pipeline, world_size, batch_size, **options)
    for loader in loaders:
        loader.load_state_dict(state)
    return loaders


@pytest.mark.slow
@seeded
@given(pipelines, worlds, st.integers(3, 9), worlds, st.integers(1, 9), workers)
def test_resuming_at_any_step_equals_the_unbroken_run(
    pipeline, world_size, batch_size, new_world, new_batch, count
):
    run = list(run_and_save(ranks(pipeline, world_size, batch_size, workers=count), 2))
    everything = rows_at(pipeline, 0, 4 * len(pipeline))
    done = 0
    for rows, state in run:
        done += len(rows)
        loaders = resumed(pipeline, state, new_world, new_batch, workers=count)
        stop = (done // len(pipeline) + 1) * len(pipeline)
        assert loaders[0].epoch == done // len(pipeline)
        assert flat(one_pass(loaders)) == everything[done:stop]
        assert flat(one_pass(loaders)) == everything[stop : stop + len(pipeline)]


@pytest.mark.slow
@seeded
@given(pipelines, st.lists(st.tuples(worlds, st.integers(1, 9)), min_size=2, max_size=12))
def test_resuming_after_every_single_step(pipeline, layouts):
    state, seen = pipeline.loader(1).state_dict(), []
    for world_size, batch_size in layouts:
        # Saved again before any batch, as when a job dies twice in a row.
        state = resumed(pipeline, state, world_size, batch_size)[0].state_dict()
        rows, state = next(run_and_save(resumed(pipeline, state, world_size, batch_size), 1))
        seen += rows
    assert seen == rows_at(pipeline, 0, len(seen))


@pytest.mark.slow
@seeded
@given(pipelines, worlds, st.integers(1, 6), st.integers(1, 5))
def test_steps_run_on_across_epochs_and_resume(pipeline, world_size, batch_size, steps):
    run = list(run_and_save(ranks(pipeline, world_size, batch_size, steps=steps), 3))
    unbroken = [rows for rows, _ in run]
    assert flat(unbroken) == rows_at(pipeline, 0, 3 * steps * world_size * batch_size)
    for done, (_, state) in enumerate(run[: 2 * steps], 1):
        loaders = resumed(pipeline, state, 1, world_size * batch_size, steps=steps)
        assert one_pass(loaders) == unbroken[done : (done // steps + 1) * steps]


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 5, 8])
@pytest.mark.parametrize("weights", [[1, 1], [1, 1, 1, 1], [6, 3, 1]])
def test_class_shares_hold_on_every_rank(world_size, weights):
    pipeline = numbered(900, len(weights)).balance(weights=weights, size=5000 * world_size)
    for loader in ranks(pipeline, world_size, 500):
        labels = [label for batch in loader for (label,) in rows_of(batch, ["label"])]
        shares = np.bincount(labels) / len(labels)
        np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_pickled_pipeline_gives_the_same_samples(chain):
    pipeline = CHAINS[chain](numbered(20).map(lambda sample, rng: with_noise(sample, rng)))
    expected = epoch(pipeline, 1, "noise")
    copy = pickle.loads(pickle.dumps(pipeline))
    assert (epoch(copy, 1, "noise"), repr(copy)) == (expected, repr(pipeline))


def test_keys_differ_by_seed_epoch_stage_and_twin():
    base = numbered(50)
    once = base.map(with_noise)
    draws = [
        epoch(once, 0, "noise"),
        epoch(once, 1, "noise"),
        epoch(once.map(with_noise), 0, "noise"),
        epoch(base.map(with_noise, seed=1), 0, "noise"),
        epoch(numbered(50, 2).map(with_noise), 0, "noise"),
    ]
    assert len(set(flat(draws))) == 250
    assert len(set(epoch(fl.mix([once, once]), 0, "noise"))) == 100
    assert len(set(epoch(fl.concat([once, once]), 0, "noise"))) == 100


def test_a_stage_inherits_the_nearest_seed():
    def noise(pipeline):
        return epoch(pipeline, 0, "noise")

    shuffled = numbered(9).shuffle(seed=4)
    assert noise(shuffled.map(with_noise)) == noise(shuffled.map(with_noise, seed=4))
    assert noise(shuffled.map(with_noise)) != noise(shuffled.map(with_noise, seed=0))


def test_a_shard_set_has_keys_of_its_own(tmp_path):
    written = numbered(20).map(with_noise).write(tmp_path)
    assert not set(epoch(written, 0, "noise")) & set(epoch(written.map(with_noise), 0, "noise"))


def test_global_generators_are_left_alone():
    np.random.seed(1)
    expected = np.random.random()
    np.random.seed(1)
    list(numbered(20).balance().map(with_noise).loader(4))
    assert np.random.random() == expected


DRAWS = {
    "random": lambda: random.getrandbits(62),
    "numpy": lambda: int(np.random.randint(2**62)),
    "torch": lambda: int(torch.randint(2**62, ())),
}


class Drawing:
    """A source or a function, which draws for one sample in ``every``."""

    def __init__(self, size, draw, every, thread_safe):
        self.size, self.draw, self.every, self.thread_safe = size, draw, every, thread_safe

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = self.draw() if index % self.every == self.every - 1 else 0
        return {"id": index, "label": index % 2, "noise": noise}

    def __call__(self, sample):
        return self[sample["id"]]


class DrawingDataset(Drawing, torch.utils.data.Dataset):
    pass


class DrawingBatches(Drawing):
    def read(self, indices):
        return {name: [self[at][name] for at in indices.tolist()] for name in self[0]}


DRAWERS = {
    "class": lambda *given: fl.source(Drawing(*given)),
    "Dataset": lambda *given: fl.source(DrawingDataset(*given)),
    "read": lambda *given: fl.source(DrawingBatches(*given)),
    "map": lambda *given: numbered(given[0]).map(Drawing(*given), thread_safe=given[-1]),
}


@pytest.mark.filterwarnings("ignore:workers=2 is not used")
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
@pytest.mark.parametrize("every", [1, 37], ids=["always", "rarely"])
@pytest.mark.parametrize("generator", DRAWS)
@settings(seeded, max_examples=8)
@given(
    st.sampled_from(sorted(DRAWERS)),
    st.integers(1, 2),
    st.integers(1, 9),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_global_draws_keep_the_promise_and_leave_the_models_alone(
    generator, every, processes, drawer, world_size, batch_size, count, is_safe
):
    def build():
        return DRAWERS[drawer](80, DRAWS[generator], every, is_safe).shuffle()

    def models_draws(steps):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(step, [draw() for draw in DRAWS.values()]) for step in steps]

    loaders = ranks(build(), world_size, batch_size, workers=count, processes=processes)
    steps = models_draws(map(global_rows, zip(*loaders, strict=True)))
    for loader in loaders:
        loader.close()
    expected = rows_at(build(), 0, 80)
    assert flat(rows for rows, _ in steps) == expected
    assert len({noise for _, noise in expected} - {0}) == 80 // every
    assert steps == models_draws(rows for rows, _ in steps)
