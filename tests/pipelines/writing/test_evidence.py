"""A write never returns old values, and makes samples again only if it has to."""

import dataclasses
import functools
import os
import pickle
import re
import shutil
import sys
import types

import numpy as np
import pydantic
import pytest
import torch

import feedline as fl
from feedline.contract.values.evidence import Evidence
from feedline.shards.writing.planning import Plan
from tests.support import assert_same, contents, numbered, put, python, whole
from tests.support.editions import MAKERS, Rows, records

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
SIZE = 200


@pytest.fixture
def made(monkeypatch):
    """The numbers of the shards whose samples were all made."""
    numbers, chunks = [], Plan.chunks
    monkeypatch.setattr(Plan, "chunks", lambda p, n, t: numbers.append(n) or chunks(p, n, t))
    return numbers


def assert_never_stale(build, edit, folder, is_killed):
    build().write(folder, 100)
    if is_killed:
        (folder / "index.json").unlink()
    edit()
    before = contents(folder)
    with pytest.raises(fl.ShardError, match="different shard set.*overwrite=True"):
        build().write(folder, 100)
    assert contents(folder) == before
    assert_same(whole(build().write(folder, 100, overwrite=True)), whole(build()))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("kind", MAKERS)
def test_one_edited_sample_is_never_missed(kind, seed, tmp_path):
    rng, rows = np.random.default_rng([seed, *kind.encode()]), records(SIZE)
    row = rows[rng.integers(1, SIZE)]
    edit = functools.partial(row.update, value=row["value"] ^ 1)
    build = functools.partial(MAKERS[kind], rows, tmp_path)
    assert_never_stale(build, edit, tmp_path / "set", is_killed=rng.random() < 0.5)


@pytest.mark.parametrize("kind", MAKERS)
def test_unchanged_data_is_not_made_again(kind, tmp_path, made, cache_dir):
    MAKERS[kind](records(SIZE), tmp_path).write(tmp_path / "set", 50)
    for name in ("index.json", "shard-000003.tar"):
        (tmp_path / "set" / name).unlink()
    shutil.rmtree(cache_dir)
    data = MAKERS[kind](records(SIZE), tmp_path)
    made.clear()
    data.write(tmp_path / "set", 50)
    assert sorted(made) == ([0, 1, 2, 3] if kind == "object over a file" else [3])


@pytest.mark.parametrize("kind", ["npy", "csv", "table of files", "image_folder", "landcover"])
def test_changed_times_mean_one_comparison(kind, tmp_path, made):
    data = tmp_path / "data"
    MAKERS[kind](records(SIZE), data).write(tmp_path / "set", 100)
    before = contents(tmp_path / "set"), os.listdir(tmp_path / "set")
    for file in data.rglob("*.*"):
        os.utime(file, (1, 1))
    made.clear()
    for _ in range(2):
        MAKERS[kind](records(SIZE), data).write(tmp_path / "set", 100)
    assert sorted(made) == [0, 1]
    assert (contents(tmp_path / "set"), os.listdir(tmp_path / "set")) == before


