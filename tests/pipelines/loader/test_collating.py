"""A ``collate_fn`` gets what it would get from a ``DataLoader``."""

import dataclasses
import os

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import feedline as fl
from tests.support import assert_identical, assert_same, numbered

WAYS = [{}, {"workers": 2}, {"workers": 2, "processes": True}]


class Mixed(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        values = {"list": [*range(index + 1)], "array": np.ones(2), "tensor": torch.ones(index)}
        return values | {"int": index, "float": 0.5, "text": "a", "number": torch.tensor(index)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("then", [lambda data: data, lambda data: data.map(dict)])
def test_values_have_the_types_that_the_dataset_gave(way, then):
    with then(fl.source(Mixed())).loader(4, collate_fn=list, **way) as loader:
        assert_identical(list(loader), list(DataLoader(Mixed(), 4, collate_fn=list)))


@dataclasses.dataclass
class Graph:
    edges: torch.Tensor
    process: int


@pytest.mark.parametrize("way", WAYS)
def test_tuples_become_time_major_tensors_and_objects(way):
    def collate(pairs):
        rows, numbers = zip(*pairs, strict=True)
        return pad_sequence(rows), Graph(torch.tensor(numbers), os.getpid())

    source = fl.source(Mixed())
    with source.loader(3, as_tuple=("tensor", "int"), collate_fn=collate, **way) as loader:
        _, (padded, graph) = loader
    assert (padded.shape, graph.edges.tolist()) == ((5, 3), [3, 4, 5])
    assert (graph.process != os.getpid()) == ("processes" in way)


@pytest.fixture(scope="module")
def masking():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = {word: n for n, word in enumerate(["[PAD]", "[MASK]", *"abcdefgh"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)


@pytest.mark.slow
def test_a_random_collators_draws_follow_the_step(masking):
    data = fl.source([{"input_ids": [2 + n % 8] * (20 + n % 3)} for n in range(24)])
    torch.manual_seed(0)
    first, second = (list(loader) for loader in [data.loader(4, collate_fn=masking)] * 2)
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(0))
    assert len({batch["labels"].numpy().tobytes() for batch in first + second}) == 12
    for way in WAYS:
        with data.loader(4, collate_fn=masking, **way) as loader:
            next(iter(loader))
            loader.load_state_dict(loader.state_dict() | {"position": 8, "step": 2})
            assert_same([dict(batch) for batch in loader], [dict(batch) for batch in first[2:]])


def test_ranks_and_streams_draw_their_own():
    def noise(samples):
        return np.random.random()

    pipeline, stream = numbered(8), fl.stream(lambda: ({"id": n} for n in range(8)))
    both = [list(pipeline.loader(2, rank=r, world_size=2, collate_fn=noise)) for r in (0, 1)]
    assert len({*both[0], *both[1]}) == 4
    once, again = (list(stream.loader(2, steps=3, collate_fn=noise)) for _ in range(2))
    assert once == again
    assert len(set(once)) == 3


@pytest.mark.parametrize("way", WAYS)
def test_a_failure_comes_at_its_own_step(way):
    seen = []
    loader = numbered(40).loader(2, as_tuple="id", collate_fn=lambda ids: 1 / (ids[0] - 30), **way)
    with pytest.raises(fl.SampleError, match="collate_fn.*ZeroDivisionError"):
        seen.extend(loader)
    assert len(seen) == 15
