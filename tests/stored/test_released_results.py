"""Every source, order and stage still gives what the first release gave."""

import re
import shutil

import numpy as np
import pytest

import feedline as fl
from tests.stored import pinned
from tests.stored.pinned import RESULTS
from tests.support import STORED, as_released, assert_same, contents


def is_corrected(stored):
    """The changelog's breaks. The migrations still have to give what was recorded."""
    return bool(
        re.search(r"\.split\(|balance\('(coarse_)?classes'|'gaussian'(?![^)]*seed)", stored["repr"])
    )


def assert_as_recorded(pipeline, stored):
    found = pinned.record_pipeline(
        as_released(pipeline, "4abc4dd") if is_corrected(stored) else pipeline
    )
    if "'***'" in found["state"]["fingerprint"]:  # That release stored the text that it was given.
        found["state"]["fingerprint"] = stored["state"]["fingerprint"]
    assert found == stored


@pytest.mark.parametrize("name", RESULTS["pipelines"])
def test_samples_and_states(name, tmp_path):
    assert_as_recorded(pinned.PIPELINES[name](tmp_path), RESULTS["pipelines"][name])


@pytest.mark.parametrize("name", RESULTS["pipelines"])
def test_a_stored_state_resumes(name, tmp_path, recwarn):
    stored = RESULTS["pipelines"][name]
    loader = pinned.PIPELINES[name](tmp_path).loader(2, rank=1, world_size=2, workers=0)
    loader.load_state_dict(stored["state"])
    assert pinned.sha(pinned.spelled(next(iter(loader)))) == stored["next batch"]
    assert is_corrected(stored) or not any("earlier release" in str(w.message) for w in recwarn)


@pytest.mark.parametrize("name", RESULTS["on real files"])
def test_samples_and_states_on_real_files(name, data):
    assert_as_recorded(pinned.ON_REAL_FILES[name](data), RESULTS["on real files"][name])


@pytest.mark.filterwarnings("ignore:.*earlier release")
@pytest.mark.parametrize("name", RESULTS["on real files"])
def test_a_stored_state_resumes_on_real_files(name, data):
    stored = RESULTS["on real files"][name]
    loader = pinned.ON_REAL_FILES[name](data).loader(2, rank=1, world_size=2, workers=0)
    loader.load_state_dict(stored["state"])
    assert pinned.sha(pinned.spelled(next(iter(loader)))) == stored["next batch"]


@pytest.mark.parametrize("name", pinned.RESAMPLED)
def test_resampled_pixels_stay_within_one_level(name):
    batch, stored = (
        pinned.RESAMPLED[name]().read(np.arange(55, 67)),
        np.load(STORED / "resampled.npz"),
    )
    np.testing.assert_allclose(batch["image"].astype(int), stored[f"{name} image"], atol=1)
    assert_same(batch["mask"], stored[f"{name} mask"])


def test_measured_statistics():
    found = pinned.measured_statistics()
    for name in ("mean", "std"):
        np.testing.assert_allclose(found[name], RESULTS["statistics"][name], rtol=1e-12)


@pytest.mark.parametrize("name", RESULTS["streams"])
def test_streams(name):
    assert pinned.record_stream(pinned.STREAMS[name]()) == RESULTS["streams"][name]


def tars_in(record):
    """Sidecars have other origins now, and the index has their checksums."""
    return {name: each for name, each in record.items() if name.endswith(".tar")}


@pytest.mark.parametrize("name", RESULTS["writes"])
def test_written_bytes(name, tmp_path):
    if name == "copy of foreign tars":  # Their JSON now keeps its bytes, unless a stage writes it.
        pinned.foreign_tars(tmp_path).map(dict, writes="json").write(tmp_path / "own", 12)
    else:
        pinned.WRITES[name](tmp_path)
    assert tars_in(pinned.record_set(tmp_path)) == tars_in(RESULTS["writes"][name]) != {}


def test_a_half_written_set_whose_samples_agree_continues_to_the_same_bytes(tmp_path):
    shutil.copytree(STORED / "begun" / "partial", tmp_path / "own")
    for _ in range(2):  # The second finds it finished.
        pinned.BEGUN["partial"](tmp_path).write(tmp_path / "own", 2)
        assert pinned.record_set(tmp_path).items() > tars_in(RESULTS["begun"]["partial"]).items()
    pinned.BEGUN["partial"](tmp_path).write(tmp_path / "unbroken", 2)
    own, unbroken = (
        fl.open(tmp_path / name).split({"a": 2, "b": 2}) for name in ("own", "unbroken")
    )
    assert_same(own["a"].column("id"), unbroken["a"].column("id"))


@pytest.mark.parametrize("name", sorted(RESULTS["begun"].keys() - {"partial"}))
def test_any_other_is_refused_and_left_as_it_is(name, tmp_path):
    begun = shutil.copytree(STORED / "begun" / name, tmp_path / "own")
    with pytest.raises(fl.FeedlineError, match="overwrite=True|choose a codec"):
        pinned.BEGUN[name](tmp_path).write(begun, 2, codecs=pinned.BEGUN_CODECS.get(name))
    assert contents(begun) == contents(STORED / "begun" / name)


@pytest.mark.parametrize("name", RESULTS["begun"])
def test_the_finished_sets_are_those_that_were_begun(name, tmp_path):
    shutil.copytree(STORED / "finished" / name, tmp_path / "own")
    assert fl.verify(tmp_path / "own") == []
    assert pinned.record_set(tmp_path).items() > RESULTS["begun"][name].items()


@pytest.mark.filterwarnings("ignore:.*earlier release")
@pytest.mark.parametrize("name", RESULTS["with secrets"])
def test_a_state_that_holds_a_secret_resumes_to_the_same_samples(name):
    def new_loader():
        if name == "stream":
            return pinned.secret_stream(pinned.SECRET).loader(4, steps=5)
        return pinned.WITH_SECRETS[name](pinned.SECRET).loader(4)

    state = RESULTS["with secrets"][name]["state"]
    for _ in range(2):  # And so does the state that the resumed loader saves.
        loader = new_loader()
        loader.load_state_dict(state)
        state = loader.state_dict()
        assert pinned.sha(pinned.spelled(list(loader))) == RESULTS["with secrets"][name]["rest"]