#: Each defines ``bad(id)``, which is true for the id that is put in place of its 1.
PROGRAMS = {
    "literal": "def bad(n): return n == 1",
    "global": "BAD = 1\ndef bad(n): return n == BAD",
    "set": "def bad(n): return n in {1, -5}",
    "default": "def bad(n, *, own=1): return n == own",
    "closure": "bad = (lambda own: lambda n: n == own)(1)",
    "dict": "BAD = {'a': [{'b': 1}]}\ndef bad(n): return n == BAD['a'][0]['b']",
    "long list": "BAD = [-5] * 999 + [1]\ndef bad(n): return n in BAD",
    "array": "BAD = np.arange(200) == 1\ndef bad(n): return BAD[n]",
    "tensor": "BAD = torch.arange(200) == 1\ndef bad(n): return BAD[n]",
    "nested": "def bad(n): return any(n == 1 for _ in 'a')",
    "cached": "@functools.cache\ndef bad(n): return n == 1",
    "decorated": "@torch.no_grad()\ndef bad(n): return n == 1",
    "partial": "bad = functools.partial(np.equal, 1)",
    "method": "bad = {1}.__contains__",
    "pattern": "BAD = re.compile(str(1))\ndef bad(n): return BAD.fullmatch(str(n))",
    "attribute": "class F:\n def __call__(f, n): return n == f.own\nbad = F()\nbad.own = 1",
    "base": "class A:\n own = 1\nclass F(A):\n def m(f, n): return n == f.own\nbad = F().m",
    "property": "class A:\n own = property(lambda a: 1)\ndef bad(n): return n == A().own",
    "static": "class A:\n own = staticmethod(lambda: 1)\ndef bad(n): return n == A.own()",
    "module": "own = types.ModuleType('own')\nown.BAD = 1\ndef bad(n): return n == own.BAD",
    "dataclass": "@dataclasses.dataclass\nclass C:\n x: int\nc = C(1)\nbad = lambda n: n == c.x",
    "arguments": "import argparse\nc = argparse.Namespace(x=1)\ndef bad(n): return n == c.x",
    "pydantic": "class C(pydantic.BaseModel):\n x: int\nc = C(x=1)\ndef bad(n): return n == c.x",
    "date": "import datetime\nc = datetime.date(1, 2, 2)\ndef bad(n): return n == c.year",
    "mapped": "np.save(P, [1])\nBAD = np.load(P, 'r')\ndef bad(n): return n == BAD[0]",
}
#: These reach for what no digest can cover.
UNSEEN = {
    "file": "P.write_text(str(1))\ndef bad(n): return n == int(P.read_text())",
    "open": "P.write_text(str(1))\ndef bad(n):\n with open(P) as f: return n == int(next(f))",
    "load": "np.save(P, 1)\nfetch = np.load\ndef bad(n): return n == fetch(P)",
    "variable": "os.environ['BAD'] = str(1)\ndef bad(n): return n == int(os.environ['BAD'])",
    "import": "sys.BAD = 1\ndef bad(n):\n import sys\n return n == sys.BAD",
}


def function_of(program, folder, bad=1):
    modules = {
        each.__name__: each
        for each in (dataclasses, functools, os, pydantic, re, sys, torch, types)
    }
    space = modules | {"np": np, "P": folder / "a.npy", "__name__": "__main__"}
    program = "def fn(sample): return {'v': bool(bad(int(sample['id'])))}\n" + program
    exec(re.sub(r"\b1\b", str(bad), program), space)
    return space["fn"]


@pytest.mark.parametrize("name", PROGRAMS | UNSEEN)
def test_one_edited_constant_is_never_missed(name, tmp_path, monkeypatch):
    monkeypatch.setenv("BAD", "")
    monkeypatch.setattr(sys, "BAD", 0, raising=False)
    rng, program = np.random.default_rng([*name.encode()]), (PROGRAMS | UNSEEN)[name]
    numbers = rng.choice(np.arange(133, SIZE), 2, replace=False).tolist()

    def build():
        return numbered(SIZE).map(function_of(program, tmp_path, numbers[-1]))

    assert_never_stale(build, numbers.pop, tmp_path / "set", is_killed=rng.random() < 0.5)


@pytest.mark.parametrize("name", PROGRAMS | UNSEEN)
def test_only_code_that_reaches_outside_leaves_evidence_missing(name, tmp_path, monkeypatch):
    monkeypatch.setenv("BAD", "")
    monkeypatch.setattr(sys, "BAD", 0, raising=False)
    evidence = Evidence()
    evidence.of_plugin(function_of((PROGRAMS | UNSEEN)[name], tmp_path))
    assert evidence.is_complete == (name in PROGRAMS)


