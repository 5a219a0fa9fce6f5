import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.support import assert_same, numbered, ranks, rows_of, seeded, with_noise


def documents(size, seed=0):
    lengths = np.random.default_rng(seed).lognormal(3, 0.8, size).clip(1, 200).astype(int)
    return numbered(size, n=lengths, tokens=[np.ones(n, np.int16) for n in lengths])


def uneven(epoch, rng):
    return np.split(rng.permutation(23), np.sort(rng.integers(24, size=7)))


CHAINS = {
    "budget": lambda p: p.shuffle().batch("tokens", budget=200).apply("pad", field="tokens"),
    "in order": lambda p: p.batch("n", budget=250.5),
    "size": lambda p: p.shuffle(window=1).batch("label", size=3),
    "draws": lambda p: p.balance().batch("n", budget=200),
    "mix": lambda p: fl.mix([p.shuffle(), p.take(2)]).batch("label", size=4),
    "parts": lambda p: p.shuffle().expand(2, lambda s, n: s).batch("n", budget=300),
    "taken": lambda p: p.batch("n", budget=200).take(17),
    "repeated": lambda p: p.batch("n", budget=200).repeat(2),
    "sampler": lambda p: fl.concat([p] * 23).reorder(uneven),
}


def chain(name, size):
    return CHAINS[name](documents(size)).map(with_noise, writes="noise", thread_safe=True)


def batches_of(step):
    return [rows for rows in map(rows_of, step) if rows]


def a_pass(loaders):
    return [rows for step in zip(*loaders, strict=True) for rows in batches_of(step)]


pipelines = st.builds(chain, st.sampled_from(sorted(CHAINS)), st.integers(1, 60))
worlds = st.integers(1, 5)


