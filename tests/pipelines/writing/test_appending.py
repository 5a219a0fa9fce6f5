"""Sets that grow."""

import json
import shutil
import signal
import warnings

import numpy as np
import pytest
import webdataset
import wids
from PIL import Image

import feedline as fl
from tests.support import ROOT, STORED, assert_same, contents, epoch, feedline, python, whole
from tests.support.editions import MAKERS, ids_in, records
from tests.support.geodata import imagery, landcover, write
from tests.support.sources import NAMES, rows


@pytest.fixture
def folder(tmp_path):
    rows(0, 10).write(tmp_path / "set", 4, codecs={"image": "png"})
    return tmp_path / "set"


def shards_of(folder):
    files = folder.glob("shard-*")
    return {each.name: (each.stat().st_ino, each.stat().st_mtime_ns) for each in files}


def test_shards_join_the_set_and_none_is_touched(folder):
    before = shards_of(folder)
    grown = (
        rows(10, 15).apply("select", fields=["text", "image", "id"]).write(folder, 3, append=True)
    )
    assert before.items() <= shards_of(folder).items()
    assert_same(whole(grown), whole(rows(0, 15)))
    assert (grown.blocks, grown.meta) == ([4, 4, 2, 3, 2], {"class_to_idx": NAMES})
    assert whole(fl.open(folder, fields="__key__"))["__key__"] == [f"{n:09d}" for n in range(15)]
    assert fl.verify(folder) == []


