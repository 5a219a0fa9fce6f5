import ast

import pytest

import feedline as fl
from tests.support import ROOT, python

LAYERS = ["cli", "testing", "pipelines", "plugins", "shards", "core"]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for parts in (name.split(".") for name in names):
            if parts[0] == "feedline":
                # The package's own names are those of pipelines.
                yield parts[1] if parts[1:] and parts[1] in LAYERS else "pipelines"


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    files = list((ROOT / "feedline" / layer).rglob("*.py"))
    assert files
    for path in files:
        assert set(imported_layers(path)) <= set(LAYERS[LAYERS.index(layer) :]), path


def test_importing_loads_nothing_heavy_and_discovers_nothing():
    loaded = python("-c", "import sys, feedline; print(*sys.modules)").stdout.split()
    assert "feedline" in loaded
    assert not {"torch", "numba", "rasterio", "feedline.contract.registry"} & set(loaded)


def test_every_public_name_resolves():
    assert all(hasattr(fl, name) for name in fl.__all__)
    assert not hasattr(fl, "sauce")
