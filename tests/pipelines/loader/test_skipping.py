"""Samples that fail, and ``on_error="skip"``."""

import pytest
import torch

import feedline as fl
from tests.support import numbered, ranks


def fragile(size, bad):
    def check(sample):
        if sample["id"] in bad:
            raise ValueError("unreadable")
        return sample

    return numbered(size).map(check, thread_safe=True).shuffle()


@pytest.mark.filterwarnings("ignore:Skipped a sample")
def test_skipping_keeps_steps_equal_and_substitutes_are_keyed():
    bad, results = set(range(0, 120, 3)), []
    for world_size, workers in [(1, 0), (2, 2), (3, 1)]:
        loaders = ranks(
            fragile(120, bad), world_size, 12 // world_size, workers=workers, on_error="skip"
        )
        steps = list(zip(*loaders, strict=True))
        ids, valid = (
            torch.cat([torch.stack([b[name] for b in step], 1).flatten() for step in steps])
            for name in ("id", "__valid__")
        )
        assert sorted(ids[valid].tolist()) == sorted(set(range(120)) - bad)
        assert not bad & set(ids.tolist())
        assert sum(loader.skipped for loader in loaders) == 40
        results.append(ids.tolist())
    assert results[0] == results[1] == results[2]


def test_skipping_is_reported_and_has_a_budget_for_each_pass():
    loader = fragile(30, {4, 5}).loader(4, on_error="skip", max_errors=2)
    with pytest.warns(UserWarning, match="sample [45] of arrays.*unreadable"):
        list(loader), list(loader)
    assert loader.skipped == 4
    with (
        pytest.warns(UserWarning, match="Skipped"),
        pytest.raises(fl.SampleError, match="max_errors=2"),
    ):
        list(fragile(30, {4, 5, 6}).loader(4, on_error="skip", max_errors=2))
    with pytest.raises(fl.SampleError, match="unreadable"):
        list(fragile(3, {0, 1, 2}).loader(4, on_error="skip"))


def test_an_undecodable_member_names_its_key_and_file(tmp_path):
    shards = numbered(1, image=[b"\xff\xd8\xff no picture"]).write(
        tmp_path, codecs={"image": "jpg"}
    )
    with pytest.raises(fl.SampleError, match=r"000000000 in .*shard-000000\.tar"):
        list(shards.loader(1))
