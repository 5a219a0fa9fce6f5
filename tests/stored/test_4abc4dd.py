"""What the release 4abc4dd gave and stored still holds. The records must never be rewritten."""

import re
import shutil

import numpy as np
import pytest

import feedline as fl
from tests.stored import pinned_4abc4dd as pinned
from tests.support import as_released, assert_same, contents, whole

RECORDS = pinned.read_records()
DATA = {f"pipeline: {name}": build for name, build in pinned.PIPELINES.items()} | {
    f"stream: {name}": build for name, build in pinned.STREAMS.items()
}
#: The changelog's breaks. The migrations still have to give what was recorded.
CORRECTED = {
    *pinned.CORRECTED,
    *("balance by shares", "balance by capped shares", "balance by several classes, capped"),
    *("tiles, remapped", "tiles, named classes", "concat of regions, balanced"),
    *("stored patches, balanced", "recipe of land cover"),
    *("pack", "pack, joined", "mix of packs", "tracks of packs"),
    *("normalize, measured with no data", "normalize, measured on stored no data"),
}


def tolerances_of(name):
    return pinned.TOLERANCES.get(name.removeprefix("pipeline: "), {})


def assert_as_recorded(found, name, part):
    digests, values = found
    assert list(digests.items()) == list(RECORDS[name][part].items())
    for field, tolerance in tolerances_of(name).items():
        with np.load(pinned.NEAR_ARRAYS) as stored:
            expected = stored[f"{name}/{part}/{field}"]
        np.testing.assert_allclose(values[field].astype(float), expected, rtol=0, atol=tolerance)


def assert_resumes(new_loader, name):
    """The state's own form is not pinned. One that is saved after loading it must resume too."""
    state = RECORDS[name]["state"]
    for _ in range(2):
        loader = new_loader()
        loader.load_state_dict(state)
        state = pinned.state_of(loader)
        found = pinned.following([loader] * pinned.PASSES, tolerances_of(name))
        assert_as_recorded(found, name, "following")


