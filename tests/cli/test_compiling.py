"""Compiling says so, and ``feedline compile`` leaves nothing to compile."""

import json
import re
import shutil

import pytest

from tests.support import ROOT, python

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


def test_compile_runs_every_kernel():
    report, _, ran = python("-c", TOUR).stdout.strip().rpartition("\n")
    written = {
        ".".join([*path.relative_to(ROOT).with_suffix("").parts, name])
        for path in (ROOT / "feedline").rglob("*.py")
        for name in re.findall(r"^@(?:brief_)?kernel\ndef (\w+)", path.read_text(), re.MULTILINE)
    }
    assert set(json.loads(ran)) == written
    assert json.loads(report)["compiled"] + json.loads(report)["cached"] > len(written)
    assert json.loads(python("-m", "feedline", "compile", "--json").stdout)["compiled"] == 0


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
