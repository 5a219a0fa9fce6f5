import shutil

import numpy as np
import pytest

import feedline as fl
from tests.support import ROOT, assert_same, whole

RECIPES = ROOT / "examples" / "recipes"
RECIPE = """
# Größe
[source]
name = "arrays"
path = "données/x.npz"

[[stages]]
name = "split"
fractions = { train = 0.8, valid = 0.2 }

[[stages]]
name = "where"
field = "id"
min = 2

[[stages]]
name = "shuffle"
seed = 3

[[stages]]
name = "cast"
field = "id"
dtype = "float32"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_equals_its_python_however_and_wherever_it_was_saved(
    encoding, tmp_path, monkeypatch
):
    folder = tmp_path / "my [files]"
    (folder / "données").mkdir(parents=True)
    np.savez(folder / "données" / "x.npz", id=np.arange(30))
    (folder / "r.toml").write_bytes(RECIPE.replace("\n", "\r\n").encode(encoding))
    monkeypatch.setenv("HOME", str(tmp_path))
    train = fl.source("arrays", data={"id": np.arange(30)}).split({"train": 0.8, "valid": 0.2})[
        "train"
    ]
    for seed, loaded in (
        (3, fl.load("~/my [files]/r.toml")["train"]),
        (5, fl.load(folder / "r.toml", part="train", **{"shuffle.seed": 5})),
    ):
        expected = train.where("id", lambda ids: ids >= 2).shuffle(seed)
        assert_same(whole(loaded), whole(expected.apply("cast", field="id", dtype="float32")))


def test_the_shipped_recipes(data, tmp_path):
    assert len(fl.load(RECIPES / "svrt.toml", size=100, part="valid")) == 10
    assert len(fl.load(RECIPES / "gaussian.toml", **{"1.size": 5})) == 10_005
    shutil.copytree(RECIPES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tiles").symlink_to(data / "landcover" / "naip_1m")
    (tmp_path / "train.txt").symlink_to(data / "text" / "wikitext-2" / "valid.txt")
    assert fl.load(tmp_path / "landcover.toml")[0]["mask"].shape == (128, 128)
    assert fl.load(tmp_path / "word_position.toml")[0]["word1"].shape == (32,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source = ", "not valid TOML"),
        ('source = { name = "arrays", path = "C:\\data" }', "single quotes"),
        ('sauce = "svrt"', "Did you mean 'source'"),
        ('source = "svrt"\nplugin = "evil.py"', "unknown key 'plugin'"),
        ('source = "os.system"', "unknown source"),
        ('source = "svrt"\nstages = ["shufle"]', "Did you mean 'shuffle'"),
        ('source = "svrt"\nstages = [{ name = "take", m = 1 }]', "unknown argument 'm'"),
        ('source = "svrt"\nstages = [{ size = 1 }]', "stage 1 must be a name"),
        ('source = { name = "mix", parts = ["r.toml"] }', "without end"),
    ],
)
def test_mistakes_name_the_file_and_the_key(text, message, tmp_path):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(fl.UsageError, match=rf"r\.toml.*{message}"):
        fl.load(tmp_path / "r.toml")