@seeded
@given(pipelines, worlds, st.integers(0, 2), st.sampled_from(["keep", "pad"]))
def test_batches_are_the_same_for_any_world_and_cover_each_epoch(data, world_size, workers, tail):
    alone, loaders = (
        data.loader(workers=0),
        ranks(data, world_size, None, workers=workers, tail=tail),
    )
    for number in range(2):
        lengths = {len(loader) for loader in loaders}
        batches = a_pass(loaders)
        assert batches == a_pass([alone])
        assert lengths == {-(-len(batches) // world_size)}
        every = data.read(number * len(data) + np.arange(len(data)))
        assert [row for rows in batches for row in rows] == [
            *zip(every["id"], every["noise"], strict=True)
        ]


@seeded
@given(pipelines, st.lists(worlds, min_size=2, max_size=14), st.sampled_from([None, 3]))
def test_a_resume_on_any_ranks_replays_nothing(data, world_sizes, steps):
    state, seen = data.loader(steps=steps).state_dict(), []
    for world_size in world_sizes:
        loaders = ranks(data, world_size, None, steps=steps, workers=0)
        for loader in loaders:
            loader.load_state_dict(state)
        seen += batches_of([next(iter(loader)) for loader in loaders])
        (text,) = {json.dumps(loader.state_dict()) for loader in loaders}
        state = json.loads(text)
    assert seen == a_pass([data.loader(steps=len(seen), workers=0)])


@pytest.mark.parametrize("name", CHAINS)
def test_steps_and_epochs_can_be_jumped_to(name):
    data = chain(name, 30)
    options = {"steps": 4, "rank": 1, "world_size": 3}
    loader = data.loader(**options)
    passes = [a_pass([loader]) for _ in range(4)]
    for number in (2, 0, 3, 1):
        loader.set_epoch(number)
        assert a_pass([loader]) == passes[number]
        positions = data.loader(**options).positions_at(3, number)
        assert data.read(positions)["noise"].tolist() == [noise for _, noise in passes[number][3]]


def test_processes_and_collate_fn_get_the_same_batches():
    data = chain("budget", 200)
    expected = [batch["id"].tolist() for batch in data.loader(workers=0)]
    for options in ({"workers": 2}, {"workers": 2, "processes": True}):
        with data.loader(as_tuple="id", collate_fn=list, **options) as loader:
            assert [*loader] == expected


def test_a_budget_is_kept_and_used_with_little_padding_in_other_batches_each_epoch():
    data = documents(20_000)
    loader = data.batch("tokens", budget=2000).apply("pad", field="tokens").loader()
    epochs = [[*loader], [*loader]]
    for batches in epochs:
        rooms = np.array([batch["tokens"].numel() for batch in batches])
        assert (len(batches), rooms.max() <= 2000) == (len(loader), True)
        assert data.column("n").sum() / rooms.sum() > 0.95
        assert rooms.mean() > 0.95 * 2000
        assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == [*range(20_000)]
        assert all(batch["tokens"].shape[1] == batch["n"].max() for batch in batches)
        # No stretch of an epoch has the long ones to itself.
        thirds = np.array_split([batch["tokens"].shape[1] for batch in batches], 3)
        assert np.ptp([each.mean() for each in thirds]) < 12
    first, second = ({frozenset(batch["id"].tolist()) for batch in each} for each in epochs)
    assert not first & second


@seeded
@given(st.lists(st.sampled_from([0, 0.1, 0.5, 0.51, 1, 3, 7.3]), min_size=1), st.floats(7.3, 40))
def test_any_lengths_keep_to_the_budget(seconds, budget):
    batches = [*numbered(len(seconds), seconds=seconds).batch("seconds", budget=budget).loader()]
    assert all(len(batch["id"]) * batch["seconds"].max() <= budget for batch in batches)
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == [*range(len(seconds))]


@pytest.mark.parametrize("values", [[*"abc"], [0.5, 2.0, 1.0], [(1, 2), (2, 1), (1, 1)]])
def test_batches_of_a_size_share_a_value_and_only_one_of_each_is_short(values):
    data = numbered(50, kind=np.array([values[n % 3] for n in range(50)])).batch("kind", size=8)
    for loader in (data.loader(), data.loader(8)):
        batches = [batch["id"] % 3 for batch in loader]
        assert all(len(batch.unique()) == 1 for batch in batches)
        assert sorted(map(len, batches)) == [1, 1, 8, 8, 8, 8, 8, 8]


def test_planning_reads_no_sample_but_the_first_few(tmp_path):
    read = []
    documents(500).write(tmp_path)
    data = fl.open(tmp_path).map(lambda s: read.append(s["id"]) or s, reads="id", writes="id")
    assert len(data.shuffle().batch("tokens", budget=400).loader()) > 20
    assert not read


def test_the_last_step_has_filler_in_training_and_is_divided_in_an_evaluation():
    data = numbered(20).shuffle().batch("label", size=20)

    def last_step(**options):
        steps = [*zip(*ranks(data, 4, None, **options), strict=True)]
        return [(len(batch["id"]), int(batch["__valid__"].sum())) for batch in steps[-1]]

    assert sorted(last_step())[-1] == (14, 14)
    assert last_step()[3][1] == 0
    with torch.no_grad():
        assert sorted(last_step()) == [(3, 3), (3, 3), (7, 7), (7, 7)]
    with pytest.raises(fl.UsageError, match="leaves no batches"):
        last_step(tail="drop")
    assert [len(a_pass(ranks(data, 2, None, tail="drop"))) for _ in range(2)] == [2, 2]
    with pytest.raises(fl.UsageError, match="filler"):
        list(numbered(20).batch("label", size=20).loader(rank=0, world_size=4, as_tuple="id"))


def test_a_substitute_comes_from_the_same_batch():
    def check(sample):
        assert sample["id"] % 7
        return sample

    data = documents(60).batch("label", size=5).map(check)
    with pytest.warns(fl.FeedlineWarning, match="Skipped"):
        batches = [*data.loader(on_error="skip")]
    assert all(len(batch["label"].unique()) == 1 for batch in batches)
    assert sorted(i for rows in batches_of(batches) for (i,) in rows) == [
        n for n in range(60) if n % 7
    ]


def test_a_samplers_batches_arrive_as_given_or_the_size_is_refused():
    def found(batches, size, world_size=1):
        loaders = ranks(numbered(8).reorder(lambda epoch, rng: batches), world_size, size)
        return [[i for (i,) in rows] for rows in a_pass(loaders)]

    even, odd = [[7, 6, 5, 4], [0, 1, 2, 3], [1]], [[0], [1, 2, 3], [4, 5]]
    for batches, size, world_size in ((odd, None, 1), (odd, None, 2), (even, 4, 1), (even, 4, 3)):
        assert found(batches, size, world_size) == batches
    assert found(even[:2], 2, 2) == [[7, 5], [6, 4], [0, 2], [1, 3]]
    assert found(np.arange(8).reshape(4, 2), 4) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    for batches, size, world_size in ((odd, 2, 1), (odd, 6, 1), (even, 3, 1), (even, 2, 3)):
        with pytest.raises(fl.UsageError, match="would cut.*no batch size.*flat list"):
            found(batches, size, world_size)
    loader = (
        numbered(8).reorder(lambda epoch, rng: [[0, 1, 2][: 2 + epoch], [3, 4][epoch:]]).loader(2)
    )
    list(loader)
    with pytest.raises(fl.UsageError, match="in epoch 1"):
        list(loader)


def test_a_state_knows_the_budget_however_it_is_spelled():
    state = documents(30).batch("n", budget=300).loader().state_dict()
    documents(30).batch("n", budget=3e2).loader().load_state_dict(state)
    with pytest.raises(fl.CheckpointError, match="budget"):
        documents(30).batch("n", budget=301).loader().load_state_dict(state)


def test_batches_of_shards_equal_those_read_step_by_step(tmp_path):
    data = (
        documents(900).write(tmp_path, 99).batch("tokens", budget=300).apply("pad", field="tokens")
    )
    for step, batch in enumerate(loader := data.loader()):
        assert_same(batch["tokens"].numpy(), data.read(loader.positions_at(step))["tokens"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda p: p.shuffle().batch("n", budget=8),
            r"sample 3 of arrays has the length 9.* 1 of 4",
        ),
        (lambda p: p.balance().batch("n", budget=8), "sample 3 of arrays"),
        (lambda p: p.batch("seconds", budget=8), "sample 1 of arrays has the length nan"),
        (lambda p: p.batch("sound", budget=8), "such as its seconds"),
        (lambda p: p.batch(32), r"give that to loader\(\)"),
        (lambda p: p.batch("n"), "either budget="),
        (lambda p: p.batch("n", budget=9, size=2), "either budget="),
        (lambda p: p.batch("n", budget="9"), "above 0"),
        (lambda p: p.batch("m", size=2), "unknown field"),
        (lambda p: p.apply("pad", field="sound", axis=1).batch("n", budget=9), "Put batch"),
        (lambda p: p.batch("n", budget=9).loader(2), "no batch size"),
        (lambda p: p.batch("n", budget=9).dataset(), "a DataLoader would cut"),
        (lambda p: p.batch("n", budget=9).shuffle(1).loader(), "out of their batches"),
        (lambda p: fl.concat([p.batch("n", budget=9), p]).loader(2), "out of their batches"),
        (lambda p: p.loader(), "needs a batch_size"),
    ],
)
def test_refusals(build, message):
    sound = [np.ones((1, n)) for n in range(1, 5)]
    with pytest.raises(fl.UsageError, match=message):
        build(numbered(4, n=[1, 2, 3, 9], seconds=[1, np.nan, 1, 1], sound=sound))


@seeded
@given(st.integers(16, 120), st.integers(2, 17), st.integers(1, 8))
def test_an_evaluation_has_each_sample_once_and_no_filler(size, rows, world_size):
    data = numbered(size, kind=np.arange(size) % 2).batch("kind", size=max(rows, 4))
    with torch.no_grad():
        steps = [*zip(*ranks(data, world_size, None), strict=True)]
    assert sorted(i for step in steps for b in step for i in b["id"].tolist()) == [*range(size)]


@pytest.mark.parametrize("rule", [{"budget": 100}, {"size": 8}])
def test_values_that_a_stage_changes_only_in_late_rows_never_break_a_batch(rule):
    def draw(sample, rng):
        length = int(rng.integers(1, 50)) if sample["id"] >= 64 else 5
        return sample | {"t": np.zeros(length) if "budget" in rule else length}

    loader = numbered(200).map(draw, writes="t").batch("t", **rule).loader()
    assert sum(len(batch["id"]) for batch in loader) == 200
    with pytest.raises(fl.SampleError, match="changes the field 't' from epoch to epoch"):
        list(loader)


def test_a_random_stage_that_keeps_lengths_keeps_the_number_of_batches():
    def noisy(sample, rng):
        return sample | {"tokens": rng.permutation(len(sample["tokens"]))}

    loader = documents(100).map(noisy).batch("tokens", budget=200).loader()
    assert [len(list(loader)) for _ in range(2)] == [len(loader)] * 2


def test_an_epoch_of_the_same_size_is_cut_by_its_own_batches():
    loader = documents(300).batch("n", budget=200).repeat(2).take(300).loader()
    assert max(len(b["n"]) * b["n"].max() for _ in range(2) for b in loader) <= 200


def test_a_bare_data_loader_cannot_cut_the_batches():
    data = documents(20).batch("n", budget=200)
    with pytest.raises(fl.UsageError, match="a DataLoader would cut the batches"):
        next(iter(torch.utils.data.DataLoader(data, batch_size=3)))


@pytest.mark.parametrize(
    "chain",
    [
        lambda data, by: data.where(by, lambda lengths: lengths < 20),
        lambda data, by: data.sample(by, seed=1),
        lambda data, by: data.batch(by, budget=200, seed=1),
        lambda data, by: data.batch(by, size=2, seed=1),
        lambda data, by: data.bucket(by, 4, seed=1),
    ],
)
def test_the_lengths_of_a_field_serve_as_a_column_does(chain):
    by_name, by_column = (chain(documents(60), by) for by in ("tokens_length", "n"))
    assert by_name.column("id").tolist() == by_column.column("id").tolist()
