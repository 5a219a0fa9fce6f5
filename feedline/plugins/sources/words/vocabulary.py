"""Vocabularies and location tables: building, checking, and LightRNN's files for them."""

import collections
import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.digest import derive_key, digest
from feedline.core.errors import UsageError
from feedline.plugins.number_tables import read_table
from feedline.storage.folder import LocalFolder
from feedline.storage.text_files import read_text

UNKNOWN = "<unk>"
_GAP = -1


def commonest(words: list[str], counts: Array, size: int, always: list[str]) -> list[str]:
    """By count, ties by spelling. Those of ``always`` that miss the cut replace the last."""
    if size < len(always):
        raise UsageError(f"vocab_size must leave room for {' and '.join(always)}")
    least = np.partition(counts, -size)[-size] if size < len(counts) else 0
    chosen = np.array(sorted(np.flatnonzero(counts >= least).tolist(), key=words.__getitem__))
    ranked = [words[n] for n in chosen[np.argsort(-counts[chosen], kind="stable")][:size].tolist()]
    missing = [word for word in always if word not in ranked]
    for _ in range(len(ranked) + len(missing) - size):
        del ranked[next(n for n in reversed(range(len(ranked))) if ranked[n] not in always)]
    return ranked + missing


def given_vocabulary(given: Path | Sequence[str], encoding: str | None) -> list[str]:
    origin = "vocab"
    if isinstance(given, Path):
        origin = str(given)
        lines = _vocabulary_text(given.expanduser(), encoding).split("\n")
        given = [word for line in lines if (word := line.strip())]
    if not given:
        raise UsageError(f"{origin} holds no words")
    if odd := next((repr(word) for word in given if word.split() != [word]), None):
        raise UsageError(
            f"{origin} holds {odd}, which is not one word. Give one a line, no counts."
        )
    if len(set(given)) < len(given):
        word = collections.Counter(given).most_common(1)[0][0]
        raise UsageError(f"{origin} holds the duplicate word {word!r}. Keep one.")
    return list(given)


def _vocabulary_text(path: Path, encoding: str | None) -> str:
    """LightRNN's files are UTF-8, whatever the corpus is; text that decodes as such surely is."""
    try:
        return read_text(path)
    except UsageError:
        return read_text(path, encoding)


def allocated_table(size: int, seed: int) -> Array:
    """Shuffled ids in the first cells of the smallest square that holds them."""
    from feedline.kernels.random import row_keys

    side = math.isqrt(size - 1) + 1
    ids = np.argsort(row_keys(derive_key("word table", seed), np.arange(size)))
    return np.pad(ids, (0, side * side - size), constant_values=_GAP).reshape(side, side)


def given_table(given: Any, size: int) -> Array:
    origin = "table"
    if isinstance(given, str | os.PathLike):
        origin = str(given)
        given = read_table(Path(given).expanduser(), whole=True)
    try:
        table = np.asarray(given)
    except ValueError:
        raise UsageError(f"{origin} is not square: its rows differ in length") from None
    if table.ndim != 2 or table.shape[0] != table.shape[1] or table.dtype.kind not in "iu":
        raise UsageError(
            f"{origin} is not a square of integers, but {table.shape} of {table.dtype}"
        )
    ids = table[table != _GAP].astype(np.int64)
    if len(strangers := ids[(ids < 0) | (ids >= size)]):
        raise UsageError(
            f"{origin} holds the id {strangers[0]}, but the vocabulary has {size:,} words. Give "
            "the vocab= that it was made for."
        )
    uses = np.bincount(ids, minlength=size)
    if (uses != 1).any():
        fault, word = ("repeats", uses.argmax()) if uses.max() > 1 else ("misses", uses.argmin())
        raise UsageError(f"{origin} {fault} the id {word}. Each word needs exactly one cell.")
    return table.astype(np.int64)


def check_built_vocabulary(given: Any, table: Array, vocab: list[str]) -> None:
    """A table holds only ids, so it fits any vocabulary of its size, whatever the words are."""
    remedy = "Give the vocab= that the table was made for."
    note = _note_of(given) if isinstance(given, str | os.PathLike) else None
    noted = read_text(note).split() if note and note.is_file() else []
    ours = _digests(table, vocab)
    if noted[:1] != ours[:1]:
        raise UsageError(
            "table= is given without vocab=, and holds only ids, which may stand for the words of "
            f"another text. {remedy} For a pipeline's, that is meta['vocab']."
        )
    if noted != ours:
        raise UsageError(f"{given} was saved with another vocabulary than this text's. {remedy}")


def _note_of(table_path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(table_path)}.digests").expanduser()


def _digests(table: Any, vocab: list[str]) -> list[str]:
    return [digest(np.asarray(table, np.int64)), digest(*vocab)]


def save_word_positions(
    pipeline: Any,
    vocab: str | os.PathLike[str] | None = None,
    table: str | os.PathLike[str] | None = None,
) -> None:
    """Save the vocabulary and table of a ``word_position`` pipeline in LightRNN's formats.

    Give the files to another ``word_position`` source as ``vocab`` and ``table``, so that
    validation text gets the ids and cells that the training text has. Existing files are replaced.

    Args:
        pipeline: A pipeline from that source, or the shards that were written from one.
        vocab: Where to save the words, one a line in the order of their ids, as UTF-8.
        table: Where to save the table, one row of ids a line, with -1 for empty cells. A small
            ``<table>.digests`` beside it lets a source refuse it with another vocabulary.

    Raises:
        UsageError: If the pipeline has no vocabulary, or neither path is given.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("train.txt").write_text("to be or not to be")
        >>> train = fl.source("word_position", path="train.txt", seq_len=2)
        >>> fl.save_word_positions(train, vocab="vocab.txt", table="table.txt")
        >>> Path("vocab.txt").read_text().split()
        ['be', 'to', 'not', 'or', '<unk>']
    """
    meta = pipeline.meta
    if not {"vocab", "table"} <= meta.keys():
        raise UsageError("this pipeline has no vocabulary: it does not come from 'word_position'")
    if vocab is None and table is None:
        raise UsageError("give a path as vocab=, as table=, or both")
    rows = ("".join(f"{cell} " for cell in row) for row in meta["table"])
    note = (None if table is None else _note_of(table)), _digests(meta["table"], meta["vocab"])
    # Earlier files are replaced only once all are written, so that a full disk loses nothing.
    with contextlib.ExitStack() as publishing:
        for path, lines in ((vocab, meta["vocab"]), (table, rows), note):
            if path is not None:
                place = Path(path).expanduser().resolve()
                file = publishing.enter_context(
                    LocalFolder(str(place.parent)).publishing(place.name)
                )
                file.write("".join(f"{line}\n" for line in lines).encode())
                file.flush()