def with_near_floats(value):
    """Statistics and fitted shares may differ in their last bits between machines."""
    if isinstance(value, dict):
        return {name: with_near_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return [with_near_floats(item) for item in value]
    return pytest.approx(value, rel=1e-10, nan_ok=True) if isinstance(value, float) else value


def test_all_that_is_pinned_is_recorded_and_nothing_recorded_is_dropped():
    assert sorted(name for name, *_ in pinned.recorders()) == sorted(RECORDS)
    assert {folder.name for folder in pinned.SETS.iterdir()} == {*pinned.WRITES, "foreign"}


@pytest.mark.parametrize("name", DATA)
def test_samples_repr_fields_meta_and_blocks(name):
    if name == "pipeline: DataFrame":
        pytest.importorskip("pandas", "3", "the order follows the frame's type of text, new in 3")
    data = DATA[name]()
    # None of the generated sources has a seed.
    is_generated = re.search(r"source\('(gaussian|svrt)'", RECORDS[name]["repr"])
    if is_generated or name.removeprefix("pipeline: ") in CORRECTED:
        data = as_released(data, "4abc4dd")
    assert_as_recorded(pinned.samples_of(data, tolerances_of(name)), name, "samples")
    found = pinned.described(data)
    # That release blanked land cover's patch size to say that patches were moved. Records say so.
    if "tiles" in found["meta"] and any(r.is_moved for r in data._built.facts.records.values()):
        found["meta"]["patch"] = None
    assert found == with_near_floats({part: RECORDS[name][part] for part in found})


@pytest.mark.slow
@pytest.mark.parametrize("name", DATA)
def test_a_state_resumes(name):
    assert_resumes(lambda: pinned.new_loader(DATA[name]()), name)


@pytest.mark.parametrize("name", pinned.CORRECTED)
def test_a_run_goes_on_with_values_that_a_new_one_would_not_get(name):
    build, name = pinned.CORRECTED[name], f"pipeline: {name}"
    assert pinned.samples_of(build())[0] != RECORDS[name]["samples"]
    with pytest.warns(fl.FeedlineWarning, match="earlier release"):
        assert_resumes(lambda: pinned.new_loader(build()), name)


@pytest.mark.parametrize("name", pinned.LOADERS)
def test_a_state_resumes_under_other_kinds_of_passes(name):
    assert_resumes(lambda: pinned.LOADERS[name](**pinned.RANKS), f"loader: {name}")


def samples_in(parts):
    return {name: pinned.samples_of(part)[0] for name, part in parts.items()}


@pytest.mark.parametrize("name", pinned.SPLITS)
def test_the_parts_of_a_split(name):
    """A split by a key is as it was. The migrations still have to give the others."""
    parts = pinned.SPLITS[name]()
    if "key" not in name:
        parts = {part: as_released(each, "4abc4dd") for part, each in parts.items()}
    assert samples_in(parts) == RECORDS[f"split: {name}"]["parts"]


@pytest.mark.parametrize("name", pinned.SPLITS)
def test_a_state_of_one_part_resumes(name):
    assert_resumes(
        lambda: pinned.new_loader(pinned.SPLITS[name]()["train"].shuffle()), f"split: {name}"
    )


@pytest.mark.parametrize("name", pinned.SPLITS)
def test_a_resumed_run_is_evaluated_on_the_parts_that_it_had_held_out(name):
    parts = dict(pinned.SPLITS[name]())
    loader = pinned.new_loader(parts.pop("train").shuffle())
    loader.load_state_dict(RECORDS[f"split: {name}"]["state"])
    recorded = RECORDS[f"split: {name}"]["parts"]
    assert samples_in(parts) == {part: each for part, each in recorded.items() if part != "train"}


@pytest.mark.parametrize("name", pinned.MAPS)
def test_stitched_maps(name, tmp_path):
    assert pinned.stitched(name, tmp_path) == RECORDS[f"map: {name}"]


@pytest.mark.parametrize("name", pinned.WRITES)
def test_a_stored_set_is_sound(name):
    assert fl.verify(pinned.SETS / name) == []


@pytest.mark.parametrize("name", sorted(pinned.WRITES.keys() - pinned.NOT_WRITTEN_AGAIN))
def test_the_same_write_again_changes_no_byte(name, tmp_path):
    copy = shutil.copytree(pinned.SETS / name, tmp_path / "set")
    returned = pinned.WRITES[name](copy)
    assert contents(copy) == contents(pinned.SETS / name)
    assert_as_recorded(pinned.samples_of(returned), f"pipeline: set {name}", "samples")


@pytest.mark.parametrize("name", pinned.WRITES)
def test_the_same_write_elsewhere_stores_the_same_values_and_facts(name, tmp_path):
    written, stored = pinned.WRITES[name](tmp_path / "set"), pinned.stored(name)
    assert_same(whole(written), whole(stored))
    assert pinned.described(written)["meta"] == RECORDS[f"pipeline: set {name}"]["meta"]


def test_a_stored_set_can_grow_and_keeps_its_versions(tmp_path):
    copy = shutil.copytree(pinned.SETS / "grown", tmp_path / "set")
    grown = pinned.labelled(2, 9).write(copy, 3, append=True)
    assert whole(grown)["id"].tolist() == list(range(11))
    assert_resumes(
        lambda: pinned.new_loader(fl.open(copy, version=3).shuffle(1)),
        "pipeline: set grown, shuffled",
    )


def test_a_published_index_is_still_read(tmp_path):
    """An index that was made anew would take the damage for data."""
    tar = shutil.copytree(pinned.SETS / "foreign", tmp_path / "tars") / "part-0.tar"
    tar.write_bytes(tar.read_bytes().replace(b"caption", b"captive"))
    with pytest.raises(fl.FeedlineError, match="checksum"):
        whole(fl.open(tar, masks=["png"]))


@pytest.fixture
def records(monkeypatch, tmp_path):
    """A copy of the records, and all that a recording can write to."""
    monkeypatch.setattr(pinned, "RECORDS", shutil.copy(pinned.RECORDS, tmp_path / "records"))
    monkeypatch.setattr(pinned, "NEAR_ARRAYS", tmp_path / "near.npz")
    monkeypatch.setattr(pinned, "FOLDERS", {tmp_path: lambda _: pytest.fail("made anew")})
    return pinned.RECORDS


def test_recording_refuses_another_feedline(records, monkeypatch):
    monkeypatch.setattr(pinned, "package_digest", lambda: "of a later version")
    with pytest.raises(SystemExit, match="is not the release"):
        pinned.main()


def test_recording_adds_what_is_missing_and_replaces_nothing(records, monkeypatch):
    monkeypatch.setattr(pinned, "package_digest", lambda: pinned.RELEASE_DIGEST)
    lines = records.read_text().splitlines(keepends=True)
    kept = "".join(line for line in lines if not line.startswith('["map: with gaps"'))
    records.write_text(kept)
    pinned.main()
    assert records.read_text().startswith(kept)
    assert pinned.read_records() == RECORDS
    with pytest.raises(SystemExit, match="recorded already"):
        pinned.main()
