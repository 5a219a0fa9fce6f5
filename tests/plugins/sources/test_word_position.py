import contextlib
import gzip
import itertools
import pickle
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.plugins.sources.words import corpus
from feedline.plugins.sources.words.tokeniser import Tokeniser, encoded
from feedline.storage import text_files
from tests.support import assert_same, seeded, whole

pytestmark = pytest.mark.kernels

TEXT = "the cat sat on the mat\nsolo\nthe café is à côté of the mat\n"


def words(path, **arguments):
    return fl.source("word_position", path=path, **arguments)


def reference(lines, vocab, table, seq_len, eos=None):
    ids = {word: number for number, word in enumerate(vocab)}
    cells = {word: (r, c) for r, row in enumerate(table) for c, word in enumerate(row)}
    rows = []
    for line in lines:
        tokens = line.split() + [eos] * bool(eos and line.split())
        for current, following in itertools.pairwise(ids.get(t, ids["<unk>"]) for t in tokens):
            row, column = cells[current]
            rows.append([row, column, column, cells[following][0], current, following])
    streams = np.array(rows[: len(rows) // seq_len * seq_len]).T.reshape(6, -1, seq_len)
    names = ["input1", "input2", "label1", "label2", "word1", "word2"]
    return dict(zip(names, streams, strict=True))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "clean.txt").write_text(TEXT)
    return tmp_path / "clean.txt"


@pytest.mark.slow
@pytest.mark.parametrize("eos", [None, "</s>"])
@pytest.mark.parametrize("lightrnn", [False, True])
def test_wikitext_equals_the_reference_directly_and_through_shards(data, eos, lightrnn, tmp_path):
    path, files = data / "text" / "wikitext-2" / "valid.txt", data / "text" / "lightrnn"
    lines = path.read_text().split("\n")
    if lightrnn:
        source = words(
            path, eos=eos, vocab=files / "vocab.txt", table=str(files / "word-0.location")
        )
        vocab = (files / "vocab.txt").read_text().split()
        table = np.loadtxt(files / "word-0.location", int).tolist()
    else:
        source, counts = words(path, eos=eos), Counter(" ".join(lines).split())
        counts += Counter({eos: sum(bool(line.split()) for line in lines)} if eos else {})
        vocab, table = sorted(counts, key=lambda w: (-counts[w], w))[:10_000], source.meta["table"]
    expected, shards = reference(lines, vocab, table, 32, eos), source.write(tmp_path)
    assert_same(whole(source), expected)
    assert_same(whole(shards), expected)
    side = 40 if lightrnn else 100
    meta = {"vocab_size": len(vocab), "side": side, "eos": eos, "vocab": vocab, "table": table}
    assert shards.meta == source.meta == meta


@settings(seeded, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text("ab é\t\r\n\u3000", max_size=150), min_size=1, max_size=3),
    st.integers(4, 40),
    st.sampled_from([None, "a", "</s>"]),
)
def test_any_text_in_any_chunks(monkeypatch, tmp_path_factory, texts, chunk_bytes, eos):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", chunk_bytes)
    texts, folder = [*texts, "a b c d"], tmp_path_factory.mktemp("text")
    for number, each in enumerate(texts):
        (folder / f"{number}.txt").write_bytes(each.encode())
    source = words(folder / "*.txt", seq_len=3, eos=eos, vocab_size=6)
    lines = "\n".join(texts).replace("\r", "\n").split("\n")
    assert_same(whole(source), reference(lines, source.meta["vocab"], source.meta["table"], 3, eos))


def test_one_hot_directly_and_after_shards(text, tmp_path):
    ids, hot = words(text, seq_len=4), words(text, seq_len=4, one_hot=True)
    fields = ["input1", "input2", "label1", "label2"]
    expected = whole(ids) | {n: np.eye(4, dtype=np.float32)[whole(ids)[n]] for n in fields}
    assert_same(whole(hot), expected)
    stored = ids.write(tmp_path / "set")
    assert_same(whole(stored.apply("one_hot", field=fields, classes=stored.meta["side"])), expected)


