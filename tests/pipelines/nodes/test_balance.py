from collections import Counter

import numpy as np
import pytest

import feedline as fl
from tests.support import epoch, numbered, with_noise


def skewed(counts, **columns):
    labels = np.repeat(np.arange(len(counts)), counts)
    return fl.source("arrays", data={"id": np.arange(len(labels)), "label": labels, **columns})


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (None, {0: 200, 1: 200, 2: 200}),
        ("sqrt", {0: 400, 1: 160, 2: 40}),
        ({0: 1, 2: 3}, {0: 150, 2: 450}),
        ({"0": 1, "1": 0, "2": 2, "7": 0}, {0: 200, 2: 400}),
        ([1, 2, 3], {0: 100, 1: 200, 2: 300}),
    ],
)
def test_each_epoch_has_its_shares(weights, expected, window):
    balanced = skewed([100, 16, 1]).balance(weights=weights, size=600, window=window)
    for number in (0, 1, 1000):
        assert Counter(epoch(balanced, number, "label")) == expected


def test_no_sample_repeats_before_its_class_is_used_up():
    balanced = skewed([640, 32]).balance(size=128)
    drawn = [index for number in range(10) for index in epoch(balanced, number)]
    assert Counter(drawn) == {index: 1 if index < 640 else 20 for index in range(672)}


def test_each_repeat_is_augmented_afresh():
    balanced = skewed([50, 1]).map(with_noise, writes="noise").balance(size=400)
    assert len(set(epoch(balanced, 0, "noise"))) == 400


def test_a_window_changes_only_the_order_of_the_draws():
    source = fl.concat([numbered(40), numbered(50, 2)]).map(with_noise)
    plain, windowed = (epoch(source.balance(window=w), 2, "noise") for w in (None, 1))
    assert plain != windowed
    assert sorted(plain) == sorted(windowed)


def test_a_sample_may_belong_to_several_classes():
    contains = np.zeros((100, 3), bool)
    contains[:, 0] = contains[:4, 2] = True
    balanced = skewed([100], has=contains).map(with_noise).balance("has", size=200)
    counts = Counter(epoch(balanced))
    assert counts == {index: 26 if index < 4 else 1 for index in range(100)}
    assert len(set(epoch(balanced, 0, "noise"))) == 200


def test_classes_may_be_text():
    balanced = skewed([10], kind=["cat"] * 9 + ["dog"]).balance("kind", {"cat": 1, "dog": 4})
    assert Counter(sample["kind"] for sample in balanced) == {"cat": 2, "dog": 8}


@pytest.mark.parametrize("window", [None, 1])
def test_balance_after_shuffle_is_right_in_every_epoch(window):
    balanced = skewed([90, 10]).shuffle(window=window).map(with_noise).balance()
    for number in range(3):
        assert Counter(epoch(balanced, number, "label")) == {0: 50, 1: 50}


def test_balance_sees_labels_as_a_map_left_them():
    merged = skewed([60, 30, 10]).map(lambda sample: {**sample, "label": sample["label"] // 2})
    assert Counter(epoch(merged.balance(), 0, "label")) == {0: 50, 1: 50}


def test_a_declared_stage_spares_the_scan():
    calls = []
    skewed([6, 3]).map(lambda sample: calls.append(1) or sample, writes="id").balance()
    assert not calls


def test_labels_that_change_with_the_epoch_are_refused():
    noisy = skewed([50, 50]).map(lambda sample, rng: {**sample, "label": int(rng.integers(2))})
    with pytest.raises(fl.UsageError, match=r"changes the field 'label'.*before that stage"):
        noisy.balance()


def test_a_label_that_seldom_changes_is_caught_when_it_does():
    def seldom(sample, rng):
        return {**sample, "label": sample["label"] ^ (sample["id"] == 99 and rng.random() < 0.5)}

    with pytest.raises(fl.SampleError, match="changes the field 'label'"):
        epoch(skewed([50, 50]).map(seldom).balance(size=5000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "lable"}, "Did you mean 'label'.*Valid: id, label, x"),
        ({"weights": {0: 1, 5: 1}}, "class 5 has weight 1 but no samples"),
        ({"weights": {0: 1, 1: -1}}, "cannot be negative"),
        ({"weights": {0: 0}}, "all zero"),
        ({"weights": {0: float("nan")}}, "finite"),
        ({"weights": "squrt"}, "Did you mean 'sqrt'"),
        ({"by": "x"}, "has no classes"),
        ({"size": 0}, "size must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(fl.UsageError, match=message):
        skewed([3, 2], x=np.linspace(0, 1, 5)).balance(**options)


def test_weights_go_by_their_index_where_they_have_one():
    class Series(list):
        def items(self):
            return zip([2, 1, 0], self, strict=True)

    assert Counter(epoch(numbered(90).balance(weights=Series([2, 1, 0])), 0, "label")) == {
        2: 60,
        1: 30,
    }


def test_a_list_of_weights_covers_every_class():
    assert Counter(epoch(numbered(90).balance(weights=[0, 1, 2]), 0, "label")) == {1: 30, 2: 60}
    with pytest.raises(fl.UsageError, match="there is a class 2"):
        numbered(90).balance(weights=[1, 2])
