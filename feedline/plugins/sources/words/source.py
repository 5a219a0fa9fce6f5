"""Word positions as a source."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from feedline.contract.argument_types import Incidental, Side
from feedline.contract.facts import BY_FIELD
from feedline.core.batch import Array, Batch, Indices
from feedline.core.digest import digest
from feedline.core.errors import UsageError, warn
from feedline.plugins.sources.base import BuiltinSource
from feedline.plugins.sources.words import vocabulary
from feedline.plugins.sources.words.vocabulary import UNKNOWN
from feedline.plugins.stages.conversion import one_hot
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.paths import files_below, find_files, training_siblings

if TYPE_CHECKING:
    from feedline.plugins.sources.words.corpus import Corpus

_DEFAULT_VOCABULARY = 10_000
_MOSTLY = 2 / 3
_SUFFIXES = (".txt", ".txt.gz", ".tokens")


class WordPosition(BuiltinSource):
    """LightRNN's row and column streams, from plain or gzipped text.

    The vocabulary is laid out in a square table, so that each word is a row and a column. Pairs of
    adjacent words are joined in file order and cut into sequences. With ``across_lines=True`` and
    ``tail="pad"``, every token but the first is a target exactly once. Text is tokenised once, into
    the disk cache.

    Each field is int64 of length ``seq_len``. ``input1`` and ``input2`` are the current word's row
    and column, ``label1`` is its column, and ``label2`` is the next word's row. ``word1`` and
    ``word2`` are the two words' ids. ``meta`` has ``vocab``, ``vocab_size``, ``table``, ``side``
    and ``eos``, and ``fl.save_word_positions`` saves the vocabulary and the table.

    Args:
        path: A file, a glob, a list, or a folder of ``.txt``, ``.txt.gz`` or ``.tokens`` files.
        seq_len: The number of word pairs in a sample.
        eos: A word, such as ``"</s>"``, to append to each line that is not empty.
        vocab: The words in the order of their ids, as a list or a file with one word a line. Other
            words become ``<unk>``, which it must then hold. By default it is built from the text,
            or for a file such as ``valid.txt`` from the ``train.txt`` beside it.
        table: A square array of ids with -1 for empty cells, or a file of such rows. By default the
            ids are shuffled into the smallest square that holds them. Give its ``vocab`` too.
        vocab_size: Without ``vocab``, how many of the commonest words to keep; by default 10,000.
            ``<unk>`` and ``eos`` are always among them.
        seed: Seeds the default table.
        one_hot: Whether the two inputs and two labels are one-hot, as float32 of seq_len×side.
        encoding: That of text that is not UTF-8 and has no byte-order mark.
        cache_dir: The disk cache's folder. By default ``FEEDLINE_CACHE_DIR``, else the user's cache
            folder.
        cache_size: How much the disk cache keeps of these files, in bytes or as in ``"20GB"``. By
            default ``FEEDLINE_CACHE_SIZE``, else 50 GB.
        across_lines: Whether the end of a line pairs with the start of the next, so that the text
            is one stream.
        tail: ``"drop"`` leaves out an incomplete last sequence. ``"pad"`` fills it with zeros, and
            adds the boolean field ``mask``, which is false on those.
    """

    feedline_columns = MappingProxyType({"sequence": None})

    def __init__(
        self,
        path: Path | Sequence[Path],
        seq_len: Side = 32,
        eos: str | None = None,
        vocab: Annotated[Path | Sequence[str] | None, Incidental] = None,
        table: Annotated[Path | np.ndarray | Sequence[Any] | None, Incidental] = None,
        vocab_size: Annotated[Side | None, Incidental] = None,
        seed: Annotated[int, Incidental] = 0,
        one_hot: bool = False,
        encoding: Annotated[str | None, Incidental] = None,
        cache_dir: Annotated[Path | None, Incidental] = None,
        cache_size: Annotated[int | str | None, Incidental] = None,
        across_lines: bool = False,
        tail: Literal["drop", "pad"] = "drop",
    ) -> None:
        from feedline.plugins.sources.words.corpus import STREAMS, Corpus

        if eos is not None and eos.split() != [eos]:
            raise UsageError(f"eos must be one word, such as '</s>', not {eos!r}")
        if vocab is not None and vocab_size is not None:
            raise UsageError("vocab_size is for building a vocabulary. With vocab=, leave it out.")
        given = None if vocab is None else vocabulary.given_vocabulary(vocab, encoding)
        files, cache = find_files(path, _SUFFIXES), DiskCache("text", cache_dir, cache_size)
        self._corpus = Corpus(files, encoding, cache)
        self._follow_training([] if given else _trained_beside(files))
        self._length, self._eos, self._one_hot = seq_len, eos, one_hot
        self._across_lines, self._pads = across_lines, tail == "pad"
        self._pairs = self._corpus.pair_count(bool(eos), across_lines)
        if not len(self):
            within = "" if across_lines else " within its lines"
            raise UsageError(
                f"{path} is too short for one sequence: it has {self._pairs} pairs of adjacent "
                f"words{within}, and seq_len is {seq_len}. Lower seq_len, or give more text."
            )
        words = self._corpus.words()
        text = Corpus([*self.trained], encoding, cache) if self.trained else self._corpus
        known = words if text is self._corpus else text.words()
        self._vocab = given or _built(text, known, vocab_size or _DEFAULT_VOCABULARY, eos)
        size = len(self._vocab)
        self._table = (
            vocabulary.allocated_table(size, seed)
            if table is None
            else vocabulary.given_table(table, size)
        )
        if table is not None and vocab is None:
            vocabulary.check_built_vocabulary(table, self._table, self._vocab)
        ids, is_known = _ids_of(words, self._vocab, eos)
        lost = np.where(is_known, 0, self._corpus.counts)
        _check_lost(words, lost, self._corpus.counts.sum(), given)
        places = np.argsort(self._table, axis=None)[-size:][ids]
        self._cells = np.stack([ids, *np.divmod(places, len(self._table))], axis=1).astype(np.int32)
        sizes = {"vocab_size": size, "side": len(self._table)}
        ids_mean = digest("\n".join(self._vocab))
        codings = dict.fromkeys(STREAMS[:4], digest(ids_mean, self._table))
        codings |= dict.fromkeys(STREAMS[4:], ids_mean)
        self.meta = {**sizes, "eos": eos, "vocab": self._vocab, "table": self._table} | {
            BY_FIELD: {name: {"coding": each} for name, each in codings.items()}
        }
        whole = digest(self._corpus.content, "\n".join(self._vocab), self._table)
        if across_lines:
            self.fingerprint, self.feedline_evidence = self._corpus.content, whole
        else:  # Users' orders follow from this, so the table has to stay in it.
            self.fingerprint = whole

    def __len__(self) -> int:
        return -(-self._pairs // self._length) if self._pads else self._pairs // self._length

    def column(self, name: str) -> Indices:
        if name != "sequence":
            raise KeyError(name)
        return np.arange(len(self))

    def read(self, indices: Indices) -> Batch:
        from feedline.plugins.sources.words.corpus import STREAMS

        firsts = indices * self._length
        streams = self._corpus.streams(
            firsts, self._length, self._cells, bool(self._eos), self._across_lines
        )
        batch = dict(zip(STREAMS, streams, strict=True))
        if self._one_hot:
            for name in STREAMS[:4]:
                batch[name] = one_hot(batch[name], len(self._table), 2, np.float32)
        if self._pads:
            batch["mask"] = firsts[:, None] + np.arange(self._length) < self._pairs
        return batch


def _trained_beside(files: list[Path]) -> list[Path]:
    """Those of the same names, or else all in the folder of training."""
    if not all(beside := [training_siblings(each.absolute()) for each in files]):
        folders = {each.absolute().parent for each in files}
        siblings = training_siblings(folders.pop()) if len(folders) == 1 else []
        found = (file for each in siblings for file in files_below(each))
        beside = [[file for file in found if file.name.lower().endswith(_SUFFIXES)]]
    return [*dict.fromkeys(file for each in beside for file in each)]


def _built(corpus: "Corpus", words: list[str], size: int, eos: str | None) -> list[str]:
    counts = corpus.counts.copy()
    if eos is not None:
        if eos not in words:
            words, counts = [*words, eos], np.append(counts, 0)
        counts[words.index(eos)] += corpus.lines
    return vocabulary.commonest(words, counts, size, list(dict.fromkeys([eos or UNKNOWN, UNKNOWN])))


def _ids_of(words: list[str], vocab: list[str], eos: str | None) -> tuple[Array, Array]:
    """The id of each word of the corpus and then of the end marker; and which words are known."""
    numbers = dict(zip(vocab, itertools.count()))
    if eos is not None and eos not in numbers:
        raise UsageError(f"the vocabulary lacks the end marker {eos!r}. Add it, or leave out eos=.")
    found = np.fromiter(map(numbers.get, words, itertools.repeat(-1)), np.int64, len(words))
    ids = np.append(np.where(found < 0, numbers.get(UNKNOWN, -1), found), numbers.get(eos or "", 0))
    if ids.min() < 0:
        raise UsageError(
            f"the word {words[ids.argmin()]!r} is not in the vocabulary, which has no {UNKNOWN} to "
            "stand for it. Add either."
        )
    return ids, found >= 0


def _check_lost(words: list[str], lost: Array, total: int, given: list[str] | None) -> None:
    """A vocabulary that is small on purpose has words that the text has too."""
    if (share := lost.sum() / total) <= _MOSTLY:
        return
    cause = f"{share:.0%} of the text becomes {UNKNOWN}, even the word {words[lost.argmax()]!r}."
    if given and 2 * np.count_nonzero(lost == 0) < len({*given} - {UNKNOWN}):
        raise UsageError(
            f"{cause} Give a vocab= of this text's language, in the same letter case and encoding."
        )
    warn(f"{cause} Raise vocab_size, or give a larger vocab=.")
