"""A new kind of node needs only to say where its rows come from."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import feedline as fl
from feedline.contract.request import PLAIN
from feedline.pipelines.loader.step_reader import read_steps
from feedline.pipelines.plan import tree
from feedline.pipelines.plan.node import Route, Wrapper
from feedline.pipelines.plan.profiling import stage_seconds
from tests.support import assert_same, epoch, numbered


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
    return fl.Pipeline(replace(pipeline._built, node=WithOpposite(pipeline._node)))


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


def test_single_samples_can_be_traced_to_their_sources_without_a_read():
    unread = numbered(10).map(lambda sample: 1 / 0)
    node = paired(fl.concat([unread, numbered(4)]))._node
    found = tree.traced(node, np.array([1, 12]), lambda each, at: each.route(at))
    assert [(s.size, rows.tolist(), (at % s.size).tolist()) for s, rows, at in found] == [
        (10, [0], [1]),
        (4, [1], [2]),
        (10, [0, 1], [8, 5]),
    ]


def test_steps_of_differing_sizes_are_read_at_once_as_they_are_apart():
    words = [np.arange(1 + number % 5) for number in range(12)]
    padded = numbered(12, words=words).shuffle().apply("pad", field="words").repeat(2)
    positions, spans = np.arange(9), [slice(0, 2), slice(2, 3), slice(3, 9)]
    together = read_steps(padded._node, positions, spans, PLAIN)
    assert_same(together, [padded.read(positions[span]) for span in spans])
