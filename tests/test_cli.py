import sys

import pytest

import feedline as fl
from feedline.cli.main import main
from tests.support import assert_same, whole


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The command line in this process, in an empty folder: exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["feedline", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


def test_write_then_info(run):
    words = ["size=2500", "shape=2,3", "--samples-per-shard=1000", "--codec", "x=npy.zst"]
    status, out, err = run("write", "gaussian", "my set", *words)
    assert (status, err) == (0, "")
    assert "2,500 samples to my set: 3 shards" in out
    assert_same(whole(fl.open("my set")), whole(fl.source("gaussian", size=2500, shape=(2, 3))))
    lines = [line.split() for line in run("info", "my set")[1].splitlines()]
    assert ["Samples", "2,500"] in lines
    assert ["x", "npy.zst", "float32", "2×3"] in lines


def test_a_shard_set_is_a_source(run):
    run("write", "gaussian", "first", "size=9")
    assert run("write", "first", "second", "--samples-per-shard=5")[0] == 0
    assert_same(whole(fl.open("second")), whole(fl.open("first")))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["write", "gausian", "out"], "Did you mean 'gaussian'"),
        (["write", "gaussian", "out", "sise=3"], "Did you mean 'size'"),
        (["write", "gaussian", "out", "size"], "name=value"),
        (["write", "gaussian", "size=3"], "destination is missing"),
        (["info", "nothing"], "does not exist"),
    ],
)
def test_mistakes_get_one_line(run, words, message, tmp_path):
    status, out, err = run(*words)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
