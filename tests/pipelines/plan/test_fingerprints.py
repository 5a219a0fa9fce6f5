"""A state loads just where it continues the same order."""

import functools

import numpy as np
import pytest
import torch

import feedline as fl
from tests.support import epoch, numbered, with_noise


def mixed(base, weights=None):
    return fl.mix([base.shuffle(1), base.shuffle(2)], weights)


def below(sample, bound):
    return sample["id"] < bound


def in_blocks(size):
    class Blocked(list):
        blocks = [size] * (40 // size)

    return fl.source(Blocked({"id": number, "label": number % 2} for number in range(40)))


def noise(dtype):
    return fl.source("gaussian", size=20, dtype=dtype).shuffle()


BASE = numbered(40)
SAME = {
    "augmentation in a mix": lambda: (mixed(BASE), mixed(BASE.map(with_noise))),
    "scaled weights": lambda: (mixed(BASE, [1, 3]), mixed(BASE, [0.25, 0.75])),
    "equal weights": lambda: (BASE.balance(), BASE.balance(weights="equal")),
    "float weights": lambda: (BASE.balance(weights={0: 1}), BASE.balance(weights={0: 1.0})),
    "NumPy's dtype": lambda: (noise("float32"), noise(np.float32)),
    "torch's dtype": lambda: (noise("float16"), noise(torch.float16)),
}
DIFFERENT = {
    "a seed that mix inherits": lambda n: fl.mix([BASE.map(dict, seed=n), BASE.shuffle()]),
    "weights of mix": lambda n: mixed(BASE, [n, 1]),
    "the part left out": lambda n: mixed(BASE, [n - 1, 2 - n]),
    "weights of balance": lambda n: BASE.balance(weights={0: n, 1: 1}),
    "blocks of shuffle": lambda n: in_blocks(10 * n).shuffle(window=1, lanes=1),
    "blocks of balance": lambda n: in_blocks(10 * n).balance(window=1, lanes=1),
    "a partial's argument": lambda n: BASE.redraw(functools.partial(below, bound=10 * n)),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_order_is_accepted(name):
    before, after = SAME[name]()
    field = "id" if "id" in before[0] else "x"
    saving, loading = before.loader(8), after.loader(8)
    next(iter(saving))
    loading.load_state_dict(saving.state_dict())
    assert torch.cat([batch[field] for batch in loading]).tolist() == epoch(before, 0, field)[8:]


@pytest.mark.parametrize("name", DIFFERENT)
def test_another_order_is_refused(name):
    before, after = DIFFERENT[name](1), DIFFERENT[name](2)
    assert epoch(before) != epoch(after)
    with pytest.raises(fl.CheckpointError, match="another pipeline"):
        after.loader(8).load_state_dict(before.loader(8).state_dict())
