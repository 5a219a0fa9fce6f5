import gc
import json
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.cli.main import _CALLERS, main
from feedline.pipelines import recipes
from tests.support import assert_same, feedline, numbered, python, whole
from tests.support.plugins import Bytes, Squares


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The command line in this process, in an empty folder: exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    # Which test is the first to compile, and so is told of it, depends on their order.
    monkeypatch.setattr("feedline.kernels.jit._QUIET_SECONDS", float("inf"))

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
    assert ["x", "float32", "2×3", "npy.zst"] in lines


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
        (["info", "./nothing"], "does not exist"),
    ],
)
def test_mistakes_get_one_line(run, words, message, tmp_path):
    status, out, err = run(*words)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_parts_verify_and_repair(run, tmp_path):
    words = ["write", "gaussian", "set", "size=40", "--samples-per-shard=10"]
    assert "once all parts are there" in run(*words, "--part=1/2")[1]
    assert "4 shards" in run(*words, "--part=0/2")[1]
    (tmp_path / "set" / "shard-000001.tar").unlink()
    (tmp_path / "set" / "shard-000002.idx").write_bytes(b"")
    status, out, _ = run("verify", "set", "--json")
    assert (status, len(json.loads(out)["faults"])) == (1, 2)
    run(*words)
    assert run("verify", "set")[:2] == (0, "Found 0 faults.\n")


def test_info_counts_classes_and_prints_data_as_text(run):
    numbered(4, label=["[red]a", "\x1b[2Jb", "[red]a", "[red]a"]).write("set")
    assert json.loads(run("info", "set", "--json")[1])["classes"] == [
        {"value": "\x1b[2Jb", "name": None, "count": 1},
        {"value": "[red]a", "name": None, "count": 3},
    ]
    out = run("info", "set")[1]
    assert ("[red]a" in out, "\x1b" in out) == (True, False)


def test_plugins_shows_arguments(run):
    (report,) = json.loads(run("plugins", "flip", "--json")[1])
    first = report["arguments"][0]
    assert "chance" in first.pop("meaning")
    assert first == {"name": "p", "type": "float", "required": False, "default": "0.5"}
    assert "Did you mean 'flip'" in run("plugins", "flop")[2]


def test_plugins_explains_every_argument_that_a_recipe_can_give(run):
    reports = json.loads(run("plugins", "--json")[1])
    for name in recipes.methods() | recipes.combinations():
        reports += json.loads(run("plugins", name, "--json")[1])
    ours = [each for each in reports if each["package"] == "feedline"]
    assert {"balance", "mix", "table", "jpg"} <= {each["name"] for each in ours}
    assert [(e["name"], a["name"]) for e in ours for a in e["arguments"] if not a["meaning"]] == []
    assert "min: float = None\n    The lowest value to keep." in run("plugins", "where")[1]
    assert "parts: list, required" in run("plugins", "concat")[1]
    assert "Use 'table'" in run("plugins", "csv")[2]


def test_help_shows_flags_without_a_value(run):
    lines = run("write", "--help")[1].splitlines()
    assert ["--overwrite", "Replace"] in [line.split()[:2] for line in lines]


def test_preview_shows_augmented_samples(run, tmp_path):
    recipe = 'source = "svrt"\nstages = ["shuffle", { name = "flip", p = 1 }]'
    (tmp_path / "r.toml").write_text(recipe)
    assert run("preview", "r.toml", "problem=7", "-o", "a/b.png")[0] == 0
    sheet = np.asarray(Image.open("a/b.png"))[..., 0]
    first = fl.load("r.toml", problem=7)[0]["image"][0]
    assert any(np.array_equal(sheet[top : top + 128, 12:140], first) for top in range(100))


def test_preview_and_info_of_every_kind_of_data(run, data):
    sentinel = data / "landcover" / "slovenia"
    for words in (
        ["gaussian"],
        ["image_folder", f"path={data / 'imagefolder'}"],
        [
            "landcover",
            f"images={sentinel / 'sentinel2_l1c.tif'}",
            f"masks={sentinel / 'lulc.tif'}",
            "patch=50",
        ],
        ["word_position", f"path={data / 'text' / 'wikitext-2' / 'valid.txt'}"],
        *([tar] for tar in (data / "webdataset").iterdir()),
    ):
        assert run("preview", *words, "-n3")[0] == run("info", *words)[0] == 0
        assert np.asarray(Image.open("sheet.png"))[30:].std() > 5


PLUGIN = """
import time, feedline as fl

def rows(size: int = 50):
    return [{"x": 1 / (size - index)} for index in range(size + (size == 13))]

def lines():
    yield from rows()

@fl.hookimpl
def feedline_sources(): return {"rows": rows, "lines": lines}
@fl.hookimpl
def feedline_stages(): return {"slow": lambda: fl.per_sample(lambda s: time.sleep(0.002) or s)}
"""


