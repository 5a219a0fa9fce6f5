"""Every source, order and stage still gives what the first release gave."""

import shutil

import numpy as np
import pytest

import feedline as fl
from tests.stored import pinned
from tests.stored.pinned import RESULTS
from tests.support import STORED, assert_same, whole


@pytest.mark.parametrize("name", RESULTS["pipelines"])
def test_samples_and_states(name, tmp_path):
    assert pinned.record_pipeline(pinned.PIPELINES[name](tmp_path)) == RESULTS["pipelines"][name]


@pytest.mark.parametrize("name", RESULTS["on real files"])
def test_samples_and_states_on_real_files(name, data):
    found = pinned.record_pipeline(pinned.ON_REAL_FILES[name](data))
    assert found == RESULTS["on real files"][name]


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


@pytest.mark.parametrize("name", RESULTS["writes"])
def test_written_bytes(name, tmp_path):
    pinned.WRITES[name](tmp_path)
    assert pinned.record_set(tmp_path) == RESULTS["writes"][name]


@pytest.mark.filterwarnings("ignore:.*was begun")
@pytest.mark.parametrize("name", RESULTS["begun"])
def test_a_half_written_set_continues_to_the_same_bytes(name, tmp_path):
    shutil.copytree(STORED / "begun" / name, tmp_path / "own")
    for _ in range(2):  # The second finds it finished.
        pinned.BEGUN[name](tmp_path).write(
            tmp_path / "own", 2, codecs=pinned.BEGUN_CODECS.get(name)
        )
        assert pinned.record_set(tmp_path).items() > RESULTS["begun"][name].items()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("part", [None, (1, 2)])
def test_a_compressed_set_is_mended_in_the_bytes_that_it_had(part, tmp_path):
    shutil.copytree(STORED / "drawings", tmp_path / "own")
    for name in ("shard-000001.tar", "shard-000001.idx", "index.json"):
        (tmp_path / "own" / name).unlink()
    mended = fl.source("svrt", size=6).write(tmp_path / "own", 2, part=part)
    assert mended._node.identity == fl.open(STORED / "drawings")._node.identity
    assert_same(whole(mended), whole(fl.source("svrt", size=6).write(tmp_path / "anew", 2)))


@pytest.mark.filterwarnings("ignore:.*was saved")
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
