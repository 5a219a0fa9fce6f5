"""What earlier releases stored still opens. The files under ``stored/`` must never be rewritten."""

import itertools
import json
import shutil
import warnings

import numpy as np
import pytest

import feedline as fl
from tests.support import STORED, assert_same, contents, whole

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


CHAINS = {
    "windowed shuffle": lambda p: p.shuffle(seed=1, window=1, lanes=2),
    "windowed balance": lambda p: p.balance(weights="sqrt", window=2, lanes=2),
    "mix": lambda p: fl.mix([p.shuffle(), p.shuffle()], [1, 2], size=12),
    "concat": lambda p: fl.concat([p.take(4), p]).shuffle().repeat(2).take(16),
    "where": lambda p: p.shuffle().where("id", lambda ids: ids != 3),
    "redraw": lambda p: p.redraw(lambda sample: sample["id"] % 3 == 0),
    "gaussian": lambda p: fl.source("gaussian", size=10, shape=(3, 2, 2), as_image=True).shuffle(),
}


def augmented_loader(name):
    return CHAINS[name](fl.open(STORED / "set")).apply("dihedral").loader(2)


@pytest.mark.parametrize("name", CHAINS)
def test_a_state_of_each_order_resumes_to_the_same_samples(name):
    saved = json.loads((STORED / "orders.json").read_text())[name]
    loader = augmented_loader(name)
    loader.load_state_dict(saved["state"])
    assert [batch["image"][:, 0, 0, 0].tolist() for batch in loader] == saved["rest"]


def test_a_streams_state():
    saved = json.loads((STORED / "run.json").read_text())
    loader = (
        fl.stream([{"id": number} for number in range(20)]).shuffle(buffer=4).loader(3, steps=5)
    )
    loader.load_state_dict(saved["stream_state"])
    assert [batch["id"].tolist() for batch in loader] == saved["stream_rest"]


def test_a_set_of_nested_values():
    (sample,) = fl.open(STORED / "trees")
    target = sample["target"]
    assert fl.verify(STORED / "trees") == []
    assert (target["size"], target[7], target["id"]) == ((8, 9), b"\0", 2**70)
    assert_same(target["area"], np.float32([12]))
    assert_same(target["score"], np.float16(0.5))
    assert target["boxes"].tolist() == [[1, 2, 3, 4]]
    assert (target["boxes"].format.name, target["boxes"].canvas_size) == ("XYWH", (8, 9))


def windowed_mix():
    shards = fl.open(STORED / "set")
    parts = [shards.shuffle(seed, window=1, lanes=2) for seed in (1, 2)]
    return fl.mix(parts, [1, 2], size=24).apply("dihedral")


def test_a_windowed_mix_resumes_in_its_released_order():
    saved = json.loads((STORED / "windowed-mix" / "run.json").read_text())
    loader = windowed_mix().loader(2)
    with pytest.warns(UserWarning, match="earlier release"):
        loader.load_state_dict(saved["state"])
    batches = [batch for _ in range(2) for batch in loader]
    assert [batch["image"][:, 0, 0, 0].tolist() for batch in batches] == saved["rest"]


def test_a_half_written_windowed_mix_is_refused_and_left_as_it_is(tmp_path):
    begun = shutil.copytree(STORED / "windowed-mix" / "begun", tmp_path / "set")
    with pytest.raises(fl.ShardError, match="unfinished.*overwrite=True"):
        windowed_mix().apply("select", fields=["id"]).write(begun, 12)
    assert contents(begun) == contents(STORED / "windowed-mix" / "begun")


def classes():
    return fl.source("arrays", data={"id": np.arange(3000), "label": np.arange(3000) % 1000})


RARE = {
    "balance": lambda: classes().balance(seed=1),
    "windowed balance": lambda: classes().balance(window=1),
    "mix": lambda: fl.mix([classes().shuffle(), classes().take(9)], [255, 1]),
    "balance in a mix": lambda: fl.mix([classes().balance(), classes()]).shuffle(),
}


