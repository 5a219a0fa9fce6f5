"""Token lists from Parquet beside ``datasets``, a CSV of photos beside a folder, and memory."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import feedline as fl
from benchmarks.harness import REAL_DATA, Run, Settings, figure, race, table, times
from benchmarks.memory import isolated, megabytes
from benchmarks.sizes import sized

_ROWS, _BATCH_SIZE, _GROUP_ROWS = sized(50_000, 5_000), 64, sized(10_000, 1_000)


def run(settings: Settings) -> str:
    return "\n\n".join(
        [_tokens(settings), _photos(settings), _openings(settings), _memory(settings)]
    )


def _write_tokens(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    schema = pa.schema({"tokens": pa.list_(pa.int32()), "label": pa.int64()})
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(rows // _GROUP_ROWS):
            ends = np.append(0, rng.integers(16, 513, _GROUP_ROWS).cumsum())
            tokens = pa.ListArray.from_arrays(ends, rng.integers(50_000, size=ends[-1], dtype="i4"))
            writer.write_table(pa.table([tokens, np.arange(_GROUP_ROWS) % 10], schema))


def _consume(batches: Iterable[dict[str, Any]]) -> int:
    labels = torch.cat([batch["label"] for batch in batches])
    if 2 * int(labels.sum()) != 9 * len(labels):
        raise RuntimeError("the labels are wrong")
    return len(labels)


def _padded(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence([torch.as_tensor(row["tokens"]) for row in rows], batch_first=True)
    return {"tokens": tokens, "label": torch.tensor([int(row["label"]) for row in rows])}


class _ArrowBatches:
    """A batch in one call, with no Python number for each token: the quickest way that we found."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        rows = self._dataset[indices].combine_chunks()
        lists = rows["tokens"].chunk(0)
        lengths = lists.value_lengths().to_numpy()
        tokens = np.zeros((len(lengths), lengths.max()), np.int32)
        tokens[np.arange(lengths.max()) < lengths[:, None]] = lists.flatten().to_numpy()
        return {"tokens": torch.from_numpy(tokens), "label": torch.tensor(rows["label"].to_numpy())}


def _tokens(settings: Settings) -> str:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    import datasets

    datasets.disable_progress_bars()
    with settings.scratch() as folder:
        _write_tokens(path := folder / "tokens.parquet", _ROWS)
        ours = fl.source("table", path=path, cache_dir=folder / "cache").shuffle()
        loaders: dict[str, Any] = {
            "feedline": ours.apply("pad", field="tokens").loader(_BATCH_SIZE)
        }
        theirs = datasets.Dataset.from_parquet(str(path), cache_dir=str(folder / "hf"))
        forms = {
            f"datasets {form}": (theirs.with_format(form), _padded) for form in ("torch", "numpy")
        }
        for form, (dataset, collate) in (forms | {"arrow": (_ArrowBatches(theirs), dict)}).items():
            for workers in (0, 2):
                options = {"num_workers": workers, "persistent_workers": workers > 0}
                loader = DataLoader(dataset, _BATCH_SIZE, True, collate_fn=collate, **options)
                loaders[f"{form} {workers}"] = loader
        runs = {name: functools.partial(_consume, each) for name, each in loaders.items()}
        result = race("tokens", runs, settings.rounds, finalists=("datasets", "arrow"))
    best, tuned = result.best("datasets"), result.best("arrow")
    gain = result.ratio("feedline", tuned)
    settings.chart(REAL_DATA, "Token lists from Parquet", "datasets, tuned", gain)
    column = {
        "**Feedline**": figure(result.rate("feedline")),
        "`datasets`": figure(result.rate(best)),
        "`datasets`, with our own Arrow batching": figure(result.rate(tuned)),
        "**Over `datasets`**": times(result.ratio("feedline", best)),
        "Over it with Arrow batching": times(gain),
    }
    return table("Samples a second", {"token lists": column})


def _photos(settings: Settings) -> str:
    from benchmarks.photos import SIDE, make_photos

    with settings.scratch() as folder:
        lines = ["id,kind"]
        for index, photo in enumerate(make_photos()[:1000]):
            (folder / "photos" / f"c{index % 10}").mkdir(parents=True, exist_ok=True)
            (folder / "photos" / f"c{index % 10}" / f"{index:05d}.jpg").write_bytes(photo)
            lines.append(f"{index:05d},c{index % 10}")
        (path := folder / "labels.csv").write_text("\n".join(lines))
        files = {"image": "photos/{kind}/{id}.jpg"}
        sources = {
            "table": fl.source("table", path=path, label="kind", files=files, cache_dir=folder),
            "folder": fl.source("image_folder", path=folder / "photos"),
        }
        runs = {
            name: functools.partial(
                _consume, each.shuffle().apply("random_resized_crop", size=SIDE).loader(_BATCH_SIZE)
            )
            for name, each in sources.items()
        }
        result = race("photos", runs, 4 * settings.rounds)
    column = {
        "CSV with `files=`": figure(result.rate("table")),
        "`image_folder`": figure(result.rate("folder")),
        "Ratio": times(result.ratio("table", "folder")),
    }
    return table("Samples a second", {"JPEG, cropped": column})


