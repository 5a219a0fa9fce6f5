"""The typed bases spell out the contract, and catch what narrowly misses it."""

import ast
import inspect
import itertools

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.contract.traits import CodecTraits, SourceTraits, StageTraits
from feedline.plugins import builtin
from feedline.testing import check_codec, check_source, check_stage
from tests.support import ROOT, numbered, python


class Squares(fl.Source):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": index * index}


class Same(fl.Stage):
    def __call__(self, batch, keys):
        return batch


class Utf16(fl.Codec):
    def encode(self, value):
        return value.encode("utf-16")

    def decode(self, data):
        return data.decode("utf-16")


def use(base, **members):
    kind = type("Own", (base,), members)
    {
        Squares: lambda: check_source(kind),
        Same: lambda: check_stage(kind, numbered(30)),
        Utf16: lambda: check_codec(kind, ["a"]),
    }[base]()


PAIRS = [(Squares, SourceTraits), (Same, StageTraits), (Utf16, CodecTraits)]


@pytest.mark.parametrize(("plugin", "traits"), PAIRS)
def test_a_base_has_every_trait_and_claims_none(plugin, traits):
    assert traits.members().keys() <= vars(traits.base).keys()
    assert {name for name in vars(traits.base) if "feedline_" in name} <= traits.members().keys()
    assert traits.of(plugin(), "it") == traits()
    use(plugin)


@pytest.mark.parametrize("base", [fl.Source, fl.Stage, fl.Codec])
def test_every_member_has_a_type_and_a_docstring(base):
    body = ast.parse(inspect.getsource(base)).body[0].body[1:]
    for member, after in itertools.zip_longest(body, body[1:]):
        if isinstance(member, ast.FunctionDef):
            assert ast.get_docstring(member)
            assert member.returns
        elif not isinstance(member, ast.Expr):
            assert isinstance(member, ast.AnnAssign)
            assert isinstance(after.value.value, str)


@pytest.mark.parametrize(
    ("base", "name", "value", "meant"),
    [
        (Same, "row_wise", True, "feedline_row_wise"),
        (Same, "rowwise", True, "feedline_row_wise"),
        (Same, "reads", ["id"], "feedline_reads"),
        (Same, "write", "id", "writes"),
        (Same, "threadsafe", True, "thread_safe"),
        (Same, "thread_save", True, "thread_safe"),
        (Same, "fuse", lambda self, earlier: None, "feedline_fuse"),
        (Same, "prepar", lambda self, upstream: None, "prepare"),
        (Same, "feedline_rowwise", True, "feedline_row_wise"),
        (Squares, "finger_print", "abc", "fingerprint"),
        (Squares, "evidence", property(lambda self: "abc"), "feedline_evidence"),
        (Squares, "return_copies", True, "returns_copies"),
        (Squares, "origins", lambda self, indices: indices, "feedline_origins"),
        (Utf16, "lossy", True, "feedline_lossy"),
        (Utf16, "decodebatch", lambda self, members: members, "decode_batch"),
    ],
)
def test_a_near_miss_is_an_error(base, name, value, meant):
    with pytest.raises(fl.PluginError, match=f"{name}.*Did you mean '?{meant}"):
        use(base, **{name: value})


def test_also_if_it_is_set_on_the_instance():
    with pytest.raises(fl.PluginError, match="Did you mean feedline_pure"):
        use(Same, __init__=lambda self: setattr(self, "pure", True))


@pytest.mark.parametrize(
    ("base", "members"),
    [
        (
            Squares,
            {"columns": ["a", "b"], "block": 256, "reader": "csv", "store": "s3", "opened": 0},
        ),
        (Squares, {"lengths": np.arange(4), "metadata": {}, "_evidence": "x", "names": ["a"]}),
        (Squares, {"columns": lambda self: [], "column": lambda self, name: {}[name]}),
        (Same, {"rand": np.random.default_rng(), "part": None, "final": 3, "_pure": True}),
        (Squares, {"reader": lambda self: None, "opener": lambda self: None}),
        (Same, {"writer": "bob"}),
        (Same, {"reads": "id", "feedline_reads": "id"}),
        (Utf16, {"encoder": "utf-16", "decoded": 0, "hold": 3}),
    ],
)
def test_ordinary_members_of_like_names_are_left_alone(base, members):
    use(base, **members)


def test_a_class_without_the_base_may_have_any_member():
    stage = type("Plain", (), {"row_wise": True, "__call__": lambda self, batch, keys: batch})
    assert not StageTraits.of(stage(), "it").row_wise


def test_a_source_may_have_read_alone_or_be_a_torch_dataset_too():
    class Batched(fl.Source):
        def __len__(self):
            return 3

        def read(self, indices):
            return {"x": indices * 2}

    class Both(Squares, torch.utils.data.Dataset):
        pass

    check_source(Batched)
    assert fl.source(Batched).column("x").tolist() == [0, 2, 4]
    assert fl.source(Both).names([2]) == ["sample 2 of Both"]
    assert fl.source(Both).column("x").tolist() == [0, 1, 4, 9]


def test_one_with_neither_is_refused():
    with pytest.raises(fl.UsageError, match="needs __len__ and __getitem__"):
        fl.source(type("Empty", (fl.Source,), {"__len__": lambda self: 1}))


def test_the_built_ins_use_them():
    bases = {"sources": fl.Source, "stages": fl.Stage, "codecs": fl.Codec}
    for kind, base in bases.items():
        classes = [*filter(inspect.isclass, getattr(builtin, f"feedline_{kind}")().values())]
        assert classes
        assert all(issubclass(each, base) for each in classes)
    assert isinstance(fl.per_sample(dict), fl.Stage)
    assert isinstance(fl.geometric(print), fl.Stage)


MISTAKES = """
import feedline as fl

class Rows(fl.Source):
    thread_safe = "yes"
    def __len__(self) -> int: return 1
    def __getitem__(self, index: str) -> fl.Sample: return {}

class Shift(fl.Stage):
    def __call__(self, batch: fl.Batch) -> fl.Batch: return batch
    def prepare(self, upstream: fl.Upstream) -> None: upstream.metadata

class Half(fl.Codec):
    def encode(self, value: str) -> bytes: return b""

Half()
"""


@pytest.mark.slow
def test_mypy_finds_mistakes_and_passes_the_example(tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    files = tmp_path / "mistakes.py", ROOT / "examples" / "sqlite_plugin" / "feedline_sqlite.py"
    report = python("-m", "mypy", "--follow-imports=normal", *files, cwd=ROOT, check=False).stdout
    places = [line.split(": ")[0] for line in report.splitlines() if ": error:" in line]
    assert [place.rpartition("/")[2] for place in places] == [
        f"mistakes.py:{line}" for line in (5, 7, 10, 11, 16)
    ]
