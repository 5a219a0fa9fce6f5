"""Each peer's writer and reader, with the settings that serve it best."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import grain
import litdata
import numpy as np
import torch
import webdataset
from array_record.python.array_record_module import ArrayRecordWriter
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from benchmarks.workloads import SHARDS, Workload

Epochs = Iterable[dict[str, Any]]

_SHUFFLE_BUFFER = 1000


def write_webdataset(work: Workload, folder: Path) -> int:
    """Raw bytes, which spare webdataset the parsing of .npy headers."""
    folder.mkdir()
    pattern = str(folder / "%06d.tar")
    with webdataset.ShardWriter(
        pattern, maxcount=work.per_shard, verbose=0, mtime=0, encoder=False
    ) as sink:
        for index in range(work.size):
            sample: dict[str, Any] = {
                f"{n}.bin": work.data[n][index].tobytes() for n in work.layout
            }
            if work.labelled:
                sample["label.cls"] = b"%d" % work.data["label"][index]
            sink.write({"__key__": f"{index:09d}", **sample})
    return work.size


def read_webdataset(work: Workload, folder: Path, workers: int) -> Epochs:
    urls = sorted(map(str, folder.glob("*.tar")))
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls), seed=0, detshuffle=True)
    collate = functools.partial(_collate_members, work.layout)
    batches = dataset.shuffle(min(_SHUFFLE_BUFFER, work.per_shard)).batched(
        work.batch_size, collation_fn=collate
    )
    return DataLoader(batches, None, num_workers=workers, persistent_workers=workers > 0)


def _collate_members(layout: dict[str, Any], samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = {}
    for name, (dtype, shape) in layout.items():
        joined = bytearray().join(sample[f"{name}.bin"] for sample in samples)
        batch[name] = np.frombuffer(joined, dtype).reshape(-1, *shape)
    if "label.cls" in samples[0]:
        batch["label"] = np.array([int(sample["label.cls"]) for sample in samples])
    return batch


def write_litdata(work: Workload, folder: Path) -> int:
    """Through its writer directly: ``optimize`` adds seconds of process start-up."""
    folder.mkdir()
    cache = Cache(str(folder), chunk_size=work.per_shard)
    for index in range(work.size):
        sample: dict[str, Any] = {name: work.data[name][index] for name in work.layout}
        if work.labelled:
            sample["label"] = int(work.data["label"][index])
        cache[index] = sample
    cache.done()
    cache.merge()
    return work.size


def read_litdata(work: Workload, folder: Path, workers: int, batch_decode: int | str) -> Epochs:
    dataset = litdata.StreamingDataset(str(folder), shuffle=True, batch_decode=batch_decode)
    return litdata.StreamingDataLoader(
        dataset,
        batch_size=work.batch_size,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=_collate_arrays,
    )


def _collate_arrays(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Faster than torch's default, which makes a tensor of each sample first."""
    return {name: torch.from_numpy(np.array([s[name] for s in samples])) for name in samples[0]}


def write_records(folder: Path, records: Iterator[bytes], count: int) -> int:
    folder.mkdir()
    for number in range(SHARDS):
        writer = ArrayRecordWriter(
            str(folder / f"{number}.array_record"), "group_size:1,uncompressed"
        )
        for record in itertools.islice(records, count // SHARDS):
            writer.write(record)
        writer.close()
    return count


def write_grain(work: Workload, folder: Path) -> int:
    columns = list(work.data.values())
    return write_records(
        folder, (b"".join(c[i].tobytes() for c in columns) for i in range(work.size)), work.size
    )


def read_grain(work: Workload, folder: Path, workers: int, processes: bool = False) -> Epochs:
    record = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in work.data.items()])

    def collate(records: list[bytes]) -> dict[str, Any]:
        rows = np.frombuffer(b"".join(records), record)
        return {name: rows[name].copy() for name in record.names}

    return GrainEpochs(folder, work.batch_size, collate, workers, processes)


class GrainEpochs:
    """Cut from one endless run, so that Grain's worker processes start only once."""

    def __init__(
        self, folder: Path, batch_size: int, collate: Any, workers: int, processes: bool
    ) -> None:
        source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.iterdir())))
        epoch = grain.MapDataset.source(source).shuffle(0).batch(batch_size, batch_fn=collate)
        threads = 0 if processes else workers
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        # Grain sends arrays between processes through shared memory, and would pickle tensors.
        batches = epoch.map(_as_arrays).repeat().to_iter_dataset(options)
        self._batches = endless(batches, workers if processes else 0)
        self._steps = len(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(_as_tensors, itertools.islice(self._batches, self._steps))


def endless(batches: Any, processes: int) -> Iterator[dict[str, Any]]:
    """Grain's iterator, already started, so that no timing waits for its processes."""
    options = grain.MultiprocessingOptions(processes, per_worker_buffer_size=2)
    running = iter(batches.mp_prefetch(options, worker_init_fn=_use_one_thread))
    return itertools.chain([next(running)], running)


def _use_one_thread(worker: int, workers: int) -> None:
    """As the workers of a ``DataLoader`` do."""
    torch.set_num_threads(1)


def _as_arrays(batch: dict[str, Any]) -> dict[str, Any]:
    return {n: each.numpy() if torch.is_tensor(each) else each for n, each in batch.items()}


def write_arrays(work: Workload, folder: Path) -> None:
    folder.mkdir()
    for name, array in work.data.items():
        np.save(folder / name, array)


def read_memory_map(work: Workload, folder: Path, workers: int) -> Epochs:
    options = {"collate_fn": _as_tensors, "num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(_Mapped(folder, work.size), work.batch_size, shuffle=True, **options)


class _Mapped(torch.utils.data.Dataset):
    """A whole batch with one ``take``, which is as fast as a Dataset can be."""

    def __init__(self, folder: Path, size: int) -> None:
        self._arrays = {f.stem: np.asarray(np.load(f, mmap_mode="r")) for f in folder.iterdir()}
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        rows = np.array(indices)
        return {name: array.take(rows, axis=0) for name, array in self._arrays.items()}


def _as_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    return {n: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for n, v in batch.items()}


class RamLimit:
    """``np.take`` from one array for each field, on one thread, in a new order each epoch."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        order, size = self._rng.permutation(self._work.size), self._work.batch_size
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield {n: torch.from_numpy(a.take(rows, axis=0)) for n, a in self._work.data.items()}