@pytest.mark.filterwarnings("ignore:String specifications")
def test_webdataset_and_wids_read_the_grown_set(folder, tmp_path):
    rows(10, 15).write(folder, 3, append=True)
    tars = sorted(map(str, folder.glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8"))
    found = [(each["__key__"], each["id.cls"], each["image.png"][0, 0, 0]) for each in samples]
    assert found == [(f"{n:09d}", n, n) for n in range(15)]
    indexed = wids.ShardListDataset(str(folder / "index.json"), cache_dir=str(tmp_path / "wids"))
    assert [indexed[n][".id.cls"] for n in range(len(indexed))] == list(range(15))


def test_a_whole_script_run_again_adds_nothing_and_repairs(tmp_path):
    def script():
        return [len(rows(n, n + 5).write(tmp_path, 2, append=True)) for n in (0, 5, 10)]

    assert script() == [5, 10, 15]
    before = contents(tmp_path)
    for number in (0, 4, 8):
        (tmp_path / f"shard-{number:06d}.tar").write_bytes(b"damaged")
    assert len(rows(0, 5).write(tmp_path, 2)) == 5
    assert script() == [5, 10, 15]
    assert contents(tmp_path) == before
    (tmp_path / "index.json").unlink()
    assert script() == [5, 10, 15]
    assert contents(tmp_path) == before


class Batch:
    """Has no fingerprint, so that only its samples tell it from another."""

    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"id": self.first + index}


def test_sources_that_look_alike_are_told_apart(tmp_path):
    for first in (0, 3, 6):
        fl.source(Batch(first)).write(tmp_path, append=True)
    assert len(fl.source(Batch(3)).write(tmp_path, append=True)) == 6
    assert epoch(fl.open(tmp_path)) == list(range(9))


def test_a_version_is_the_set_as_it_stood(folder):
    def train(**version):
        return fl.open(folder, **version).split({"a": 0.8, "b": 0.2})["a"].shuffle().loader(2)

    batches = iter(loader := train())
    next(batches)
    state, rest = loader.state_dict(), [batch["id"].tolist() for batch in batches]
    rows(10, 12).with_meta(note="new").write(folder, append=True)
    rows(12, 15).write(folder, append=True)
    assert [len(fl.open(folder, version=number)) for number in (1, 2, 3)] == [10, 12, 15]
    assert ["note" in fl.open(folder, version=number).meta for number in (1, 2)] == [False, True]
    (resumed := train(version=1)).load_state_dict(state)
    assert [batch["id"].tolist() for batch in resumed] == rest
    with pytest.raises(fl.CheckpointError, match="version="):
        train().load_state_dict(state)
    with pytest.raises(fl.UsageError, match="the versions 1 to 3, and not 4"):
        fl.open(folder, version=4)
    with pytest.raises(fl.UsageError, match="for a whole set"):
        fl.open(folder / "shard-000000.tar", version=1)


def test_a_released_set_grows(tmp_path):
    shutil.copytree(STORED / "set", tmp_path / "set")
    old = fl.open(tmp_path / "set")
    held = fl.open(STORED / "set").subset([3, 1])
    assert len(held.write(tmp_path / "set", append=True)) == len(old)
    more = held.map(lambda sample: {**sample, "id": sample["id"] + 10})
    assert_same(whole(more.write(tmp_path / "set", append=True)), whole(fl.concat([old, more])))
    then = fl.open(tmp_path / "set", version=1)
    assert then.loader(1).state_dict() == old.loader(1).state_dict()


KILLED = """
import os, signal, sys
from tests.support.sources import rows

def fatal(sample):
    if sample["id"] == 71 and sys.argv[2] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return sample

rows(10, 90).map(fatal).write(sys.argv[1], 20, append=True)
"""


@pytest.mark.slow
def test_a_kill_leaves_the_old_set_whole_and_the_same_call_continues(folder):
    assert python("-c", KILLED, folder, "die", check=False, cwd=ROOT).returncode == -signal.SIGKILL
    assert_same(whole(fl.open(folder)), whole(rows(0, 10)))
    begun = shards_of(folder)
    assert "shard-000004.tar" in begun
    with pytest.raises(fl.ShardError, match=r"left unfinished.* from shard-000003\.tar on"):
        rows(100, 105).write(folder, append=True)
    python("-c", KILLED, folder, "live", cwd=ROOT)
    assert_same(whole(fl.open(folder)), whole(rows(0, 90)))
    assert begun.items() <= shards_of(folder).items()
    assert not list(folder.glob(".[!m]*"))


def test_parts_share_an_append(folder):
    done = [rows(10, 20).write(folder, 3, append=True, part=(n, 2)) for n in (1, 0, 1)]
    assert done[0] is None
    assert epoch(done[1]) == epoch(done[2]) == epoch(fl.open(folder)) == list(range(20))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rows(10, 12, text=None), "its fields are id, image, text, and the new id, image"),
        (lambda: rows(10, 12, id=np.int32([1, 2])), "'id' is int64.* the new one int32"),
        (lambda: rows(10, 12, image=np.zeros((2, 3, 4, 4), "uint8")), r"\(3, 2, 2\).*\(3, 4, 4\)"),
        (lambda: rows(10, 12, text=[1, 2]), "'text' is stored as txt, and the new one int64"),
        (lambda: rows(10, 12).with_meta(class_to_idx={"Dog": 1}), "'dog' and another 'Dog'"),
        (lambda: rows(10, 12).with_meta(class_to_idx={}), "it names its classes"),
    ],
)
def test_what_disagrees_is_refused_and_changes_nothing(make, message, folder):
    before = contents(folder)
    with pytest.raises(fl.ShardError, match=message):
        make().write(folder, append=True)
    assert contents(folder) == before


def test_a_folder_with_some_of_the_classes(tmp_path):
    for shade, name in enumerate(("old/cat", "old/dog", "old/eel", "new/eel")):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (2, 2), 50 * shade).save(tmp_path / name / "0.jpg")
    names = fl.source("image_folder", path=tmp_path / "old").write(tmp_path / "set").meta
    new = fl.source("image_folder", path=tmp_path / "new")
    assert epoch(new.write(tmp_path / "set", append=True), 0, "label") == [0, 1, 2, 2]
    with pytest.raises(fl.UsageError, match="says that 'eel' is 2.*changes no sample"):
        new.with_meta(**names)
    with pytest.raises(fl.UsageError, match="unknown class 'eel'"):
        fl.source("image_folder", path=tmp_path / "new", classes=["cat"])
    new = fl.source("image_folder", path=tmp_path / "new", classes=list(names["class_to_idx"]))
    assert epoch(new.write(tmp_path / "set", append=True), 0, "label") == [0, 1, 2, 2]