@pytest.mark.slow
def test_a_plugin_file_its_profile_and_its_authors_frame(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "r.toml").write_text('source = "rows"\nstages = ["shuffle", "slow"]')

    def command(*words, **options):
        return feedline(*words, "--plugin", "mine.py", cwd=tmp_path, **options)

    report = json.loads(command("profile", "r.toml", "--seconds=0.1", "--json").stdout)
    assert [stage["name"] for stage in report["stages"]] == ["source rows", "shuffle", "slow"]
    assert report["bottleneck"] == "slow"
    assert "50 samples" in command("write", "lines", "set").stdout
    failed = command("info", "rows", "size=13", check=False)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert 'mine.py", line 5, in rows' in failed.stderr
    assert "Traceback" in command("info", "rows", "size=13", "--debug", check=False).stderr


def test_cache_shows_and_clears(run, data):
    fl.open(data / "webdataset" / "sample.tgz")
    gc.collect()
    for words, expected in (([], [1, 1]), (["--clear", "shards"], [0]), (["--clear"], [0, 0])):
        kinds = json.loads(run("cache", *words, "--json")[1])["kinds"]
        assert [
            kinds[kind]["entries"] for kind in ("shards", "indexes") if kind in kinds
        ] == expected


@pytest.mark.slow
def test_a_new_plugin_passes_its_own_tests_and_the_checks(run, tmp_path):
    assert run("new-plugin", "my-data")[0] == 0
    assert "3 passed" in python("-m", "pytest", "-q", cwd=tmp_path / "my-data").stdout
    assert (
        "None of 9 checks failed"
        in feedline("check", "my_data", "--plugin=my-data/feedline_my_data.py").stdout
    )
    assert "not empty" in run("new-plugin", "my-data")[2]


@pytest.mark.slow
@pytest.mark.parametrize("words", [["--help"], ["plugins"], ["write", "svrt", "set", "size=9"]])
def test_commands_that_need_no_torch_do_not_import_it(words, tmp_path):
    imports = python("-X", "importtime", "-m", "feedline", *words, cwd=tmp_path).stderr.split()
    assert ("typer" in imports, "torch" in imports) == (True, False)
    assert ("numba" in imports) == ("write" in words)


def test_info_describes_a_field_whose_codec_is_missing(run, plugin):
    registered = plugin(codecs={"u1": Bytes})
    numbered(4, blob=np.ones((4, 3), np.uint8)).write("set", codecs={"blob": "u1"})
    fl.unregister(registered)
    status, out, err = run("info", "set", "--json")
    assert (status, "needs the codec 'u1'" in err) == (0, True)
    assert json.loads(out)["fields"]["blob"] == {"dtype": "uint8", "shape": [3], "codec": "u1"}
    assert len(json.loads(out)["classes"]) == 2


def test_a_codecs_arguments_on_the_command_line(run):
    assert run("write", "gaussian", "set", "size=3", "--codec", "x=npy.zst(level=9)")[0] == 0
    assert "level" in run("plugins", "zst")[1]


def test_check_never_calls_a_skipped_check_ok(run, plugin):
    plugin(sources={"plain": Squares, "broken": lambda: [None]})

    def outcomes(source):
        lines = [line.split() for line in run("check", source)[1].splitlines()]
        return {words[1]: words[0] for words in lines if words[0] in ("ok", "skipped", "FAILED")}

    assert {n for n, word in outcomes("plain").items() if word != "ok"} == {"threads", "columns"}
    assert set(outcomes("gaussian").values()) == {"ok"}
    assert list(outcomes("broken").values()) == ["FAILED"] + ["skipped"] * 8
    report = json.loads(run("check", "plain", "--json")[1])
    assert (report["passed"], list(report["skipped"])) == (True, ["threads", "columns"])


def test_the_files_that_are_said_to_call_plugins_exist():
    files = [path.as_posix() for path in Path(fl.__file__).parent.rglob("*.py")]
    assert [name for name in _CALLERS if not any(file.endswith(name) for file in files)] == []


@pytest.mark.parametrize("method", ["__getitem__", "open"])
def test_the_authors_line_is_shown(run, plugin, method):
    def fail(self, index=None):
        return 1 / 0

    members = {"__len__": lambda self: 2, "__getitem__": lambda self, index: {"x": 1}}
    plugin(sources={"rows": type("Rows", (), members | {method: fail})})
    status, _, err = run("write", "rows", "set")
    assert (status, "return 1 / 0" in err) == (1, True)


def test_a_hint_shows_no_password(run):
    (memory := fsspec.filesystem("memory")).pipe(name := "/me:hunter2@host/d/a.txt", b"x")
    err = run("info", "memory://me:hunter2@host/d")[2]
    memory.rm(name)
    assert "name a source" in err
    assert "hunter2" not in err
