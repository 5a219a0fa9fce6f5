"""Compiling says so, and ``feedline compile`` leaves nothing to compile."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from feedline.cli import compile_jobs
from tests.support import ROOT, feedline, python

pytestmark = pytest.mark.slow

TOUR = """
import json
from feedline.cli import compiling
compiling.compile_kernels(as_json=True)
print(json.dumps([name for name, each in compiling.loaded_kernels().items() if each.signatures]))
"""
FIRST_RUN = """
import sys, numba
from feedline.kernels import jit
from feedline.kernels.random import row_keys
from feedline.kernels.crc32c import crc32c
jit._QUIET_SECONDS = float(sys.argv[1])
numba.njit(lambda: 1)()
print("theirs is done", file=sys.stderr)
row_keys(0, [1]), crc32c(b"a")
"""


@pytest.mark.timeout(1200)  # With no cache this is minutes of work, beside other tests.
def test_compile_runs_every_kernel():
    report, _, ran = python("-c", TOUR, timeout=1100).stdout.strip().rpartition("\n")
    written = {
        ".".join([*path.relative_to(ROOT).with_suffix("").parts, name])
        for path in (ROOT / "feedline").rglob("*.py")
        for name in re.findall(r"^@(?:brief_)?kernel\ndef (\w+)", path.read_text(), re.MULTILINE)
    }
    assert set(json.loads(ran)) == written
    assert json.loads(report)["compiled"] + json.loads(report)["cached"] > len(written)
    again = python("-m", "feedline", "compile", "--json")
    assert (json.loads(again.stdout)["compiled"], again.stderr) == (0, "")


HELPED = """
import functools, numpy as np, feedline as fl
from feedline.kernels import ahead
ahead.default_threads = functools.wraps(ahead.default_threads)(lambda: 3)
data = fl.source("arrays", data={"image": np.ones((8, 3, 8, 8), "f4"), "label": np.arange(8) % 2})
mixed = data.apply("mixup", classes=2)
data.shuffle().read([0])
print(*(each.pid for each in ahead.helpers._processes))
"""
AND_WAITED_FOR = """
print(*(each.wait() for each in ahead.helpers._processes), mixed.read([0, 1])["image"].mean())
from feedline.plugins.stages.mixup_kernels import mix
print(len(mix.stats.cache_hits), len(mix.stats.cache_misses))
"""


@pytest.mark.parametrize("switch", ["1", "0"])
def test_a_helper_compiles_what_a_later_stage_needs(switch, tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "FEEDLINE_COMPILE_AHEAD": switch}
    _, *lines = python("-c", HELPED + AND_WAITED_FOR, env=env).stdout.splitlines()
    assert lines == (["0 1.0", "1 0"] if switch == "1" else ["1.0", "0 1"])


def test_helpers_end_with_their_process_and_leave_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "FEEDLINE_COMPILE_AHEAD": "1", "TMPDIR": str(scratch)}
    (helper,) = python("-c", HELPED, env=env).stdout.split()
    with pytest.raises(ProcessLookupError):
        os.kill(int(helper), 0)
    assert not list(scratch.iterdir())


UNTIL_THE_HELPER = {
    "starts": "",
    "works": 'while not (ahead.helpers.folder / "_mixtures").exists(): time.sleep(0.01)',
    "has-ended": "ahead.helpers._processes[0].wait()",
}
STARTED = """
import functools, os, time
from feedline.kernels import ahead
ahead.default_threads = functools.wraps(ahead.default_threads)(lambda: 2)
ahead.helpers.expect("arrays"), ahead.helpers.expect("mixup"), ahead.helpers.start()
print(ahead.helpers.folder, flush=True)
"""


@pytest.mark.parametrize("moment", UNTIL_THE_HELPER)
def test_a_process_that_is_killed_leaves_no_folder(moment, tmp_path):
    code = f"{STARTED}{UNTIL_THE_HELPER[moment]}\nos.kill(os.getpid(), 9)"
    env = {"FEEDLINE_COMPILE_AHEAD": "1", "TMPDIR": str(tmp_path)}
    done = python("-c", code, env=env, check=False)
    assert (done.returncode, Path(done.stdout.strip()).parent) == (-9, tmp_path)
    deadline = time.monotonic() + 200
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(tmp_path.iterdir())


def test_every_job_for_a_helper_runs_and_is_for_a_real_name(tmp_path):
    known = {each["name"] for each in json.loads(feedline("plugins", "--json").stdout)}
    assert compile_jobs._JOBS_FOR.keys() - known == {"write"}
    open_input, held = os.pipe()
    for names in (["write"], list(compile_jobs._JOBS_FOR)):
        (folder := tmp_path / str(len(names))).mkdir()
        job = f"--beside={folder}", *(f"--for={name}" for name in names)
        feedline("compile", *job, stdin=open_input)
        ran = {path.name for path in folder.iterdir() if path.is_dir()}
        assert ran == {job.__name__ for job in compile_jobs.jobs_for(names)} != set()
    os.close(open_input), os.close(held)


def test_kernels_cannot_run_uncompiled_and_say_so():
    code = "import feedline as fl; fl.source('gaussian', size=9).shuffle()[0]"
    done = python("-c", code, env={"NUMBA_DISABLE_JIT": "1"}, check=False)
    assert "NUMBA_DISABLE_JIT is set" in done.stderr.splitlines()[-1]


def test_a_long_compilation_is_announced_once(tmp_path):
    def said(cache, quiet_seconds):
        done = python(
            "-c", FIRST_RUN, quiet_seconds, env={"NUMBA_CACHE_DIR": str(tmp_path / cache)}
        )
        return [line[:21] for line in done.stderr.splitlines()]

    assert said("a", 0) == ["theirs is done", "Feedline is compiling"]
    assert said("a", 0) == said("b", 1000) == ["theirs is done"]


def test_compiling_is_announced_once_even_where_the_package_cannot_be_written(tmp_path):
    package = tmp_path / "feedline"
    shutil.copytree(ROOT / "feedline", package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions would not stop root, but a file in the way of each cache folder does.
    for init in package.rglob("__init__.py"):
        init.with_name("__pycache__").touch()
    code = "import feedline as fl; print(fl.__file__, fl.source('svrt')[0]['image'].sum())"
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    first, second = (python("-c", code, cwd=tmp_path, env=env) for _ in range(2))
    assert first.stdout == second.stdout
    assert first.stdout.startswith(str(package))
    assert ("compiling" in first.stderr, second.stderr) == (True, "")
