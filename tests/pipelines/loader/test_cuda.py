"""The CUDA hand-over: on a GPU if there is one, and its order of events with stand-ins."""

import contextlib
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.pipelines.loader import handover
from tests.support import assert_same, numbered, python


class FakeCuda:
    """Two GPUs. ``touched`` holds those on which the real calls would have opened a context."""

    def __init__(self):
        self.log, self.touched, self.streams = [], set(), 0
        self._threads = threading.local()

    def device_count(self):
        return 2

    def is_initialized(self):
        return bool(self.touched)

    def current_device(self):
        return getattr(self._threads, "current", 0)

    def set_device(self, index):
        self._threads.current = index

    @contextlib.contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device.index)
        yield
        self.set_device(before)

    def touch(self, value=None):
        self.touched.add(self.current_device())
        return value

    def Stream(self, device):
        self.streams += 1
        return self.touch(FakeStream(device, self.log))

    def current_stream(self, device):
        return self.touch(FakeStream(device, self.log))

    def stream(self, stream):
        return self.touch(contextlib.nullcontext())

    def send(self, tensor, device, non_blocking):
        self.touched.add(device.index)
        return tensor


class FakeStream:
    def __init__(self, device, log):
        self.device, self._log = device, log

    def record_event(self):
        self._log.append(f"sent {sum(line.startswith('sent') for line in self._log)}")
        return self._log[-1]

    def wait_event(self, event):
        self._log.append(f"waited for {event}")


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    for name in {*dir(FakeCuda)} & {*dir(torch.cuda)}:
        if not name.startswith("_"):
            monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    monkeypatch.setattr(handover, "_pinned", fake.touch)
    monkeypatch.setattr(torch.Tensor, "to", lambda *given, **more: fake.send(*given, **more))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: fake.log.append("kept"))
    return fake


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_made_before_set_device_touches_only_its_ranks_gpu(workers, cuda):
    loader = numbered(8).loader(2, device="cuda", workers=workers)
    assert not cuda.touched
    cuda.set_device(1)
    assert [len(list(loader)) for _ in range(3)] == [4] * 3
    assert (cuda.touched, cuda.streams) == ({1}, 1)
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 4


def test_a_numbered_gpu_is_used_whichever_is_current(cuda):
    assert len(list(numbered(8).loader(2, device="cuda:1", workers=2))) == 4
    assert cuda.touched == {1}
    with pytest.raises(fl.UsageError, match="finds 2 CUDA devices"):
        numbered(8).loader(2, device="cuda:2")


def test_the_next_copy_starts_before_a_batch_is_delivered_and_errors_keep_their_turn(cuda):
    def fail_at_third(sample):
        return {"x": 1 // (int(sample["id"]) - 2)}

    loader = numbered(4).map(fail_at_third).loader(1, device="cuda")
    with pytest.raises(fl.SampleError):
        cuda.log.extend("trained" for _ in loader)
    assert cuda.log == [
        "sent 0", "sent 1", "waited for sent 0", "kept", "kept", "trained",
        "waited for sent 1", "kept", "kept", "trained",
    ]  # fmt: skip


def test_a_pass_leaves_no_batch_behind(cuda):
    gc.disable()
    try:
        given = [weakref.ref(batch["id"]) for batch in numbered(8).loader(2, device="cuda")]
        assert [each() for each in given] == [None] * 4
    finally:
        gc.enable()


def test_stages_run_once_their_batch_has_arrived_and_only_its_copies_are_recorded(cuda, plugin):
    def stage(batch, keys):
        return batch

    stage.feedline_on_device = lambda b: cuda.log.append("ran") or {"host": torch.zeros(1)}
    stage.feedline_check_for_device = lambda batch: cuda.log.append("checked")
    graphs = fl.source([{"graph": {"edges": torch.eye(2).to_sparse()}}])
    plugin(stages={"noting": lambda: stage})
    (batch,) = graphs.apply("noting").loader(1, device="cuda")
    assert batch["graph"][0]["edges"].is_sparse
    assert cuda.log == ["checked", "sent 0", "waited for sent 0", "kept", "ran"]


def test_checks_need_nothing_from_the_device():
    """Nothing can be read from the meta device, so a look there would fail."""
    hot = numbered(8).apply("one_hot", classes=3, ignore=9, on_device=True)
    narrow = hot.apply("cast", field="id", dtype="uint8", scale=40, on_device=True)
    batches = iter(narrow.loader(4, device="meta"))
    assert next(batches)["label"].shape == (4, 3)
    with pytest.raises(fl.SampleError, match="do not fit uint8"):
        next(batches)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 4])
def test_batches_are_whole_while_the_gpu_is_busy(workers):
    source = fl.source("gaussian", size=4000, shape=(3, 64, 64))
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in source.loader(50, device="cuda", channels_last=True, workers=workers):
        busy @ busy
        assert batch["x"].is_contiguous(memory_format=torch.channels_last)
        sums.append(batch["x"].double().sum())
    expected = [batch["x"].double().sum() for batch in source.loader(50)]
    torch.testing.assert_close(torch.stack(sums).cpu(), torch.stack(expected))


@pytest.mark.gpu
def test_nested_values_arrive_under_a_default_device():
    boxes = [np.full((n, 4), n, np.float32) for n in range(3)]
    with torch.device("cuda"):
        (batch,) = fl.source([{"target": {"boxes": b}} for b in boxes]).loader(3, device="cuda")
    assert all(target["boxes"].is_cuda for target in batch["target"])
    assert_same([target["boxes"].cpu() for target in batch["target"]], boxes)


@pytest.mark.gpu
def test_passes_reuse_their_memory():
    loader = fl.source("gaussian", size=512, shape=(3, 224, 224)).loader(64, device="cuda")
    reserved = []
    for _ in range(12):
        for _ in loader:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[5]


@pytest.mark.gpu
def test_only_the_last_gpu_gets_a_context():
    code = """
import torch, feedline as fl
loader, gpus = fl.source("gaussian").loader(64, device="cuda"), range(torch.cuda.device_count())
assert not torch.cuda.is_initialized()
torch.cuda.set_device(gpus[-1])
assert {batch["x"].device.index for batch in loader} == {gpus[-1]}
print([gpu for gpu in gpus if torch._C._cuda_hasPrimaryContext(gpu)])
"""
    assert python("-c", code).stdout.strip() == str([torch.cuda.device_count() - 1])