def rare_run():
    return json.loads((STORED / "rare-shares" / "run.json").read_text())


def noisy_loader(pipeline):
    return pipeline.map(lambda s, rng: {**s, "noise": int(rng.integers(1000))}).loader(100)


def next_rows(loader):
    batch = next(iter(loader))
    return (batch["id"] * 1000 + batch["noise"]).tolist()


@pytest.mark.parametrize("name", RARE)
def test_rare_shares_resume_in_their_released_order(name, recwarn):
    warnings.simplefilter("always")  # Or the second warning from one line may be left out.
    state = rare_run()[name]["state"]
    for expected in rare_run()[name]["next"]:  # And so does the state that is saved then.
        loader = noisy_loader(RARE[name]())
        loader.load_state_dict(state)
        assert next_rows(loader) == expected
        state = loader.state_dict()
    warned = [each for each in recwarn if "earlier release" in str(each.message)]
    assert len(warned) == (0 if name == "windowed balance" else 2)


def test_a_released_mix_can_be_given_new_weights():
    saved, parts = rare_run()["mix"], [classes().shuffle(), classes().take(9)]
    loader = noisy_loader(fl.mix(parts, {0: [255, 1], 400: [0, 1]}))
    with pytest.warns(UserWarning, match="earlier release"):
        loader.load_state_dict(saved["state"])
    first, second = (b["id"] * 1000 + b["noise"] for b in itertools.islice(loader, 2))
    assert first.tolist() == saved["next"][0]
    assert set((second // 1000).tolist()) == set(range(9))
    with pytest.raises(fl.CheckpointError, match="other weights at position 0"):
        noisy_loader(fl.mix(parts, [1, 1])).load_state_dict(saved["state"])


def test_a_half_written_set_of_rare_classes_is_refused(tmp_path):
    shutil.copytree(STORED / "rare-shares" / "begun", tmp_path / "set")
    with pytest.raises(fl.ShardError, match="unfinished.*overwrite=True"):
        RARE["balance"]().take(8).write(tmp_path / "set", 4)


def test_a_grown_set():
    assert fl.verify(STORED / "grown") == []
    versions = [fl.open(STORED / "grown", version=number) for number in (1, 2, 3)]
    assert [whole(each)["id"].tolist() for each in versions] == [[*range(n)] for n in (4, 7, 9)]
    assert [each.meta for each in versions] == [{}, {"note": "new"}, {"note": "new"}]


SHARES = np.c_[np.arange(3000) % 7 / 7, np.arange(3000) % 50 == 0]
DRAWS = {
    "equal tiers": lambda p: p.balance(),
    "unequal tiers": lambda p: p.balance(weights=1 / np.arange(1, 1001)),
    "changing mix": lambda p: fl.mix([p.shuffle(), p], {0: [99, 1], 110: [1, 1]}),
    "changing lanes": lambda p: fl.mix([p.shuffle(window=1), p], {0: [99, 1], 110: [1, 1]}),
    "sample": lambda p: p.sample("label", 9000),
    "windowed sample": lambda p: p.sample("label", window=1),
    "shares": lambda p: fl.join([p, fl.source("arrays", data={"s": SHARES})]).balance(
        "s", background=0
    ),
    "keyed split": lambda p: p.split({"a": 0.5, "b": 0.5}, key="id")["a"],
    "listed": lambda p: p.subset(np.arange(300) % 7).repeat_each(2),
}


def drawing_loader(name):
    return DRAWS[name](
        classes().map(lambda s, rng: {**s, "noise": int(rng.integers(1000))}, writes="noise")
    ).loader(100)


@pytest.mark.parametrize("name", DRAWS)
def test_a_state_of_each_kind_of_draw_resumes_to_the_same_samples(name):
    saved = json.loads((STORED / "draws.json").read_text())[name]
    loader = drawing_loader(name)
    loader.load_state_dict(saved["state"])
    assert next_rows(loader) == saved["next"]
