"""Imports point down and form no circle: in every file, and inside functions too."""

import ast
import graphlib
import re

import pytest

import feedline as fl
from tests.support import ROOT, python

# Packages on one line do not import each other. The package's own module gathers the public names.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["testing"],
    [""],
    ["sheets", "maps"],
    ["integrations", "migrations"],
    ["pipelines", "plugins"],
    ["contract"],
    ["shards"],
    ["storage"],
    ["kernels"],
    ["core"],
]
# The engine hands over to these, and only these, from above it.
DOORS = {
    ("feedline.pipelines.pipeline", "feedline.integrations.torch_data"),
    ("feedline.pipelines.loader.loader", "feedline.integrations.lightning"),
    ("feedline.pipelines.loader.passes", "feedline.integrations.lightning"),
    ("feedline.pipelines.loader.passes", "feedline.integrations.accelerate"),
    ("feedline.pipelines.loader.passes", "feedline.migrations.states"),
    ("feedline.pipelines.writing.claiming", "feedline.migrations.sets"),
    ("feedline.pipelines.entry", "feedline.migrations.sets"),
    ("feedline.plugins.sources.shards", "feedline.migrations.lots"),
}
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
    assert sorted(upward) == sorted(door for door in DOORS if layer_of(door[0]) == layer)


def test_only_states_and_sets_reach_the_migrations():
    users = {m for m in MODULES if any(layer_of(each) == "migrations" for each in IMPORTS[m])}
    assert {user for user in users if layer_of(user) != "migrations"} == {
        "feedline.pipelines.loader.passes",  # load_state_dict
        "feedline.pipelines.writing.claiming",  # write, on a set that is there
        "feedline.pipelines.entry",  # verify, on published indexes
        "feedline.plugins.sources.shards",  # the origins of a set that has no lots
    }


@pytest.mark.slow
def test_what_matches_is_used_without_them(tmp_path):
    code = f"""
import sys, feedline as fl
for _ in range(2):
    loader = fl.source("arrays", data={{"x": [1, 2]}}).write({str(tmp_path)!r}).shuffle().loader(1)
loader.load_state_dict(loader.state_dict())
print(*sys.modules)
"""
    loaded = python("-c", code).stdout
    assert "feedline.pipelines.loader.passes" in loaded
    assert "feedline.migrations" not in loaded


def modules_that_say(pattern):
    return {name for name, path in MODULES.items() if re.search(pattern, path.read_text(), re.I)}


def test_no_other_module_knows_a_release():
    signs = r"ae291b4|4abc4dd|\b0\.1\.0|(first|earlier|last) release|as_released|twin\b"
    knowing = modules_that_say(signs)
    assert "feedline.migrations.first_release" in knowing
    assert {name for name in knowing if layer_of(name) != "migrations"} == set()


def test_shards_know_no_pictures_and_the_engine_no_land_cover():
    pictures = modules_that_say(r"picture|\b(png|jpe?g|rgb)\b")
    assert "plugins" in map(layer_of, pictures)
    assert "shards" not in map(layer_of, pictures)
    land_cover = modules_that_say(r"""["'](tiles?|patch)["']""")
    assert "feedline.maps.stitch" in land_cover
    assert not [name for name in land_cover if layer_of(name) == "pipelines" or ".stages." in name]


def test_every_warning_has_our_category():
    assert modules_that_say(r"warnings\.warn|from warnings import") == {"feedline.core.errors"}
    with pytest.warns(fl.FeedlineWarning) as caught:
        fl.source([{"x": 1}]).map(dict, seed_globals=True).loader(1, workers=2)
    assert [each.filename for each in caught] == [__file__]


def test_imports_form_no_circle():
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) == len(MODULES)


def test_importing_loads_nothing_heavy_and_discovers_nothing():
    loaded = python("-c", "import sys, feedline; print(*sys.modules)").stdout.split()
    assert "feedline" in loaded
    assert not {"torch", "numba", "rasterio", "feedline.contract.registry"} & set(loaded)


def test_every_public_name_resolves():
    assert all(hasattr(fl, name) for name in fl.__all__)
    assert not hasattr(fl, "sauce")
