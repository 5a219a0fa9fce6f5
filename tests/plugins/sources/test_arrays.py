import pickle

import numpy as np
import pytest

import feedline as fl
from tests.support import assert_same, epoch, whole

X = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
LABEL = np.array([1, 0, 0, 1])


def save(how, folder, **columns):
    if how == "folder":
        for name, column in columns.items():
            np.save(folder / f"{name}.npy", column)
        (folder / "._x.npy").write_bytes(b"junk")
        return folder
    getattr(np, how)(folder / "data.npz", **columns)
    return folder / "data.npz"


@pytest.mark.parametrize("how", ["folder", "savez", "savez_compressed"])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4")])
def test_files_read_as_the_arrays_they_hold(how, x, tmp_path):
    source = fl.source("arrays", path=save(how, tmp_path, x=x, label=LABEL, word=list("abcd")))
    expected = {"x": X, "label": LABEL, "word": list("abcd")}
    assert_same(whole(source), expected)
    assert_same(whole(pickle.loads(pickle.dumps(source))), expected)
    with open("/proc/self/maps") as maps:
        assert (str(tmp_path) in maps.read()) == (how != "savez_compressed")


def test_identity_follows_the_content_not_the_place(tmp_path):
    ids = np.arange(50)
    in_memory = epoch(fl.source("arrays", data={"id": ids}).shuffle())
    assert epoch(fl.source("arrays", path=save("savez", tmp_path, id=ids)).shuffle()) == in_memory


def test_pickles_are_never_loaded(tmp_path):
    with pytest.raises(fl.UsageError, match="pickled objects are never loaded"):
        fl.source("arrays", path=save("savez", tmp_path, x=np.array([{}, {}])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either data="),
        ({"data": {"x": X, "label": LABEL[:3]}}, "x has 4, label has 3"),
        ({"data": {"x": 5}}, "field 'x'"),
        ({"data": {}}, "is empty"),
        ({"path": "no/such.npz"}, "does not exist"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fl.UsageError, match=message):
        fl.source("arrays", **arguments)


def test_masked_entries_are_refused():
    with pytest.raises(fl.UsageError, match=r"field 'x'.*\.filled\("):
        fl.source("arrays", data={"x": np.ma.masked_equal(LABEL, 0)})
    assert_same(whole(fl.source("arrays", data={"x": np.ma.masked_equal(LABEL, 9)})), {"x": LABEL})
