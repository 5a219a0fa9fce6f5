import contextlib

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.pipelines.loader.handover import Handover
from tests.support import assert_same, numbered, ranks
from tests.test_stages_geometry import pictures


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_batches_are_whole_while_the_gpu_is_busy():
    source = fl.source("gaussian", size=4000, shape=(3, 64, 64))
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in source.loader(50, device="cuda", channels_last=True):
        busy @ busy
        sums.append(batch["x"].double().sum())
    expected = [batch["x"].double().sum() for batch in source.loader(50)]
    torch.testing.assert_close(torch.stack(sums).cpu(), torch.stack(expected))


def test_the_next_copy_starts_before_a_batch_is_delivered_and_errors_keep_their_turn(monkeypatch):
    log = []

    class Stream:
        def record_event(self):
            log.append(f"sent {sum(line.startswith('sent') for line in log)}")
            return log[-1]

        def wait_event(self, event):
            log.append(f"waited for {event}")

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: log.append("kept"))

    def failing_third():
        yield from [{"x": torch.zeros(1)}] * 2
        raise KeyError

    with pytest.raises(KeyError):
        log.extend("trained" for _ in Handover("cpu", False)._copied_one_ahead(failing_third()))
    assert log == [
        "sent 0", "sent 1", "waited for sent 0", "kept", "trained",
        "waited for sent 1", "kept", "trained",
    ]  # fmt: skip


def fragile(size, bad):
    def check(sample):
        if sample["id"] in bad:
            raise ValueError("unreadable")
        return sample

    return numbered(size).map(check, thread_safe=True).shuffle()


@pytest.mark.filterwarnings("ignore:Skipped a sample")
def test_skipping_keeps_steps_equal_and_substitutes_are_keyed():
    bad, results = set(range(0, 120, 3)), []
    for world_size, workers in [(1, 0), (2, 2), (3, 1)]:
        loaders = ranks(
            fragile(120, bad), world_size, 12 // world_size, workers=workers, on_error="skip"
        )
        steps = list(zip(*loaders, strict=True))
        ids, valid = (
            torch.cat([torch.stack([b[name] for b in step], 1).flatten() for step in steps])
            for name in ("id", "__valid__")
        )
        assert sorted(ids[valid].tolist()) == sorted(set(range(120)) - bad)
        assert not bad & set(ids.tolist())
        assert sum(loader.skipped for loader in loaders) == 40
        results.append(ids.tolist())
    assert results[0] == results[1] == results[2]


def test_skipping_is_reported_and_has_a_budget_for_each_pass():
    loader = fragile(30, {4, 5}).loader(4, on_error="skip", max_errors=2)
    with pytest.warns(UserWarning, match="sample [45] of arrays.*unreadable"):
        list(loader), list(loader)
    assert loader.skipped == 4
    with (
        pytest.warns(UserWarning, match="Skipped"),
        pytest.raises(fl.SampleError, match="max_errors=2"),
    ):
        list(fragile(30, {4, 5, 6}).loader(4, on_error="skip", max_errors=2))
    with pytest.raises(fl.SampleError, match="unreadable"):
        list(fragile(3, {0, 1, 2}).loader(4, on_error="skip"))


def test_an_undecodable_member_names_its_key_and_file(tmp_path):
    shards = numbered(1, image=[b"\xff\xd8\xff no picture"]).write(
        tmp_path, codecs={"image": "jpg"}
    )
    with pytest.raises(fl.SampleError, match=r"000000000 in .*shard-000000\.tar"):
        list(shards.loader(1))
