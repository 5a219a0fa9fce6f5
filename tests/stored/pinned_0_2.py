"""One of each kind of thing that 0.2 stores and no release before it did.

``python -m tests.stored.pinned_0_2`` made the folder ``0.2``, which must never be made again.
"""

import json
import warnings
from pathlib import Path

import numpy as np

import feedline as fl
from tests.stored.pinned import counted, foreign_tars, sha, spelled, table
from tests.support import feedline

FOLDER = Path(__file__).parent / "0.2"
RECIPE = """\
source = { name = "shards", path = "part" }
stages = [
    { name = "split", fractions = { train = 0.7, valid = 0.3 }, group = "owner", part = "train" },
    { name = "views", branches = { a = [{ name = "random_crop", size = 8 }], b = ["flip"] } },
    { name = "batch", by = "words", budget = 12 },
]
"""


def halves():
    return table().split({"train": 0.6, "valid": 0.4}, group="owner")


def word(sample, part):
    return {"id": sample["id"], "word": sample["words"][part]}


def fails_twice(sample):
    if sample["id"] in (3, 17):
        raise ValueError("a bad sample")
    return {"id": sample["id"]}


def sampler(epoch, rng):
    return np.split(rng.permutation(60), [3, 10, 12, 20, 31, 35, 48])


#: Each takes the folder of stored things, and comes with its batch size.
RUNS = {
    "split": (lambda _: halves()["train"].shuffle().apply("flip"), 4),
    "contiguous split": (
        lambda _: table().split({"a": 0.7, "b": 0.3}, contiguous=True, gap=2)["a"].shuffle(),
        4,
    ),
    "expand": (lambda _: table().expand("words", word).shuffle(), 4),
    "budget": (lambda _: table().shuffle().batch("words", budget=12), None),
    "shared value": (lambda _: table().batch("label", size=4), None),
    "given batches": (lambda _: table().reorder(sampler), None),
    "stream": (lambda _: fl.stream(counted).shuffle(buffer=8), 4),
    "recipe": (lambda folder: fl.load(folder / "recipe.toml"), None),
    "stored part": (lambda folder: fl.open(folder / "part").shuffle().apply("flip"), 4),
    "left out": (lambda folder: fl.open(folder / "left-out").shuffle(), 4),
    "indexed tars": (lambda folder: fl.open(folder / "tars").shuffle(), 4),
}


def loader_for(name, folder):
    build, batch_size = RUNS[name]
    steps = 5 if name == "stream" else None
    return build(folder).loader(batch_size, steps=steps, workers=0)


def following(loader):
    """The rest of its pass, and the next."""
    return [sha(json.dumps(spelled(dict(batch))).encode()) for _ in range(2) for batch in loader]


def record(folder):
    (folder / "tars").mkdir(parents=True)
    foreign_tars(folder / "tars")
    feedline("index", folder / "tars")
    halves()["train"].apply("rename", mask="truth").write(folder / "part", 16)
    with warnings.catch_warnings(action="ignore", category=fl.FeedlineWarning):
        table().take(20).map(fails_twice).write(folder / "left-out", on_error="skip")
    (folder / "recipe.toml").write_text(RECIPE)
    runs = {}
    for name in RUNS:
        batches = iter(loader := loader_for(name, folder))
        next(batches), next(batches)
        state = loader.state_dict()
        resumed = loader_for(name, folder)
        resumed.load_state_dict(state)
        runs[name] = {"state": state, "following": following(resumed)}
    (folder / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    record(FOLDER)