RESUMING = """
import sys, numpy as np, torch, feedline as fl
from torchvision.transforms import v2
from feedline.pipelines.plan.evidence import grounds_of

WORDS, resize = {"a", "b", "c", "d"}, v2.Compose([v2.Resize(4), v2.RandomHorizontalFlip()])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2))

def fn(sample, rng):
    return {**sample, "n": len(WORDS) + np.float32(rng.random()), "w": "a" in {"x", "y", "z"}}

data = fl.source("gaussian", size=9, as_image=True).map(fn).map(resize, seed_globals=True)
data = data.apply("random_resized_crop", size=4).apply("rand_augment").apply("normalize")
print(grounds_of(data.map_batch(fl.features(model))._node, []))
"""


@pytest.mark.slow
def test_the_evidence_of_an_ordinary_program_is_complete_and_the_same_in_each_process():
    first, second = (python("-c", RESUMING, env={"PYTHONHASHSEED": n}).stdout for n in "12")
    assert first == second
    assert "whole=None" not in first


class Vouched:
    fingerprint, reads = "edition 1", 0

    def __init__(self, transform):
        self.transform, self.handle = transform, sys.stdin

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        Vouched.reads += 1
        return self.transform({"id": index})


def test_a_fingerprint_vouches_for_data_but_not_for_code(tmp_path, made):
    numbers = [141, 171]

    def build():
        return fl.source(Vouched(function_of(PROGRAMS["global"], tmp_path, numbers[-1])))

    build().write(tmp_path / "set", 100)
    made.clear()
    build().write(tmp_path / "set", 100)
    assert made == []
    assert_never_stale(build, numbers.pop, tmp_path / "set", is_killed=True)


def test_a_model_that_was_trained_a_little_further(tmp_path):
    model, data = torch.nn.Linear(64, 8), fl.source("gaussian", size=SIZE)

    def train():
        model.bias.data += 1e-5

    build = functools.partial(data.map_batch, fl.features(model, field="x"))
    assert_never_stale(build, train, tmp_path, is_killed=False)


def test_an_edit_between_the_runs_that_a_fingerprint_hashes(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.plugins.sources.arrays._HASHED_BYTES", 64)
    column = np.zeros(1_000)
    build = functools.partial(fl.source, "arrays", data={"x": column})
    state, before = build().loader(1).state_dict(), build()._built.lineage.identity
    assert_never_stale(build, lambda: column.put(101, 1), tmp_path, is_killed=False)
    assert build()._built.lineage.identity == before
    with pytest.raises(fl.CheckpointError, match="other data"):
        build().loader(1).load_state_dict(state)


def test_a_cache_is_known_by_what_it_holds(tmp_path):
    bad = [171]
    marked = numbered(SIZE).map(lambda sample: {"v": sample["id"] in bad}, writes="v")
    pipelines = [marked, marked.cache()]
    bad[0] = 141
    assert_never_stale(
        lambda: pipelines[-1], lambda: pipelines.append(marked.cache()), tmp_path, False
    )


def marking(bad):
    return numbered(SIZE).map(lambda sample: {"v": sample["id"] == bad})


def test_evidence_does_not_come_to_vouch_for_shards_of_other_code(tmp_path):
    marking(-1).write(tmp_path, 100)
    for name in ("index.json", "shard-000001.tar"):
        (tmp_path / name).unlink()
    (tmp_path / "shard-000001.idx").unlink()
    assert marking(171).write(tmp_path, 100).column("v").sum() == 1
    with pytest.raises(fl.ShardError, match="sample 171 differs"):
        marking(-1).write(tmp_path, 100)


def test_parts_whose_code_differs_in_one_sample_are_not_published(tmp_path):
    def part(bad, number):
        data = numbered(SIZE).map(function_of(PROGRAMS["literal"], tmp_path, bad))
        return data.write(tmp_path / "set", 100, part=(number, 2))

    assert part(171, 1) is None
    with pytest.raises(fl.ShardError, match="sample 171 differs"):
        part(999, 0)


def test_the_notes_of_parts_become_one(tmp_path, made):
    for number in range(3):
        marking(5).write(tmp_path / "parts", 20, part=(number, 3))
    marking(5).write(tmp_path / "whole", 20)
    assert sorted(os.listdir(tmp_path / "parts")) == sorted(os.listdir(tmp_path / "whole"))


def resumes(before, after):
    loader = before.shuffle().loader(4)
    next(iter(loader))
    state = pickle.loads(pickle.dumps(loader.state_dict()))
    try:
        after().shuffle().loader(4).load_state_dict(state)
    except fl.CheckpointError:
        return False
    return True


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if kind != "object over a file"])
def test_a_state_notices_an_edit_but_not_a_move(kind, tmp_path):
    rows = records(SIZE)
    data = MAKERS[kind](rows, tmp_path / "here")
    assert resumes(data, lambda: MAKERS[kind](records(SIZE), tmp_path / "there"))
    edited = [row | {"value": row["value"] ^ (row["id"] == 101)} for row in rows]
    assert not resumes(data, lambda: MAKERS[kind](edited, tmp_path / "edited"))