@pytest.mark.filterwarnings("ignore:100% of the text")
def test_the_built_vocabulary_and_table(text):
    assert words(text, seq_len=2, vocab_size=4).meta["vocab"] == ["the", "mat", "café", "<unk>"]
    assert words(text, seq_len=2, vocab_size=2, eos="</s>").meta["vocab"] == ["</s>", "<unk>"]
    first, second = (np.ravel(words(text, seq_len=2, seed=s).meta["table"]) for s in (0, 1))
    assert (sorted(first[:12]), list(first[12:])) == (list(range(12)), [-1] * 4)
    assert list(first) != list(second)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "blank lines": lambda text: text.replace("\n", " \n\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_saved_files_read_back_however_they_were_saved_again(text, how, tmp_path):
    clean = words(text, seq_len=3, seed=5)
    files = {"vocab": tmp_path / "vocab.txt", "table": tmp_path / "word-0.location"}
    fl.save_word_positions(clean.write(tmp_path / "set"), **files)
    for path in (text, *files.values()):
        path.write_bytes(SAVED[how](path.read_text()))
    again = words(text, seq_len=3, **files)
    assert_same(whole(again), whole(clean))
    assert again.loader(1).state_dict() == clean.loader(1).state_dict()


def test_lightrnns_files_are_saved_as_they_came(data, text, tmp_path):
    given = data / "text" / "lightrnn" / "vocab.txt", data / "text" / "lightrnn" / "word-0.location"
    source = words(text, seq_len=2, vocab=given[0], table=given[1])
    fl.save_word_positions(source, tmp_path / "vocab", tmp_path / "table")
    assert [(tmp_path / n).read_bytes() for n in ("vocab", "table")] == [
        f.read_bytes() for f in given
    ]


def test_text_is_tokenised_once_and_again_when_it_changes(text, monkeypatch):
    runs, tokenise = [], corpus._write
    monkeypatch.setattr(corpus, "_write", lambda *a: runs.append(1) or tokenise(*a))
    first = words(text, seq_len=2)
    turned = words(
        text, seq_len=2, vocab=first.meta["vocab"], table=np.array(first.meta["table"]).T
    )
    assert_same(whole(pickle.loads(pickle.dumps(turned)))["input1"], whole(first)["input2"])
    words(text, seq_len=5, eos="</s>")
    assert len(runs) == 1
    text.write_text(TEXT.replace("cat", "dog"))
    assert "dog" in words(text, seq_len=2).meta["vocab"]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16-le", 1)])
def test_other_encodings_must_be_named(text, encoding, line):
    expected = whole(words(text, seq_len=2))
    text.write_bytes(TEXT.encode(encoding))
    with pytest.raises(fl.UsageError, match=rf"clean\.txt, line {line}, .*encoding="):
        words(text, seq_len=2)
    assert_same(whole(words(text, seq_len=2, encoding=encoding)), expected)


def test_a_stray_nul_is_named(text):
    text.write_text("a b c\nd\0 e f\n")
    with pytest.raises(fl.UsageError, match=r"line 2, has a NUL character\. Remove it"):
        words(text, seq_len=2)


@pytest.mark.parametrize("of_vocab", ["utf-8", "utf-16", "cp1252"])
def test_a_vocabulary_is_in_unicode_or_in_the_texts_encoding(text, of_vocab, tmp_path):
    text.write_text("café au lait", "cp1252")
    (tmp_path / "vocab").write_text("lait\nau\ncafé\n", of_vocab)
    source = words(text, seq_len=2, encoding="cp1252", vocab=tmp_path / "vocab")
    assert source[0]["word1"].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vocab": ["a", "<unk>", "a"]}, "duplicate word 'a'"),
        ({"vocab": ["the 4"]}, "not one word"),
        ({"vocab": ["the"]}, "'cat' is not in the vocabulary, which has no <unk>"),
        ({"vocab": ["<unk>"], "eos": "</s>"}, "lacks the end marker"),
        ({"vocab_size": 3, "table": [[0, 1, 2]]}, "not a square"),
        ({"vocab_size": 3, "table": [[0, 1], [2]]}, "not square"),
        ({"vocab_size": 3, "table": [[0, 1], [-1, -1]]}, "misses the id 2"),
        ({"vocab_size": 3, "table": [[0, 1], [2, 1]]}, "repeats the id 1"),
        ({"vocab_size": 3, "table": [[0, 1], [2, 3]]}, "holds the id 3"),
        ({"seq_len": 13}, "too short for one sequence: it has 12 pairs"),
        ({"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_bad_input(text, arguments, message):
    with pytest.raises(fl.UsageError, match=message):
        words(text, **{"seq_len": 2, **arguments})


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "too short"), (gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged gzip")],
)
def test_empty_and_cut_files(text, content, message, cache_dir):
    text.write_bytes(content)
    with pytest.raises(fl.UsageError, match=message):
        words(text)
    assert not list(cache_dir.rglob("*.part"))


@settings(seeded, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text("ab \n", max_size=900),
    st.integers(4, 200),
    st.integers(1, 9),
    st.sampled_from([None, "</s>"]),
    st.booleans(),
)
def test_a_padded_tail_gives_every_pair(
    monkeypatch, tmp_path_factory, text, chunk_bytes, seq_len, eos, across_lines
):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", chunk_bytes)
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_text(text := f"{text} a b")
    source = words(path, seq_len=seq_len, eos=eos, across_lines=across_lines, tail="pad")
    lines = [f"{line} {eos or ''}" for line in text.split("\n") if line.split()]
    lines = [" ".join(lines)] if across_lines else lines
    expected = reference(lines, source.meta["vocab"], source.meta["table"], 1)
    count, size = len(expected["word1"]), len(source) * seq_len
    assert 0 <= size - count < seq_len
    padded = {n: np.pad(c[:, 0], (0, size - count)) for n, c in expected.items()}
    padded["mask"] = np.arange(size) < count
    assert_same(whole(source), {n: column.reshape(-1, seq_len) for n, column in padded.items()})


def test_every_token_of_wikitext_but_the_first_is_a_target(data):
    path = data / "text" / "wikitext-2" / "valid.txt"
    source = words(path, eos="</s>", vocab_size=20_000, across_lines=True, tail="pad")
    lines = path.read_text().split("\n")
    tokens = [word for line in lines if line.split() for word in (*line.split(), "</s>")]
    batch = whole(source)
    assert len(tokens) == 216_347
    assert np.array(source.meta["vocab"])[batch["word2"][batch["mask"]]].tolist() == tokens[1:]


@pytest.mark.parametrize(("across_lines", "key"), [(True, None), (False, "sequence")])
def test_a_split_holds_under_a_new_table(text, across_lines, key):
    first = words(text, seq_len=1, across_lines=across_lines)
    moved = {"vocab": first.meta["vocab"], "table": np.array(first.meta["table"]).T}
    second = words(text, seq_len=1, across_lines=across_lines, **moved)
    with warnings.catch_warnings(action="error"):
        ours, theirs = (each.split({"a": 0.5, "b": 0.5}, key=key)["a"] for each in (first, second))
    assert_same(ours.column("sequence"), theirs.column("sequence"))
    with pytest.raises(fl.CheckpointError):
        second.loader(1).load_state_dict(first.loader(1).state_dict())


def test_a_table_without_its_vocabulary(text, tmp_path):
    source, table = words(text, seq_len=2, seed=4), tmp_path / "saved.location"
    fl.save_word_positions(source, table=table)
    with warnings.catch_warnings(action="error"):
        assert words(text, seq_len=2, table=table).meta == source.meta
    (other := tmp_path / "other.txt").write_text(TEXT.replace("cat", "zebra"))
    with pytest.raises(fl.UsageError, match="saved with another vocabulary"):
        words(other, seq_len=2, table=table)
    np.savetxt(table, np.array(source.meta["table"]).T, "%d")
    for unknown in (table, source.meta["table"]):
        with pytest.raises(fl.UsageError, match="without vocab="):
            words(other, seq_len=2, table=unknown)


def test_text_that_is_mostly_unknown_warns(text):
    with pytest.warns(UserWarning, match="93% of the text becomes <unk>, even the word 'the'"):
        words(text, seq_len=2, vocab=["<unk>", "THE", "cat"])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_progress_follows_the_whole_file(monkeypatch, tmp_path, pack):
    numbers = np.random.default_rng(0).integers(10**5, size=300_000)
    (path := tmp_path / "long.txt").write_bytes(pack(" ".join(map(str, numbers % 9000)).encode()))
    steps = []
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 2**16)
    monkeypatch.setattr(corpus, "progress", lambda *_: contextlib.nullcontext(steps.append))
    words(path)
    assert sum(steps) == path.stat().st_size
    assert max(steps) < sum(steps) / 3


def test_words_of_every_length_are_told_apart():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice([*"ab\x01é"], length)) for length in rng.integers(1, 20, 20_000)]
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    tokeniser = Tokeniser()
    assert tokeniser.tokens(encoded(" ".join(words) + " "))[0].tolist() == [
        *map(numbers.get, words)
    ]
    assert bytes(tokeniser.spellings).decode().splitlines() == [*numbers]
