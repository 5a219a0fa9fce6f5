"""What 0.2 stored still opens, and its states resume. The records must never be rewritten."""

import json
import shutil

import pytest

import feedline as fl
from feedline.shards.foreign import indexing
from tests.stored import pinned_0_2 as pinned
from tests.support import assert_same, contents, whole

RUNS = json.loads((pinned.FOLDER / "runs.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(pinned.FOLDER, tmp_path / "stored")


@pytest.mark.parametrize("name", pinned.RUNS)
def test_a_state_resumes(name, folder, silent):
    loader = pinned.loader_for(name, folder)
    loader.load_state_dict(RUNS[name]["state"])
    assert pinned.following(loader) == RUNS[name]["following"]


def test_a_stored_part_keeps_its_groups_and_its_renamed_mask(folder):
    stored = fl.open(folder / "part")
    first, second = stored.split({"a": 0.5, "b": 0.5}).values()
    assert set(first.column("owner")).isdisjoint(second.column("owner"))
    assert_same(stored.apply("flip", p=1)[0]["truth"], stored[0]["truth"][:, ::-1])


def test_the_same_write_keeps_a_stored_part(folder, silent):
    before = contents(folder / "part")
    part = pinned.halves()["train"].apply("rename", mask="truth")
    assert_same(whole(part.write(folder / "part", 16)), whole(part))
    assert before.items() <= contents(folder / "part").items()


def test_a_set_lists_what_was_left_out(folder):
    stored = fl.open(folder / "left-out")
    assert stored.column("id").tolist() == [n for n in range(20) if n not in (3, 17)]
    assert len(stored.meta["left_out"]) == 2


def test_indexed_tars_are_not_indexed_again(folder, monkeypatch):
    monkeypatch.delattr(indexing, "walk")
    assert whole(fl.open(folder / "tars"))["txt"] == [f"caption {n}" for n in range(30)]
