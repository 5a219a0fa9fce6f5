"""The plugin in ``examples/sqlite_plugin``, installed as a stranger's would be."""

import importlib
import json
import shutil
import sqlite3

import numpy as np
import pytest

import feedline as fl
from feedline.testing import check_codec, check_source, check_stage
from tests.support import ROOT, assert_same, feedline, python, whole

FOLDER = ROOT / "examples" / "sqlite_plugin"


@pytest.mark.slow
def test_it_installs_and_passes_the_checks(tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "plugin")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", tmp_path / "site", copy)
    python(copy / "feedline_sqlite.py", copy / "clips.db")

    def run(*words):
        return feedline(*words, cwd=tmp_path, path=[tmp_path / "site"]).stdout

    source = json.loads(run("check", "sqlite", "path=plugin/clips.db", "table=clips", "--json"))
    assert (source["passed"], source["skipped"], "fields" in source["checks"]) == (True, {}, True)
    recipe = json.loads(run("check", "plugin/recipe.toml", "--json"))
    assert (recipe["passed"], "fusion" in recipe["checks"]) == (True, True)
    run("write", "plugin/recipe.toml", "shards", "--codec", "wave=d16(level=9)")
    assert "the plugin feedline-sqlite" in feedline("info", tmp_path / "shards").stderr


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    fl.register(module := importlib.import_module("feedline_sqlite"))
    yield module
    fl.unregister(module)


@pytest.fixture
def clips(module, tmp_path):
    module.make_database(tmp_path / "clips.db")
    return fl.source("sqlite", path=tmp_path / "clips.db", table="clips")


def test_each_part_passes_its_own_checks(clips):
    check_source(clips)
    check_stage("roll", clips)
    check_codec("d16", [np.int16([5, -32768, 32767]), np.int16([1, 2, 3])])
    check_codec("d16", [np.int16([5, -32768, 32767]), np.int16([1])])


def test_select_where_and_balance_decode_no_other_field(module, clips, tmp_path, monkeypatch):
    shards, decoded, unpack = clips.write(tmp_path / "set"), [], module._unpacked
    monkeypatch.setattr(module, "_unpacked", lambda data: decoded.append(1) or unpack(data))
    for pipeline in (clips, shards):
        chosen = pipeline.where("speaker", lambda names: names != "speaker 3").balance()
        assert whole(chosen.apply("select", fields=["label", "speaker"]))["label"].sum() == 95
    assert not decoded
    whole(shards)
    assert len(decoded) == 200


def test_files_go_into_shards_as_they_are_and_rolled_clips_keep_their_codec(clips, tmp_path):
    clips.write(tmp_path / "plain")
    database = sqlite3.connect(tmp_path / "clips.db")
    (first,) = database.execute('SELECT "wave.d16" FROM clips').fetchone()
    database.close()
    assert first in (tmp_path / "plain" / "shard-000000.tar").read_bytes()
    rolled = clips.apply("roll").apply("roll")
    assert_same(whole(rolled.write(tmp_path / "rolled")), whole(rolled))
    assert b".wave.d16" in (tmp_path / "rolled" / "shard-000000.tar").read_bytes()
