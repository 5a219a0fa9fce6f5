"""Test files stand alone, so that each can be moved, split or run by itself."""

import re

import pytest

from tests.support import ROOT

#: Text is searched instead of syntax, since tests hand programs to other interpreters as strings.
NAMES_A_TEST_FILE = re.compile(
    r"""
    \btests(?:\.\w+)*\.test_\w+
    | \b(?:from|import)\ +[\w.]*\btest_\w+
    | \bfrom\ +(?:tests|\.)[\w.]*\ +import\ +(?:\([^)]*|.*)\btest_\w+
    """,
    re.VERBOSE,
)


@pytest.mark.parametrize(
    "code",
    [
        "from tests.shards.{} import make",
        "from .{} import make",
        "from {} import make",
        "import {}",
        "from tests.shards import {}",
        "from . import other, {}",
        "from tests.shards import (\n    other,\n    {},\n)",
        "python('-m', 'tests.shards.{}')",
    ],
)
def test_every_way_to_import_is_seen(code):
    assert NAMES_A_TEST_FILE.search(code.format("test_foreign"))
    assert not NAMES_A_TEST_FILE.search(code.format("tars"))


def test_nothing_imports_a_test_file():
    texts = {path: path.read_text() for path in (ROOT / "tests").rglob("*.py")}
    found = {path: NAMES_A_TEST_FILE.findall(text) for path, text in texts.items()}
    assert len(found) > 1
    assert not {path: names for path, names in found.items() if names}, "use tests/support"