def test_only_overwrite_replaces_a_grown_set(folder):
    rows(10, 12).write(folder, append=True)
    before = contents(folder)
    with pytest.raises(fl.ShardError, match="different shard set"):
        rows(10, 12).write(folder)
    with pytest.raises(fl.ShardError, match="has been appended to"):
        fl.stream([{"id": 1}]).write(folder)
    with pytest.raises(fl.UsageError, match="or overwrite= to replace it"):
        rows(12, 14).write(folder, append=True, overwrite=True)
    assert contents(folder) == before
    assert epoch(rows(12, 14).write(folder, overwrite=True)) == [12, 13]
    assert len(contents(folder)) == 3


def test_meta_that_no_longer_holds_is_dropped_with_a_warning(tmp_path):
    rows(0, 2).with_meta(mean=1).write(tmp_path)
    with pytest.warns(UserWarning, match="other mean in their meta"):
        assert "mean" not in rows(2, 4).with_meta(mean=2).write(tmp_path, append=True).meta
    assert fl.open(tmp_path, version=1).meta["mean"] == 1


@pytest.mark.parametrize(
    "damage", [lambda own: own["earlier"][0].update(shards=2), lambda own: own.pop("earlier")]
)
def test_damaged_versions_are_noticed(damage, folder):
    rows(10, 12).write(folder, append=True)
    document = json.loads((folder / "index.json").read_text())
    damage(document["feedline"])
    (folder / "index.json").write_text(json.dumps(document))
    with pytest.raises(fl.ShardError, match="damaged"):
        fl.open(folder, version=1)


@pytest.mark.slow
def test_the_command_line(tmp_path):
    fl.source("gaussian", size=6).write(tmp_path)
    done = feedline("write", "gaussian", tmp_path, "size=4", "seed=1", "--append")
    assert "ends with these 4 samples, and has 10 in all" in done.stdout
    assert json.loads(feedline("info", tmp_path, "--json").stdout)["version"] == 2


def readings(alarms, count=1_000):
    return fl.source([{"sensor": number, "alarm": number in alarms} for number in range(count)])


def test_a_new_list_of_equal_length_is_added_and_the_same_one_is_not(tmp_path):
    for alarms in ({5}, {77, 512}, {999}, {77, 512}, {5}):
        readings(alarms).write(tmp_path, append=True)
    assert np.flatnonzero(fl.open(tmp_path).column("alarm")).tolist() == [5, 1077, 1512, 2999]


def test_rows_that_are_equal_by_chance_are_all_added(tmp_path):
    rng, total = np.random.default_rng(0), 0
    for _ in range(12):
        total += (count := int(rng.integers(20, 40)))
        day = fl.source("arrays", data={"x": rng.integers(0, 50, count)})
        assert len(day.write(tmp_path, append=True)) == total


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize(
    "kind", ["list", "Dataset", "csv", "object over a file", "table of files", "image_folder"]
)
def test_of_a_source_that_has_grown_only_the_new_samples_are_added(kind, tmp_path):
    def valid(data):
        return sorted(ids_in(data.split({"train": 0.8, "valid": 0.2})["valid"]))

    for count in (40, 45, 45, 60, 60):
        data = MAKERS[kind](records(count), tmp_path)
        grown = data.write(tmp_path / "set", append=True)
        assert sorted(ids_in(grown)) == list(range(count))
        assert valid(grown) == valid(data)
    assert fl.verify(tmp_path / "set") == []