def test_a_state_notices_a_list_in_another_order_wherever_it_lies():
    def paths(root, step=1):
        return [{"path": f"{root}/{number}.jpg"} for number in range(50)][::step]

    def nested(rows):
        return torch.utils.data.Subset(torch.utils.data.ConcatDataset([Rows(rows)]), range(40))

    for kind in (list, tuple, Rows, nested):
        data = fl.source(kind(paths("/scratch/1")))
        assert resumes(data, lambda kind=kind: fl.source(kind(paths("/scratch/2"))))
        assert not resumes(data, lambda kind=kind: fl.source(kind(paths("/scratch/1", -1))))


def test_a_dataset_may_fill_a_cache_and_change_its_transform():
    class Caching(Rows):
        def __init__(self, transform):
            self.rows, self.cache, self.transform = records(9), [None] * 9, transform

        def __getitem__(self, index):
            self.cache[index] = self.transform(self.rows[index])
            return self.cache[index]

    dataset = Caching(dict)
    assert resumes(fl.source(dataset), lambda: fl.source(dataset))
    assert resumes(fl.source(Caching(dict)), lambda: fl.source(Caching(lambda row: {"x": 1})))


@pytest.mark.parametrize(
    ("method", "program"),
    [
        ("redraw", "def fn(sample): return sample['id'] != 1"),
        ("reorder", "def fn(epoch, rng): return np.roll(np.arange(9), epoch * 1)"),
    ],
)
def test_a_state_notices_another_function_that_chooses_samples(method, program, tmp_path):
    def loader(number):
        return getattr(numbered(9), method)(function_of(program, tmp_path, number)).loader(2)

    loader(2).load_state_dict(loader(2).state_dict())
    with pytest.raises(fl.CheckpointError, match="a function that chooses samples"):
        loader(3).load_state_dict(loader(2).state_dict())


def test_a_plugin_can_name_its_files(tmp_path, made):
    class Notes(fl.Source):
        fingerprint = "names only"

        def __len__(self):
            return SIZE

        def feedline_files(self, indices):
            return [tmp_path / f"{index}.txt" for index in indices]

        def __getitem__(self, index):
            return {"text": (tmp_path / f"{index}.txt").read_text()}

    for number in range(SIZE):
        put(tmp_path / f"{number}.txt", str(number // 2))
    train, valid = (
        set(p.column("text")) for p in fl.source(Notes).split({"a": 0.5, "b": 0.5}).values()
    )
    assert not train & valid
    edit = functools.partial(put, tmp_path / "171.txt", "xx")
    assert_never_stale(lambda: fl.source(Notes), edit, tmp_path / "set", is_killed=False)
