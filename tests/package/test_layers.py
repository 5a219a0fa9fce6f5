"""Imports point down and form no circle: in every file, and inside functions too."""

import ast
import graphlib

import pytest

import feedline as fl
from tests.support import ROOT, python

# Packages on one line do not import each other. The package's own module gathers the public names.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["testing"],
    [""],
    ["sheets"],
    ["pipelines", "plugins"],
    ["contract"],
    ["shards"],
    ["storage"],
    ["kernels"],
    ["core"],
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "feedline").rglob("*.py"))
}


def imports_in(code):
    """Text that names a module counts too, since it may be imported by that name."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("feedline."):
            yield node.value


IMPORTS = {name: {*imports_in(path.read_text())} & MODULES.keys() for name, path in MODULES.items()}


def layer_of(module):
    return [*module.split("."), ""][1]


def test_every_way_to_import_is_seen():
    code = """
import feedline.core.batch
def later():
    from feedline.cli import main
    from feedline import source
    import_module("feedline.plugins.builtin")
"""
    assert {*imports_in(code)} == {
        "feedline.core.batch",
        "feedline.cli.main",
        "feedline",
        "feedline.plugins.builtin",
    }


@pytest.mark.parametrize("layer", sorted({layer_of(module) for module in MODULES}))
def test_imports_point_down(layer):
    upward = [
        (module, imported)
        for module in MODULES
        for imported in IMPORTS[module]
        if layer_of(module) == layer != layer_of(imported)
        and DEPTHS[layer_of(imported)] <= DEPTHS[layer]
    ]
    assert upward == []


def test_imports_form_no_circle():
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) == len(MODULES)


def test_importing_loads_nothing_heavy_and_discovers_nothing():
    loaded = python("-c", "import sys, feedline; print(*sys.modules)").stdout.split()
    assert "feedline" in loaded
    assert not {"torch", "numba", "rasterio", "feedline.contract.registry"} & set(loaded)


def test_every_public_name_resolves():
    assert all(hasattr(fl, name) for name in fl.__all__)
    assert not hasattr(fl, "sauce")