@pytest.mark.parametrize("text", ["", "words " * 20])
def test_an_overlap_that_no_name_explains_is_refused(text, tmp_path):
    def window(first, stop):
        return fl.source([{"id": n, "text": text} for n in range(first, stop)])

    window(0, 100).write(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(fl.ShardError, match="already has samples equal.*Append only the new"):
        window(80, 190).write(tmp_path, append=True)
    assert contents(tmp_path) == before


def test_the_eightieth_append_makes_as_many_samples_as_the_second(tmp_path):
    calls = []

    def counted(sample):
        calls[-1] += 1
        return sample

    for day in range(80):
        calls.append(0)
        rows(50 * day, 50 * day + 50).map(counted).write(tmp_path, append=True)
    assert calls[-1] == calls[1]
    assert len(fl.open(tmp_path)) == 4_000


@pytest.mark.parametrize("options", [{"append": True}, {"overwrite": True}])
def test_a_kill_just_after_publishing_blocks_no_append(options, tmp_path, monkeypatch):
    rows(0, 4).write(tmp_path)
    with monkeypatch.context() as killed:
        killed.setattr("feedline.shards.writing.destination.Destination.tidy", lambda _: None)
        killed.setattr("feedline.shards.writing.destination.Mark.remove", lambda _: None)
        count = len(rows(4, 8).write(tmp_path, **options))
    assert len([*tmp_path.glob(".writing-*")]) == 1
    assert len(rows(8, 11).write(tmp_path, append=True)) == count + 3
    assert not [*tmp_path.glob(".writing-*")]


def test_a_grown_folder_of_tiles_adds_the_new_ones_under_numbers_of_their_own(tmp_path):
    for names in ("md", "amz"):
        for name in (each for each in names if not (tmp_path / f"{each}.tif").exists()):
            write(tmp_path / f"{name}.tif", imagery(), (100 * ord(name), 0))
        patches = landcover(images=tmp_path / "*.tif", patch=20)
        with warnings.catch_warnings(action="error", category=fl.FeedlineWarning):
            grown = patches.write(tmp_path / "set", append=True)

    def by_place(data):
        names = [tile["name"] for tile in data.meta["tiles"]]
        return {(names[s["tile"]], s["row"], s["col"]): s["image"].tobytes() for s in data}

    assert (len(grown), by_place(grown)) == (len(patches), by_place(patches))
    assert len(patches.write(tmp_path / "set", append=True)) == len(patches)


def jpegs(folder, names):
    for name, number in names.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / name)
    return fl.source("image_folder", path=folder, names=True, classes=["a", "b"])


def test_a_copy_that_comes_in_a_later_append_stays_with_its_original(tmp_path):
    jpegs(tmp_path / "monday", {f"a/{n}.jpg": n for n in range(40)}).write(tmp_path / "set")
    before = fl.open(tmp_path / "set").split({"train": 0.5, "valid": 0.5}, key="file")
    later = jpegs(tmp_path / "friday", {f"b/x{n}.jpg": n for n in range(40)})
    grown = later.write(tmp_path / "set", append=True)
    for options in ({}, {"key": "file"}):
        parts = grown.split({"train": 0.5, "valid": 0.5}, **options)
        train, valid = ({s["image"].tobytes() for s in part} for part in parts.values())
        assert (len(grown), train & valid) == (80, set())
    assert set(before["train"].column("file")) < set(parts["train"].column("file"))


def test_a_corrected_sample_is_not_stored_beside_its_old_form(tmp_path):
    jpegs(tmp_path / "photos", {f"a/{n}.jpg": n for n in range(20)}).write(tmp_path / "set")
    (tmp_path / "photos" / "a" / "7.jpg").unlink()
    with pytest.raises(fl.ShardError, match="19 of these samples already, and 1 more with other"):
        jpegs(tmp_path / "photos", {"b/7.jpg": 7}).write(tmp_path / "set", append=True)


def test_nor_are_the_results_of_a_function_that_was_edited(tmp_path):
    def shifted(by, **seed):
        return rows(0, 20).map(lambda sample: {**sample, "id": sample["id"] + by}, **seed)

    shifted(0).write(tmp_path, append=True)
    with pytest.raises(fl.ShardError, match="same pipeline has added these.*another seed"):
        shifted(100).write(tmp_path, append=True)
    assert len(shifted(100, seed=1).write(tmp_path, append=True)) == 40


@pytest.mark.parametrize("kind", ["list", "image_folder"])
def test_a_models_output_is_known_again_although_its_last_bits_follow_the_batch(kind, tmp_path):
    def model(batch):
        ids = ids_in(fl.source("arrays", data=batch))
        return {
            "features": (np.float32(ids)[:, None] + np.ones(16, "f4"))
            * np.float32(1 + 2e-7 * (len(ids) % 5))
        }

    for count in (41, 57, 57):
        data = MAKERS[kind](records(count), tmp_path).map_batch(model)
        assert len(data.write(tmp_path / "set", append=True)) == count
