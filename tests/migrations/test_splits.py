"""What goes on with the split of an earlier release is evaluated on that split too."""

import shutil

import numpy as np
import pytest

import feedline as fl
from tests.stored import pinned_4abc4dd as pinned
from tests.support import as_released, contents, epoch, numbered

SHARES = {"train": 0.6, "valid": 0.4}


def scans():
    return numbered(50, patient=np.arange(50) ** 2 // 200)


def ids_from(loader):
    return [each for batch in loader for each in batch["id"].tolist()]


@pytest.fixture(params=["4abc4dd", "ae291b4"])
def then(request):
    """The ids of each part, and a state of the first."""
    parts = scans().split(SHARES, group="patient")
    parts = {name: as_released(part, request.param) for name, part in parts.items()}
    assert epoch(parts["valid"]) != epoch(scans().split(SHARES, group="patient")["valid"])
    return {n: epoch(p) for n, p in parts.items()}, parts["train"].shuffle().loader(4).state_dict()


def test_all_that_was_built_on_the_other_parts_follows(then):
    ids, state = then
    parts, unrelated = (scans().split(SHARES, group="patient") for _ in range(2))
    expected = epoch(unrelated["valid"])
    cached = parts["valid"].cache()
    loader, dataset = cached.loader(4), cached.dataset()
    ids_from(loader)
    with pytest.warns(fl.FeedlineWarning, match="other parts of the same split"):
        parts["train"].shuffle().loader(4).load_state_dict(state)
    assert epoch(parts["train"]) == ids["train"]
    assert epoch(cached) == ids_from(parts["valid"].loader(4)) == ids["valid"]
    assert (loader.epoch, ids_from(loader)) == (1, ids["valid"])
    assert [int(dataset[n]["id"]) for n in range(len(dataset))] == ids["valid"]
    assert epoch(unrelated["valid"]) == expected


@pytest.mark.filterwarnings("ignore:.*earlier release")
def test_the_states_of_all_parts_then_load_in_any_order(then):
    def loaders():
        parts = scans().split(SHARES, group="patient")
        return {name: part.shuffle().loader(4) for name, part in parts.items()}

    (ids, state), first = then, loaders()
    first["train"].load_state_dict(state)
    for order in (["train", "valid"], ["valid", "train"]):
        again = loaders()
        for name in order:
            again[name].load_state_dict(first[name].state_dict())
        assert {name: sorted(ids_from(loader)) for name, loader in again.items()} == ids


def test_a_state_that_does_not_load_moves_nothing(then):
    parts = scans().split(SHARES, group="patient")
    expected = epoch(parts["valid"])
    with pytest.raises(fl.CheckpointError, match="damaged"):
        parts["train"].shuffle().loader(4).load_state_dict(then[1] | {"position": -1})
    assert epoch(parts["valid"]) == expected


def test_so_do_they_follow_a_part_that_was_written(tmp_path):
    stored = pinned.STORED / "training part"
    copy = shutil.copytree(stored, tmp_path / "set")
    parts = pinned.rows(20).split(SHARES)
    with pytest.warns(fl.FeedlineWarning, match="This set was written.*other parts"):
        train = parts["train"].write(copy)
    assert contents(copy) == contents(stored)
    assert sorted(epoch(train) + epoch(parts["valid"])) == list(range(20))


@pytest.mark.parametrize("name", ["numbers", "land cover", "photos", "packed", "grown", "stream"])
def test_a_repair_gives_a_released_set_the_origins_that_it_had(name, tmp_path):
    copy = shutil.copytree(pinned.SETS / name, tmp_path / "set")
    for suffix in ("idx", "tar"):
        (copy / f"shard-000000.{suffix}").unlink()
    pinned.WRITES[name](copy)
    assert contents(copy) == contents(pinned.SETS / name)


def test_a_released_set_of_packs_is_not_split():
    with pytest.raises(fl.UsageError, match="mix several samples"):
        pinned.stored("packed").split(SHARES)


def test_a_part_of_a_new_split_is_not_appended_to_one_of_an_old(tmp_path):
    copy = shutil.copytree(pinned.STORED / "training part", tmp_path / "set")
    with pytest.raises(fl.ShardError, match="part of a split by an earlier release"):
        pinned.rows(21).split(SHARES)["train"].write(copy, append=True)
    later = pinned.rows(20, 100).split(SHARES)["train"].write(tmp_path / "later")
    assert len(later.write(copy, append=True)) == 24


def test_a_grown_folder_adds_only_its_new_photos_to_a_released_set(tmp_path):
    copy = shutil.copytree(pinned.SETS / "photos", tmp_path / "set")
    folder = shutil.copytree(pinned.INPUTS / "photos" / "train", tmp_path / "photos")
    shutil.copy(pinned.INPUTS / "photos" / "val" / "iris" / "7.png", folder / "iris")
    photos = fl.source("image_folder", path=folder, names=True)
    assert sorted(photos.write(copy, append=True).column("file")) == sorted(photos.column("file"))


@pytest.mark.filterwarnings("ignore:.*earlier release")
def test_validation_gets_the_figures_that_the_old_run_had():
    def program():
        parts = numbered(50, x=np.arange(50.0) ** 2).split(SHARES, key="id")
        train = parts["train"].balance().apply("normalize")
        return train, parts["valid"].apply("normalize", **train.meta["normalize"])

    old = as_released(program()[0], "4abc4dd")
    train, valid = program()
    assert valid.meta["normalize"] != old.meta["normalize"]
    train.loader(4).load_state_dict(old.loader(4).state_dict())
    assert valid.meta["normalize"] == train.meta["normalize"] == old.meta["normalize"]


@pytest.mark.parametrize("combine", [fl.concat, fl.mix])
def test_parts_keep_the_class_numbers_that_the_old_run_had(combine):
    names = {"ant": 0, "bee": 1}, {"bee": 0, "cat": 1}
    data = combine([numbered(8, 2).with_meta(class_to_idx=each) for each in names])
    loader = data.loader(16)
    assert next(iter(loader))["label"].max() == 2
    with pytest.warns(fl.FeedlineWarning, match="earlier release"):
        loader.load_state_dict(data.loader(16).state_dict() | {"version": 1})
    assert next(iter(loader))["label"].max() == 1
