"""What earlier releases stored still opens. The files under ``stored/`` must never be rewritten."""

import json

import numpy as np

import feedline as fl
from tests.support import ROOT, assert_same, whole

STORED = ROOT / "tests" / "stored" / "format-1"
COLUMNS = {
    "id": np.arange(10),
    "label": np.arange(10) // 7,
    "x": np.arange(400, dtype=np.float32).reshape(10, 40),
    "image": np.arange(120, dtype=np.uint8).reshape(10, 3, 2, 2),
    "text": [f"größe {number}" for number in range(10)],
}


def test_a_shard_set():
    assert fl.verify(STORED / "set") == []
    shards = fl.open(STORED / "set")
    assert_same(whole(shards), COLUMNS)
    assert_same(shards.column("label"), COLUMNS["label"])


def test_a_recipe_and_a_loader_state_resume_to_the_same_samples():
    saved = json.loads((STORED / "run.json").read_text())
    loader = fl.load(STORED / "recipe.toml").loader(2)
    loader.load_state_dict(saved["state"])
    batches = [batch for _ in range(2) for batch in loader]
    assert [
        [batch["id"].tolist(), batch["image"][:, 0, 0, 0].tolist()] for batch in batches
    ] == saved["rest"]


def test_a_streams_state():
    saved = json.loads((STORED / "run.json").read_text())
    loader = (
        fl.stream([{"id": number} for number in range(20)]).shuffle(buffer=4).loader(3, steps=5)
    )
    loader.load_state_dict(saved["stream_state"])
    assert [batch["id"].tolist() for batch in loader] == saved["stream_rest"]
