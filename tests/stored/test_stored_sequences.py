"""Stored states, recipes and files of text, tables and picture recipes. Never rewrite them."""

import json

import numpy as np
import pytest

import feedline as fl
from tests.support import STORED

FOLDER = STORED / "sequences"


def tokens():
    return fl.open(FOLDER / "tokens")


def words(**arguments):
    settings = {"eos": "</s>", "seq_len": 3, "across_lines": True, "tail": "pad"}
    return fl.source("word_position", path=FOLDER / "text.txt", **settings | arguments)


def pictures():
    return fl.open(STORED / "set").apply("select", fields=["image", "label"]).shuffle()


SAVED_WORDS = {"vocab": FOLDER / "vocab.txt", "table": FOLDER / "table.txt"}
#: Each pipeline, and the field whose values are stored.
CHAINS = {
    "whole rows": (lambda: tokens().pack("ids", 16).shuffle(), "ids"),
    "joined rows": (lambda: tokens().pack("ids", 16, whole=False).shuffle(), "ids"),
    "windowed rows": (lambda: tokens().pack("ids", 16).shuffle(window=1, lanes=2), "ids"),
    "buckets": (lambda: tokens().shuffle().bucket("ids", 2, pool=4), "ids"),
    "windowed buckets": (lambda: tokens().shuffle(window=1, lanes=2).bucket("ids", 2), "ids"),
    "tracks": (lambda: tokens().pack("ids", 16, whole=False).tracks(2), "ids"),
    "recipe": (lambda: fl.load(FOLDER / "recipe.toml"), "labels"),
    "words": (lambda: words(**SAVED_WORDS).split({"a": 0.8, "b": 0.2})["a"].shuffle(), "input1"),
    "table": (lambda: fl.source("table", path=FOLDER / "rows.csv", label="kind").balance(), "id"),
    "own sampler": (lambda: tokens().reorder(lambda epoch, rng: rng.permutation(40)), "ids"),
    "mixup": (lambda: pictures().apply("mixup", cutmix=1, classes=2), "image"),
    "rand_augment": (lambda: pictures().apply("rand_augment"), "image"),
    "trivial_augment": (lambda: pictures().apply("trivial_augment"), "image"),
    "affine": (lambda: pictures().apply("affine", degrees=90, interpolation="nearest"), "image"),
}


def next_rows(loader, field):
    """The rest of this epoch and all of the next."""
    return [row.tolist() for _ in range(2) for batch in loader for row in batch[field]]


@pytest.mark.parametrize("name", CHAINS)
def test_a_state_resumes_to_the_same_samples(name):
    saved, (build, field) = json.loads((FOLDER / "runs.json").read_text())[name], CHAINS[name]
    loader = build().loader(2)
    loader.load_state_dict(saved["state"])
    assert next_rows(loader, field) == saved["rest"]


@pytest.mark.filterwarnings("error")
def test_a_tables_digests_still_tell_its_vocabulary_from_another():
    saved = words(**SAVED_WORDS)
    assert np.array_equal(words(table=SAVED_WORDS["table"]).meta["table"], saved.meta["table"])
    with pytest.raises(fl.UsageError, match="saved with another vocabulary"):
        words(table=SAVED_WORDS["table"], eos="<end>")
