"""The short cuts through users' objects give what their items would."""

import errno
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import lmdb
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset

import feedline as fl
from feedline.contract.values.collecting import collected
from feedline.contract.values.copies import own_sample
from feedline.core.batch import collate
from feedline.testing import check_source
from tests.support import assert_identical, assert_same, epoch, seeded, whole

VALUES = [
    *(None, True, 1, 2**63, 1.5, "a", b"b", np.float32(2), np.int64(3), [1, 2], [], {"a": [1]}),
    *(np.ones(2), np.ones(3), np.ones(2, np.float32), np.ones(2, ">f8"), np.array(1.0)),
    *(torch.ones(2), torch.ones(2, requires_grad=True), torch.tensor(1), np.array(["x"])),
]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(VALUES), min_size=1, max_size=2), st.data())
def test_collecting_equals_collating_copies(values, data):
    rows = data.draw(st.lists(st.sampled_from(values), min_size=1, max_size=4))
    samples = [{"n": n, "x": x} if n != 2 else {"x": x, "n": n} for n, x in enumerate(rows)]
    expected = collate([own_sample(sample) for sample in samples])
    assert_identical(collected(samples, len(samples), own_sample, {}), expected)


def test_a_sample_with_other_fields_is_named():
    rows = [{"x": 1, "y": 2}, {"x": 1, "y": 2}, {"x": 1, "z": 2}]
    with pytest.raises(fl.SampleError, match="sample 2.*same fields"):
        whole(fl.source(rows))


@pytest.mark.parametrize("buffer", [np.zeros(2), torch.zeros(2), [0, 0]])
def test_a_buffer_that_is_used_again(buffer):
    class Reusing:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            buffer[0] = index
            return {"x": buffer}

    assert whole(fl.source(Reusing()))["x"][:, 0].tolist() == [0, 1, 2]


def test_tensors_are_taken_whole_unless_a_subclass_changes_them():
    class Negated(TensorDataset):
        def __getitem__(self, index):
            return tuple(-each for each in super().__getitem__(index))

    tensors = torch.rand(9, 2), torch.arange(9)
    for dataset in (TensorDataset(*tensors), Negated(*tensors)):
        part = Subset(Subset(dataset, [8, 1, 4, -2]), torch.tensor([3, 0]))
        expected = torch.utils.data.default_collate([part[0], part[1]])
        assert_same([*whole(fl.source(part, fields=["x", "y"])).values()], expected)


class Labelled(Dataset):
    def __init__(self, change=int):
        self.targets, self.change, self.reads = [0] * 900 + [1] * 100, change, []

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.reads.append(index)
        return np.zeros(2), self.change(self.targets[index])


def test_targets_spare_balance_the_samples_only_if_they_are_the_labels():
    plain, swapped = Labelled(), Labelled(lambda label: 1 - label)
    for dataset in (plain, Subset(plain, range(999, 499, -1))):
        balanced = fl.source(dataset, fields=["x", "label"]).balance(weights=[1, 3], size=40)
        assert len(plain.reads) < 100
        assert sum(epoch(balanced, 0, "label")) == 30
        plain.reads.clear()
    assert fl.source(swapped, fields=["x", "label"]).column("label").sum() == 900


def test_getitems_is_used_unless_it_would_pass_over_a_subclass():
    class Batched(Labelled):
        def __getitems__(self, indices):
            return [(np.zeros(2), self.targets[index]) for index in indices]

    class Shifted(Batched):
        def __getitem__(self, index):
            return np.zeros(2), 5

    source = fl.source(batched := Batched(), fields=["x", "label"])
    source[5]  # The first read shows whether it draws.
    assert source.read([0, 999])["label"].tolist() == [0, 1]
    assert batched.reads == [5]
    assert fl.source(Shifted(), fields=["x", "label"]).read([0, 999])["label"].tolist() == [5, 5]


def test_a_patch_of_a_mapped_volume_costs_no_copy_and_harms_no_file(tmp_path):
    np.save(tmp_path / "v.npy", volume := np.arange(2**22, dtype=np.int32).reshape(64, 256, 256))

    class Volumes:
        mapped = np.load(tmp_path / "v.npy", mmap_mode="r")

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"x": self.mapped[16 * index : 16 * index + 16]}

    def patch(sample):
        sample["x"][0, 0] += 1
        return {"x": sample["x"][0, :2, :2]}

    patches = fl.source(Volumes()).shuffle().map(patch)
    whole(patches)
    tracemalloc.start()
    found, peak = whole(patches)["x"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(found.tolist()) == (volume[::16, :2, :2] + [[1], [0]]).tolist()
    assert peak < volume.nbytes / 50
    assert_same(whole(fl.source(Volumes()).map(dict))["x"], volume.reshape(4, 16, 256, 256))


class InLmdb:
    thread_safe = True

    def __init__(self, path):
        self.path = str(path)

    def open(self):
        self.store = lmdb.open(self.path, readonly=True, lock=False)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        with self.store.begin() as transaction:
            return {"id": int(transaction.get(b"%d" % index))}


def test_a_library_that_allows_one_handle_a_process(tmp_path):
    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as transaction:
        for index in range(40):
            transaction.put(b"%d" % index, b"%d" % -index)
    first = fl.source(InLmdb(tmp_path))
    assert first[3]["id"] == -3
    with pytest.raises(lmdb.Error, match="already open"):
        lmdb.open(str(tmp_path))
    check_source(InLmdb, path=tmp_path)
    for data in (first, fl.source(InLmdb(tmp_path)), first):
        for processes in (False, True):
            with data.loader(2, workers=2, processes=processes) as loader:
                assert torch.cat([b["id"] for b in loader]).tolist() == [*range(0, -40, -1)]


def test_a_thread_that_cannot_open_gets_no_other_threads_handle():
    failures = [OSError(errno.EMFILE, "Too many open files")] * 9 + [None]

    class Rows(list):
        thread_safe = True

        def open(self):
            if failure := failures.pop():
                raise failure

    data = fl.source(Rows([{"x": 1}]))
    assert data[0]["x"] == 1
    with ThreadPoolExecutor(1) as pool, pytest.raises(fl.SampleError, match="Too many open"):
        pool.submit(data.read, [0]).result()


def test_a_source_that_draws_is_not_blamed_for_an_unknown_field():
    class Noise:
        def __len__(self):
            return 4

        def read(self, indices):
            return {"x": np.random.rand(len(indices))}

    (data := fl.source(Noise())).read([0, 1])
    with pytest.raises(fl.UsageError, match="unknown field 'y'. Valid: x"):
        data.column("y")
