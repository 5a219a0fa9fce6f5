import numpy as np
import pytest
import torch

import feedline as fl
from tests.support import assert_same, numbered, python
from tests.support.sources import pictures


@pytest.mark.parametrize("workers", [0, 2])
def test_channels_last(workers):
    source, images = pictures(mask=np.zeros((6, 9, 12)))
    (batch,) = source.loader(6, workers=workers, channels_last=True)
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    assert batch["mask"].is_contiguous()
    assert_same(batch["image"], images)


def test_every_tensor_goes_to_the_device():
    (batch,) = numbered(2, ragged=[np.zeros(1), np.zeros(2)], text=["a", "b"]).loader(
        2, device="meta"
    )
    assert all(each.is_meta for each in (batch["id"], batch["__valid__"], *batch["ragged"]))
    assert batch["text"] == ["a", "b"]


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "bool", "complex128"])
def test_channels_last_of_volumes(channels, dtype):
    volumes = np.random.default_rng(0).integers(0, 3, (4, channels, 2, 5, 6)).astype(dtype)
    (batch,) = numbered(4, x=volumes).loader(4, channels_last=True)
    assert batch["x"].is_contiguous(memory_format=torch.channels_last_3d)
    assert_same(batch["x"], volumes)


def test_a_type_that_numpy_lacks_is_laid_out_too():
    clip = torch.randn(2, 3, 4, 5).bfloat16()
    (batch,) = fl.source([{"target": {"clip": clip}}]).loader(1, channels_last=True)
    expected = clip.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(batch["target"][0]["clip"], expected, check_stride=True)


def test_torchs_default_device_is_ignored():
    source, images = pictures()
    with torch.device("meta"):
        (batch,) = source.loader(6, workers=0, channels_last=True)
        source.shuffle().dataset().set_epoch(1)
    assert_same(batch["image"], images)


@pytest.mark.slow
def test_workers_start_no_threads_of_torchs():
    code = """
import os, torch, feedline as fl
torch.set_num_threads(8)
data = fl.source("gaussian", size=512, shape=(3, 64, 64), unique=4)
loader = data.loader(16, workers=4, channels_last=True)
before = len(os.listdir("/proc/self/task"))
print(max(len(os.listdir("/proc/self/task")) for _ in loader) - before)
"""
    assert int(python("-c", code).stdout) < 7


def test_mps_is_given_no_float64(monkeypatch):
    loader = numbered(2, x=np.float64([0.5, 2])).loader(2)
    loader._handover._device, to = torch.device("mps"), torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda t, what, **_: to(t, what) if type(what) is torch.dtype else t
    )
    with pytest.warns(UserWarning, match="MPS has no torch.float64"):
        (batch,) = loader
    assert_same([batch["x"], batch["id"]], [np.float32([0.5, 2]), np.arange(2)])


def test_batches_as_tuples():
    data = numbered(6).shuffle()
    for (labels, ids), batch in zip(
        data.loader(4, as_tuple=("label", "id")), data.loader(4), strict=True
    ):
        assert_same([labels, ids], [batch["label"], batch["id"]])
    ((ids,),) = fl.stream(list(numbered(6))).loader(2, steps=1, as_tuple="id")
    assert ids.tolist() == [0, 1]
    with pytest.raises(fl.UsageError, match="unknown field 'labels'.*'label'"):
        list(data.loader(4, as_tuple=("id", "labels")))
    with pytest.raises(fl.UsageError, match="must name the fields"):
        data.loader(4, as_tuple=True)
