import sys
import warnings
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import feedline as fl
from feedline.contract import registry
from feedline.contract.arguments import CommandLineText
from tests.support import epoch, feedline, numbered, python
from tests.support.plugins import Squares


def test_the_smallest_plugin_goes_through_balance_and_shards(plugin, tmp_path):
    plugin(sources={"squares": Squares})
    shards = fl.source("squares", size="6").balance(weights={1: 1}).write(tmp_path)
    assert sorted(epoch(shards, 0, "x")) == [1, 1, 9, 9, 25, 25]
    assert shards[0]["x"].dtype == np.float32


def test_stages_per_batch_and_per_sample(plugin):
    def shift(by: int = 1):
        return lambda batch, keys: {**batch, "id": batch["id"] + by}

    def jitter(scale: float):
        return fl.per_sample(lambda sample, rng: {**sample, "x": rng.normal(0, scale)})

    plugin(stages={"shift": shift, "jitter": jitter})
    assert epoch(numbered(3).apply("shift", by=5)) == [5, 6, 7]
    assert np.std(epoch(numbered(2000).apply("jitter", scale=3), 0, "x")) == pytest.approx(3, 0.05)


def test_a_codec_writes_and_reads_members(plugin, tmp_path):
    class Backwards:
        def encode(self, value):
            return value[::-1].encode()

        def decode(self, data):
            return data.decode()[::-1]

    plugin(codecs={"rev": Backwards})
    shards = numbered(1, text=["drawer"]).write(tmp_path, codecs={"text": "rev"})
    assert b"reward" in (tmp_path / "shard-000000.tar").read_bytes()
    assert shards[0]["text"] == "drawer"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("count", "1e3", 1000),
        ("name", "007", "007"),
        ("shape", "3,32", (3, 32)),
        ("shape", "[5]", (5,)),
        ("flag", "false", False),
        ("path", "my data/1", Path("my data/1")),
        ("mode", "b", "b"),
        ("untyped", "2.5", 2.5),
    ],
)
def test_typed_arguments_are_converted(plugin, name, text, expected):
    seen = {}

    def make(
        count: int = 0,
        name: str = "",
        shape: tuple[int, ...] = (),
        flag: bool = True,
        path: Path | None = None,
        mode: Literal["a", "b"] = "a",
        untyped=None,
    ):
        seen.update(locals())
        return Squares()

    plugin(sources={"probe": make})
    fl.source("probe", **{name: CommandLineText(text)})
    assert (seen[name], type(seen[name])) == (expected, type(expected))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.source("gausian"), "Did you mean 'gaussian'.*Valid: arrays, gaussian"),
        (lambda: fl.source("squares", sise=3), "Did you mean 'size'.*Valid: size"),
        (lambda: fl.source("squares", size="many"), "cannot take size='many'.*integer"),
        (lambda: fl.source("image_folder"), "needs the argument path="),
        (lambda: numbered(2).apply("shfit"), "unknown stage.*Did you mean 'shift'"),
    ],
)
def test_mistakes_list_what_is_valid(plugin, build, message):
    plugin(sources={"squares": Squares}, stages={"shift": lambda: None})
    with pytest.raises(fl.UsageError, match=message):
        build()


def test_a_duplicate_name_is_refused_whole(plugin):
    with pytest.raises(fl.PluginError, match=r"'gaussian'.*both feedline and .*Plugin"):
        plugin(sources={"squares": Squares, "gaussian": Squares})
    with pytest.raises(fl.UsageError, match="unknown source"):
        fl.source("squares")


def test_a_misspelled_hook_is_refused():
    class Misspelled:
        @fl.hookimpl
        def feedline_source(self):
            return {}

    with pytest.raises(fl.PluginError, match="Did you mean 'feedline_sources'"):
        fl.register(Misspelled())


def install(folder, package, code):
    (folder / f"{package}.py").write_text(code)
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[feedline]\n{package} = {package}\n")


def offering(*names):
    table = ", ".join(f"{name!r}: lambda: [{{'x': 41}}]" for name in names)
    return f"import feedline as fl\n@fl.hookimpl\ndef feedline_sources(): return {{{table}}}\n"


@pytest.mark.slow
def test_installed_plugins(tmp_path):
    install(tmp_path, "apples", offering("apple", "fruit"))
    install(tmp_path, "pears", offering("fruit"))
    install(tmp_path, "rotten", "import a_module_that_is_missing")

    used = python("-c", "import feedline as fl; print(fl.source('apple')[0]['x'])", path=[tmp_path])
    assert used.stdout == "41\n"
    assert "rotten (package rotten) failed to load" in used.stderr
    assert "a_module_that_is_missing" in used.stderr

    clash = feedline("write", "fruit", tmp_path / "out", path=[tmp_path], check=False)
    assert clash.returncode == 1
    assert "both apples and pears" in clash.stderr or "both pears and apples" in clash.stderr

    listed = feedline("plugins", path=[tmp_path])
    assert ["source", "apple", "apples"] in [line.split() for line in listed.stdout.splitlines()]
    assert "rotten" in listed.stderr


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from 3.14 on")
def test_an_annotation_may_name_what_only_type_checkers_import():
    def doubled(sample: Unknown, rng: Unknown) -> Unknown:  # noqa: F821
        return {"x": sample["x"] * 2}

    assert fl.source([{"x": 2}]).map(doubled)[0] == {"x": 4}


def test_discovery_starts_over_after_ctrl_c(monkeypatch):
    def interrupted(name):
        raise KeyboardInterrupt

    monkeypatch.setattr(registry, "_registry", None)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "import_module", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fl.source("gaussian")
    assert len(fl.source("gaussian", size=3)) == 3


def test_preferred_codecs_are_by_field():
    with pytest.raises(fl.PluginError, match="preferred_codecs.*must be a dict, not 'png'"):
        fl.source(type("Rows", (list,), {"preferred_codecs": "png"})([{"x": 1}]))


def test_a_sources_caveat_is_told_to_whoever_splits_it_without_a_key():
    rows = type("Rows", (list,), {"feedline_split_caveat": "Its rows move."})
    data, shares = fl.source(rows({"id": n} for n in range(8))), {"train": 0.5, "test": 0.5}
    with pytest.warns(fl.FeedlineWarning, match="Its rows move"):
        data.split(shares)
    with warnings.catch_warnings(action="error"):
        data.split(shares, key="id")
