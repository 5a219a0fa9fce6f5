import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
import webdataset
from torchdata import nodes

import feedline as fl
from tests.support import contents, epoch, numbered, ranks, rows_of, with_noise


def counting(size=60):
    return ({"id": n, "label": int(n % 10 == 0)} for n in range(size))


def own_part(rank, world_size, size=60):
    yield from itertools.islice(counting(size), rank, None, world_size)


class Shuffling(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(list(counting()), 60))


class Stateful:
    def __init__(self):
        self.at = self.reads = 0

    def __iter__(self):
        while self.at < 60:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield {"id": self.at - 1}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def web(folder, per_shard):
    numbered(60).write(folder, per_shard)
    tars = sorted(map(str, folder.glob("*.tar")))
    return webdataset.WebDataset(tars, shardshuffle=9).shuffle(20).decode().to_tuple("id.cls")


SOURCES = {
    "generator": lambda folder: fl.stream(counting, partitioned=False),
    "own part": lambda folder: fl.stream(own_part),
    "dataset": lambda folder: fl.stream(Shuffling(), partitioned=False),
    "stateful": lambda folder: fl.stream(Stateful, partitioned=False),
    "node": lambda folder: fl.stream(nodes.IterableWrapper(list(counting())), partitioned=False),
    "many shards": lambda folder: fl.stream(web(folder, 10), fields="id"),
    "one shard": lambda folder: fl.stream(web(folder, 60), fields="id"),
}


