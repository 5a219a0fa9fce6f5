"""A new kind of node needs only to say where its rows come from."""

from dataclasses import dataclass

import numpy as np
import pytest

import feedline as fl
from feedline.contract.request import PLAIN
from feedline.pipelines.plan import tree
from feedline.pipelines.plan.node import Route, Wrapper
from feedline.pipelines.plan.profiling import stage_seconds
from tests.support import epoch, numbered


@dataclass(frozen=True, eq=False)
class WithOpposite(Wrapper):
    """Each sample beside the one that lies half an epoch on."""

    def route(self, positions):
        rows = np.arange(len(positions))
        return [Route(self.parent, rows, at) for at in (positions, positions + self.size // 2)]

    def read(self, positions, request=PLAIN):
        own, other = (self.parent.read(route.positions, request) for route in self.route(positions))
        return own | {"other": other["id"]}


def paired(pipeline):
    return fl.Pipeline(WithOpposite(pipeline._node), pipeline._lineage)


def test_an_error_names_every_sample_of_its_row():
    failing = paired(numbered(10)).shuffle().map(lambda s: {"x": 1 / int(s["id"] - 3)})
    with pytest.raises(fl.SampleError, match=r"\(sample 3 of arrays, sample 8 of arrays\)"):
        list(failing)


def test_look_ahead_sees_the_blocks_of_both(tmp_path):
    shards = numbered(40).write(tmp_path, 10)
    assert tree.blocks_read(paired(shards)._node, np.array([1, 12])) == {shards._node: [0, 1, 2, 3]}
    assert tree.blocks_read(paired(shards.cache())._node, np.array([1, 12])) == {}


def test_a_row_has_the_origin_of_its_main_sample():
    halves = {"a": 0.5, "b": 0.5}
    source = numbered(30)
    assert epoch(paired(source).split(halves)["a"]) == epoch(source.split(halves)["a"])


def test_it_is_profiled_as_any_other():
    stages = stage_seconds(paired(numbered(10).shuffle())._node, 4, 0)
    assert [name for name, _ in stages] == ["source arrays", "shuffle", "with opposite"]
