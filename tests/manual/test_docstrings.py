"""Everything public has a docstring that names its parameters, and every example in one runs."""

import doctest
import inspect
import re
from importlib import import_module

import numpy as np
import pytest

import feedline as fl
from feedline import testing
from feedline.contract import hooks
from feedline.integrations.torch_data import LoaderNode, PipelineDataset
from feedline.pipelines.streams.loader import StreamLoader
from feedline.plugins import builtin
from tests.support import ROOT

# Users are handed these, so their constructors' parameters need no description.
HANDED_OUT = [fl.Pipeline, fl.Stream, fl.Loader, StreamLoader, PipelineDataset, LoaderNode]
HANDED_OUT += [fl.Field, fl.Upstream]
# Users write these members, so a line says what each is for, and the guide has the rest.
BASES = ("Source.", "Stage.", "Codec.")
ALIASES = ("Batch", "Sample")
SPECIAL_METHODS = ("__len__", "__iter__", "__getitem__")


def members_of(kind):
    """The public methods and properties that Feedline wrote, inherited ones too."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        member = member.fget if isinstance(member, property) else getattr(kind, name, None)
        is_public = not name.startswith("_") or name in SPECIAL_METHODS
        if is_public and inspect.isroutine(member) and is_ours(member):
            yield f"{kind.__name__}.{name}", member


def is_ours(function):
    return getattr(function, "__module__", "").startswith("feedline.")


def public_objects():
    exported = [
        getattr(fl, name)
        for name in fl.__all__
        if name not in ("__version__", "hookimpl", *ALIASES)
    ]
    exported += [getattr(testing, name) for name in testing.__all__]
    exported += [getattr(hooks, name) for name in hooks.HOOKS.values()]
    found = {}
    for each in [*exported, *HANDED_OUT]:
        found[each.__name__] = each
        if inspect.isclass(each):
            found.update(members_of(each))
    for kind, hook in hooks.HOOKS.items():
        found |= {f"{kind} {name}": each for name, each in getattr(builtin, hook)().items()}
    return found


def parameter_names(public):
    if inspect.isclass(public):
        if public in HANDED_OUT or not inspect.isfunction(public.__init__):
            return []
        public = public.__init__
    return [name for name in inspect.signature(public).parameters if name != "self"]


def described_names(docstring):
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.cleandoc(docstring), re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []


def docstrings_with_examples():
    for path in sorted((ROOT / "feedline").rglob("*.py")):
        if ">>>" in path.read_text():
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            module = import_module(name.removesuffix(".__init__"))
            found = doctest.DocTestFinder().find(module, globs={"fl": fl, "np": np})
            yield from (each for each in found if each.examples)


PUBLIC = public_objects()
EXAMPLES = list(docstrings_with_examples())


def test_every_kind_of_public_object_is_found():
    assert {
        "open",
        "check_codec",
        "feedline_stages",
        "Stream.map",
        "Loader.epoch",
        "LoaderNode.reset",
        "Pipeline.__getitem__",
        "codec jpg",
    } <= PUBLIC.keys()


def test_no_example_is_passed_over():
    written = sum(
        len(re.findall(r"^ *>>> ", path.read_text(), re.MULTILINE))
        for path in (ROOT / "feedline").rglob("*.py")
    )
    assert sum(len(each.examples) for each in EXAMPLES) == written > 0


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_names_every_parameter(name):
    docstring = PUBLIC[name].__doc__
    # A dataclass without a docstring is given its signature as one.
    assert docstring, f"{name} has no docstring"
    assert not docstring.startswith(f"{PUBLIC[name].__name__}("), f"{name} has no docstring"
    if not name.startswith(BASES):
        assert sorted(described_names(docstring)) == sorted(parameter_names(PUBLIC[name]))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda each: each.name.removeprefix("feedline."))
def test_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    if runner.run(example, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)