def rows(batches):
    return [row for batch in batches for row in rows_of(batch)]


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", SOURCES)
def test_ranks_get_each_sample_once_in_equal_steps(name, world_size, tmp_path):
    seen = []
    for rank in range(world_size):
        stream = SOURCES[name](tmp_path).shuffle(buffer=7)
        batches = list(stream.loader(4, steps=15 // world_size, rank=rank, world_size=world_size))
        assert len(batches) == 15 // world_size
        seen += rows(batches)
    assert sorted(seen) == [(n,) for n in range(60)] != seen


CHAINS = {
    "plain": lambda s: s,
    "filter": lambda s: s.filter(lambda sample, rng: rng.random() < 0.8),
    "shuffle": lambda s: s.shuffle(buffer=9),
}


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("name", list(SOURCES)[:5])
def test_resuming_from_any_step_and_any_ranks_state(name, chain):
    def loader(rank):
        return CHAINS[chain](SOURCES[name](None).map(with_noise)).loader(
            3, steps=4, rank=rank, world_size=2
        )

    def run(each):
        return [(rows_of(batch), each.state_dict()) for _ in range(4) for batch in each]

    unbroken, others = run(loader(1)), run(loader(0))
    for done, states in itertools.product(range(1, 13), (unbroken, others)):
        resumed = loader(1)
        resumed.load_state_dict(states[done - 1][1])
        assert rows(resumed) == [
            row for batch, _ in unbroken[done : done // 4 * 4 + 4] for row in batch
        ]


def test_a_source_with_a_state_is_not_replayed():
    first, source = fl.stream(Stateful()).loader(5, steps=8), Stateful()
    list(first)
    second = fl.stream(source).loader(5, steps=8)
    second.load_state_dict(first.state_dict())
    assert (rows([next(iter(second))])[0], source.reads) == ((40,), 5)
    with pytest.raises(fl.CheckpointError, match="saved on 1 ranks"):
        fl.stream(source).loader(5, steps=8, rank=0, world_size=2).load_state_dict(
            first.state_dict()
        )


def test_a_replay_that_differs_is_refused():
    def unseeded():
        return ({"id": np.random.default_rng().integers(2**60)} for _ in range(99))

    first, second = (fl.stream(unseeded).loader(2, steps=3) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    for _ in range(2):
        with pytest.raises(fl.CheckpointError, match="came out differently.*replay=False"):
            list(second)
    anew = fl.stream(unseeded).loader(2, steps=3, replay=False)
    anew.load_state_dict(first.state_dict())
    assert (len(list(anew)), anew.epoch) == (3, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_abandoned_pass_loses_nothing(workers):
    loader = fl.stream(counting, seed_globals=False).loader(2, steps=10, workers=workers)
    assert rows(itertools.islice(loader, 2)) + rows(loader) == [(n,) for n in range(24)]


def test_a_stream_that_ends_early_is_an_error():
    for loader in ranks(fl.stream(own_part), 2, 4, steps=8):
        with pytest.raises(fl.FeedlineError, match="ended after 30 samples on rank"):
            list(loader)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "expected"), [(None, 300), ({0: 3, 1: 1}, 900), ({"0": 3, "1": 1}, 900)]
)
def test_balance_by_rejection(weights, expected):
    counts = Counter(
        int(s["label"]) for s in fl.stream(counting, size=3000).balance(weights=weights)
    )
    assert (counts[1], counts[0]) == (300, pytest.approx(expected, abs=10))


def test_plugins_stages_and_shards(plugin, tmp_path):
    plugin(sources={"counting": counting})
    stream = fl.stream("counting", size=50).apply("normalize", field="id").map(with_noise)
    assert stream.meta["normalize"]["mean"] == [24.5]
    shards = stream.write(tmp_path, 16)
    assert (shards.blocks, epoch(shards, 0, "noise")) == (
        [16, 16, 16, 2],
        [s["noise"] for s in stream],
    )
    before = contents(tmp_path)
    (tmp_path / "index.json").unlink()
    stream.write(tmp_path, 16)
    assert contents(tmp_path) == before


def test_a_stream_that_has_changed_does_not_continue_a_set(tmp_path):
    items = list(counting(20))
    fl.stream(items).write(tmp_path, 5)
    for changed in (items[:10], items[::-1]):
        with pytest.raises(fl.ShardError, match="different shard set"):
            fl.stream(changed).write(tmp_path, 5)
    assert epoch(fl.open(tmp_path)) == list(range(20))


class SplitsItself(torch.utils.data.IterableDataset):
    def __iter__(self):
        return own_part(torch.distributed.get_rank(), 2)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: fl.stream(counting()), "runs only once"),
        (lambda: fl.stream(map(dict, [])), "runs only once"),
        (lambda: fl.stream(counting, sise=1), "Did you mean 'size'"),
        (lambda: fl.stream(counting).loader(2), "needs steps="),
        (lambda: fl.source(Stateful()), "use fl.stream"),
        (
            lambda: list(fl.stream(SplitsItself()).loader(1, steps=1, rank=0, world_size=2)),
            "partitioned=True",
        ),
        (
            lambda: list(fl.stream(counting).map(lambda s: 1 / int(s["id"] - 7) and s)),
            "sample 7 of run 0",
        ),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(fl.FeedlineError, match=message):
        use()


@pytest.mark.parametrize("kind", ["wrapped", "rank alone", "own splitter"])
def test_what_may_divide_itself_is_never_divided_again(kind, tmp_path):
    def own_splitter():
        return webdataset.WebDataset(
            ["a.tar", "b.tar"], shardshuffle=False, nodesplitter=lambda s: s
        )

    wrapped = torch.utils.data.DataLoader(SplitsItself(), None)
    what = {"wrapped": wrapped, "rank alone": lambda rank: [], "own splitter": own_splitter()}[kind]
    with pytest.raises(fl.UsageError, match="partitioned=True"):
        list(fl.stream(what).loader(1, steps=1, rank=0, world_size=2))


def test_a_stream_that_divides_itself_keeps_its_users_seeds():
    def permuted(rank, world_size):
        yield from ({"id": n} for n in torch.randperm(40)[rank::world_size])

    seen = []
    for loader in ranks(fl.stream(permuted), 2, 4, steps=5):
        torch.manual_seed(0)
        seen += rows(loader)
    assert sorted(seen) == [(n,) for n in range(40)]


def test_each_use_of_a_stateful_object_begins_at_its_start():
    stream = fl.stream(Stateful())
    stream.apply("normalize", field="id", max_samples=7)
    assert [sample["id"] for sample in stream] == list(range(60))


def test_a_held_pass_and_an_early_set_epoch_lose_nothing():
    loader = fl.stream(own_part).loader(2, steps=5, workers=1)
    held = iter(loader)
    next(held)
    seen = []
    for batch in loader:
        loader.set_epoch(2)
        seen += rows([batch])
    assert seen + rows(loader) == [(n,) for n in range(20)]


def test_a_stream_never_overwrites_what_it_reads(tmp_path):
    dataset = web(tmp_path, 10)
    for stream in (fl.stream(fl.open(tmp_path)), fl.stream(dataset, fields="id")):
        with pytest.raises(fl.ShardError, match="this pipeline reads"):
            stream.write(tmp_path, overwrite=True)
    assert fl.verify(tmp_path) == []


def test_secrets_are_no_part_of_what_is_stored(tmp_path):
    def records(dsn, token):
        return counting(3)

    fl.stream(records, dsn="postgresql://me:hunter22@db/x", token="hunter22").write(tmp_path)
    assert b"hunter22" not in contents(tmp_path)["index.json"]


@pytest.mark.filterwarnings("error")
def test_nothing_is_assumed_of_a_source_on_several_ranks():
    def second_rank(what, **options):
        return rows(fl.stream(what, **options).loader(2, steps=1, rank=1, world_size=2))

    with pytest.raises(fl.UsageError, match="partitioned=True.*same samples on all 2"):
        second_rank(counting)
    assert second_rank(counting, partitioned=False) == second_rank(own_part) == [(1,), (3,)]
    assert second_rank(list(counting())) == [(1,), (3,)]
    assert second_rank(counting, partitioned=True) == rows(fl.stream(counting).loader(2, steps=1))
