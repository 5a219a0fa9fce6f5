import numpy as np
import pytest

import feedline as fl
from feedline.pipelines.plan.profiling import stage_seconds
from tests.support import assert_same, epoch, numbered, whole, with_noise
from tests.support.sources import pictures


def test_with_meta_changes_no_sample_and_no_state(tmp_path):
    def chain(between):
        return between(between(between(numbered(20)).shuffle()).map(with_noise)).balance()

    plain, described = chain(lambda p: p), chain(lambda p: p.with_meta(self=np.arange(2)))
    assert (plain.meta, described.meta) == ({}, {"self": [0, 1]})
    assert_same(whole(described), whole(plain))
    assert described.loader(2).state_dict() == plain.loader(2).state_dict()
    assert described.with_meta(self=1, b=None).write(tmp_path).meta == {"self": 1, "b": None}


def test_later_stages_and_balance_see_it():
    named = numbered(30).shuffle().with_meta(class_to_idx={"rare": 2})
    assert set(epoch(named.balance(weights={"rare": 1}), 0, "label")) == {2}
    masks = numbered(1, mask=np.uint8([[[7, 0]]])).with_meta(nodata={"mask": 7})
    assert masks.apply("weight_map")[0]["weight"].tolist() == [[[0, 1]]]


def test_it_does_not_part_stages_that_run_as_one_pass():
    chain = pictures()[0].apply("flip").with_meta(a=1).apply("normalize", mean=1, std=2)
    assert stage_seconds(chain._node, 2, 0)[-1][0] == "flip + normalize"


def test_with_meta_in_a_stream_and_a_recipe(tmp_path):
    assert fl.stream([{"x": 1}]).with_meta(a=1).write(tmp_path / "set").meta == {"a": 1}
    recipe = 'source = "gaussian"\nstages = [{ name = "with_meta", kinds = { x = "fixed" } }]'
    (tmp_path / "r.toml").write_text(recipe)
    assert fl.load(tmp_path / "r.toml").meta == {"classes": 2, "kinds": {"x": "fixed"}}
    with pytest.raises(fl.UsageError, match="what JSON can hold.*set"):
        numbered(1).with_meta(a={1})


def layouts(data):
    return {name: (field.dtype, field.shape) for name, field in data.fields.items()}


def test_fields(tmp_path):
    samples = [
        {
            "image": np.zeros((3, 4, 5 + (n == 99)), np.uint8),
            "label": n,
            "words": list(range(n % 3)),
            "text": "a" if n % 2 else None,
            "target": {"a": 1},
            "mixed": 1 if n < 50 else 0.5,
        }
        for n in range(100)
    ]
    expected = {
        "image": (np.uint8, (3, 4, None)),
        "label": (np.int64, ()),
        "words": (np.int64, (None,)),
        "text": (str, None),
        "target": (dict, None),
        "mixed": (None, ()),
    }
    source = fl.source(samples)
    assert layouts(source) == expected
    assert source.apply("pad", field="image", axis=2, length=9).fields["image"].shape == (3, 4, 9)
    assert layouts(source.write(tmp_path, codecs={"mixed": "npy"})) == expected
    assert fl.stream(samples).fields["label"].dtype == "int64"