def first_epoch(path: str, cache: str) -> float:
    """The seconds until the first batch. The rest is read for the memory that it takes."""
    list(fl.source(pa.table({"x": [1]})).shuffle().loader(1))
    began = time.perf_counter()
    batches = iter(fl.source("table", path=path, cache_dir=cache).shuffle().loader(_BATCH_SIZE))
    next(batches)
    seconds = time.perf_counter() - began
    for _ in batches:
        pass
    return seconds


def _write_texts(path: Path, rows: int) -> None:
    texts = [f"Row {row} holds a sentence, of no great length." * 4 for row in range(_GROUP_ROWS)]
    group = pa.table({"text": texts, "label": np.arange(_GROUP_ROWS) % 10})
    pyarrow.csv.write_csv(pa.concat_tables([group] * (rows // _GROUP_ROWS)), path)


def _write_numbers(path: Path, rows: int, columns: int, are_whole: bool = True) -> None:
    rng = np.random.default_rng(0)
    cells = (
        rng.integers(256, size=(columns, rows)) if are_whole else rng.normal(size=(columns, rows))
    )
    pyarrow.csv.write_csv(pa.table({f"x{n}": each for n, each in enumerate(cells)}), path)


def _write_lines(path: Path, rows: int, are_chats: bool) -> None:
    with path.open("w") as file:
        for row in range(rows):
            text = f"Row {row} holds a sentence, of no great length." * 4
            turns = [{"role": role, "content": text} for role in ("user", "assistant")]
            own = {"messages": turns} if are_chats else {"text": text, "label": row % 10}
            print(json.dumps({"id": row} | own), file=file)


def first_openings(folder: Path) -> dict[str, Run]:
    """Each opens a file with an empty cache, and reads a sample."""
    writers: dict[str, Callable[[Path], None]] = {
        "texts.csv": lambda path: _write_texts(path, 2 * _ROWS),
        "integers.csv": lambda path: _write_numbers(path, 2 * _ROWS, 50),
        "floats.csv": lambda path: _write_numbers(path, 2 * _ROWS, 10, are_whole=False),
        "texts.jsonl": lambda path: _write_lines(path, 2 * _ROWS, are_chats=False),
        "chats.jsonl": lambda path: _write_lines(path, _ROWS, are_chats=True),
    }
    for name, write in writers.items():
        if not (folder / name).exists():
            write(folder / name)

    def first_opening(path: Path) -> int:
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return _opened(path, Path(cache)) * path.stat().st_size

    return {f"`{name}`": functools.partial(first_opening, folder / name) for name in writers}


def _opened(path: Path, cache: Path) -> int:
    return len([fl.source("table", path=path, cache_dir=cache)[0]])


def _openings(settings: Settings) -> str:
    with settings.scratch() as folder:
        first = race("opening", first_openings(folder), settings.rounds)
        rows = sized(42_000, 4_200)
        _write_numbers(folder / "wide.csv", rows, 785)
        _write_numbers(folder / "narrow.csv", rows * 785 // 10, 10)
        runs = {
            n: functools.partial(_opened, folder / f"{n}.csv", folder) for n in ("wide", "narrow")
        }
        for each in runs.values():
            each()
        again = race("reopening", runs, settings.rounds, close=tuple(runs))
    column = {f"{name}, first": f"{1e9 / first.rate(name):.0f} ms a MB" for name in first.rates}
    column[f"785 columns and {rows:,} rows, again"] = f"{1e3 / again.rate('wide'):.0f} ms"
    column["The same over as many cells in 10 columns"] = times(again.ratio("narrow", "wide"))
    return table("Opening, and one sample", {"time": column})


def _memory(settings: Settings) -> str:
    columns = {}
    for rows in (_ROWS, 10 * _ROWS):
        column = columns[f"{rows:,} rows"] = {}
        for name, write in (("tokens.parquet", _write_tokens), ("texts.csv", _write_texts)):
            with settings.scratch() as folder:
                write(path := folder / name, rows)
                seconds, peak = isolated(first_epoch, path, folder / "cache")
                column[f"`{name}`"] = megabytes(path.stat().st_size)
                column[f"Until the first batch of `{name}`"] = f"{seconds:.1f} s"
                column[f"Own memory for `{name}`"] = megabytes(peak)
    return table("From an empty cache", columns)
