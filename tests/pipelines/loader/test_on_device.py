"""Stages that a loader finishes after the transfer."""

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.pipelines.loader.handover import Handover
from tests.support import assert_same

RNG = np.random.default_rng(0)
DEVICES = [None, "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DATA = {
    "image": RNG.integers(0, 256, (12, 3, 6, 5), np.uint8),
    "deep": RNG.integers(0, 2**16, (12, 4, 5), np.uint16),
    "mask": RNG.choice(np.uint8([0, 1, 2, 255]), (12, 6, 5)),
    "label": RNG.integers(0, 4, 12),
    "large": RNG.integers(0, 2**62, 12),
    "ragged": [RNG.normal(size=(2, 3, n + 1)).astype("f4") for n in range(12)],
}
CHAINS = [
    [("normalize", {})],
    [("normalize", {"field": "deep", "axis": 0}), ("cast", {"field": "deep", "dtype": "float16"})],
    [("normalize", {"field": "ragged", "mean": [1, 2], "std": 3})],
    [("cast", {"dtype": "float32", "scale": 1 / 255}), ("normalize", {"mean": 0.5, "std": 0.2})],
    [("cast", {"field": ["mask", "deep"], "dtype": "int64"}), ("cast", {"dtype": "bool"})],
    [("cast", {"dtype": "int8", "scale": 0.3}), ("cast", {"field": "large", "dtype": "uint64"})],
    [
        ("one_hot", {"classes": 4}),
        ("one_hot", {"classes": 3, "field": "mask", "axis": 0, "ignore": [0, 255]}),
    ],
]


def built(chain, data, on_device):
    for name, arguments in chain:
        data = data.apply(name, **arguments, on_device=on_device)
    return data


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("device", DEVICES)
def test_the_small_values_cross_and_the_result_is_the_hosts(chain, device, monkeypatch):
    crossing, ahead = [], Handover.ahead
    monkeypatch.setattr(Handover, "ahead", lambda *a: crossing.append(a[1]) or ahead(*a))
    source = fl.source("arrays", data=DATA).apply("flip")
    theirs = list(built(chain, source, False).shuffle().loader(5, channels_last=True))
    crossing.clear()
    late = built(chain, source, True).shuffle()
    ours = list(late.loader(5, device=device, channels_last=True))
    torch.testing.assert_close(ours, theirs, check_device=False, check_stride=True)
    for name in ("image", "deep", "mask", "label"):
        assert {each[name].dtype for each in crossing} == {DATA[name].dtype}
    assert_same(late[3], built(chain, source, False).shuffle()[3])
    assert (
        late.loader(5).state_dict() == built(chain, source, False).shuffle().loader(5).state_dict()
    )


def test_a_stream_finishes_on_the_device_too():
    stream = fl.stream(list(fl.source("arrays", data=DATA)))
    ours, theirs = (built(CHAINS[3], stream, late).loader(4, steps=3) for late in (True, False))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(list(ours), list(theirs))
    assert len(ours._handover.stages) == 2


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cast", {"dtype": "int8"}, "do not fit int8"),
        ("cast", {"dtype": "float16", "scale": 1000}, "do not fit float16"),
        ("one_hot", {"classes": 3, "field": "mask"}, "holds 255, which is outside"),
        ("one_hot", {"classes": 3, "field": "ragged"}, "not integers"),
        ("normalize", {"mean": [1, 2], "std": 1}, "have 3 channels"),
    ],
)
def test_bad_values_are_still_errors(name, arguments, message):
    with pytest.raises(fl.SampleError, match=message):
        list(fl.source("arrays", data=DATA).apply(name, **arguments, on_device=True).loader(4))


def test_a_stage_that_is_not_last_says_that_it_runs_on_the_host():
    source = fl.source("arrays", data=DATA)
    with pytest.warns(UserWarning, match="'normalize' has on_device=True, but runs on the host"):
        ours = list(source.apply("normalize", on_device=True).apply("erase").loader(4))
    assert_same(ours, list(source.apply("normalize").apply("erase").loader(4)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_pool_on_the_device_gives_the_same_batches_from_indices_alone(device, monkeypatch):
    def loader(on_device):
        pool = fl.source("gaussian", size=23, unique=5, as_image=True, on_device=on_device)
        late = pool.shuffle().apply("normalize", mean=9, std=2, on_device=on_device)
        return late.loader(4, device=device, channels_last=True)

    theirs, crossing, ahead = list(loader(False)), [], Handover.ahead
    monkeypatch.setattr(Handover, "ahead", lambda *a: crossing.extend(a[1].values()) or ahead(*a))
    torch.testing.assert_close(list(loader(True)), theirs, check_stride=True)
    assert {column.ndim for column in crossing} == {1}


def test_a_pool_that_cannot_stay_on_the_device_says_so():
    with pytest.warns(UserWarning, match="read on the host"):
        fl.source("gaussian", unique=5, as_image=True, on_device=True).apply("flip").loader(2)
    with pytest.raises(fl.UsageError, match="needs unique="):
        fl.source("gaussian", on_device=True)
