"""Mixing with partners that follow from the position."""

import numpy as np
import pytest
import scipy.stats
import torch
from torchvision.transforms import v2

import feedline as fl
from tests.support import assert_same, whole

pytestmark = pytest.mark.kernels


def constants(size, dtype="f4", side=12):
    """Each picture is filled with its own label."""
    image = np.arange(size)[:, None, None, None] * np.ones((1, 2, side, side))
    data = {"image": image.astype(dtype), "label": np.arange(size), "id": np.arange(size)}
    return fl.source("arrays", data=data).with_meta(classes=size)


@pytest.mark.parametrize("arguments", [{}, {"alpha": 0, "cutmix": 1}, {"cutmix": 1, "p": 0.5}])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_the_label_says_how_much_of_each_picture_there_is(arguments, is_shuffled):
    source = constants(150).shuffle() if is_shuffled else constants(150)
    batch = whole(source.apply("mixup", **arguments))
    assert (batch["label"].dtype, (batch["label"] > 0).sum(axis=1).max()) == ("float32", 2)
    np.testing.assert_allclose(batch["label"].sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(
        batch["image"].mean(axis=(1, 2, 3)), batch["label"] @ np.arange(150), 1e-5
    )
    if arguments.get("alpha") == 0:
        own = (batch["image"] == batch["id"][:, None, None, None]).mean(axis=(1, 2, 3))
        np.testing.assert_allclose(own, batch["label"][np.arange(150), batch["id"]], atol=1e-6)


@pytest.mark.parametrize("alpha", [0.2, 1, 8])
def test_shares_are_beta_distributed(alpha):
    batch = whole(constants(1500, side=1).apply("mixup", alpha=alpha))
    shares = batch["label"][np.arange(1500), batch["id"]].astype(float)
    assert scipy.stats.kstest(shares, "beta", (alpha, alpha)).statistic < 0.04


def test_boxes_are_distributed_as_torchvisions_and_p_is_kept():
    batch = whole(constants(1500, "u2", 40).apply("mixup", alpha=0, cutmix=1))
    torch.manual_seed(0)
    pair, cut = (torch.zeros(2, 1, 40, 40), torch.arange(2)), v2.CutMix(num_classes=2)
    theirs = [float(cut(*pair)[1][0, 0]) for _ in range(1500)]
    assert (
        scipy.stats.ks_2samp(batch["label"][np.arange(1500), batch["id"]], theirs).statistic < 0.06
    )
    sometimes = whole(constants(1500, side=1).apply("mixup", p=0.3))["label"]
    assert (sometimes.max(axis=1) < 1).mean() == pytest.approx(0.3, abs=0.04)


def test_smoothing_soft_labels_and_rounding():
    source = constants(10, "u1")
    plain, exact = (
        whole(each.apply("mixup")) for each in (source, source.apply("cast", dtype="f4"))
    )
    assert_same(plain["image"], np.floor(exact["image"] + 0.5).astype("u1"))
    smooth = whole(source.apply("mixup", smoothing=0.1))["label"]
    np.testing.assert_allclose(smooth, plain["label"] * 0.9 + 0.01, atol=1e-6)
    assert_same(whole(source.apply("one_hot", classes=10).apply("mixup")), plain)


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 64), (2, 32), (8, 16), (32, 2)])
def test_nothing_is_read_twice_in_the_usual_layouts(world_size, batch_size):
    read = []
    counted = constants(256).shuffle().map(lambda sample: read.append(sample["id"]) or sample)
    mixed = counted.apply("mixup")
    expected = whole(mixed)["image"]
    for rank in range(world_size):
        read.clear()
        batches = list(mixed.loader(batch_size, rank=rank, world_size=world_size, workers=0))
        assert read == torch.cat([batch["id"] for batch in batches]).tolist()
        assert_same(torch.cat([batch["image"] for batch in batches]), expected[rank::world_size])


@pytest.mark.parametrize("size", [1, 2, 3, 63, 64, 100])
def test_a_partner_is_another_sample_of_the_same_part(size):
    parts = constants(size + 9).split({"train": size, "valid": 9})
    own = set(parts["train"].column("id"))
    for part in (parts["train"], parts["train"].shuffle()):
        mixed = part.apply("mixup", alpha=8)
        labels = mixed.read(np.arange(3 * size))["label"]
        assert set(np.nonzero(labels)[1]) == own
        assert set((labels > 0).sum(axis=1)) == {min(size, 2)}
        assert size < 60 or not np.array_equal(labels[:size] > 0, labels[size : 2 * size] > 0)
    with pytest.raises(fl.UsageError, match="split.. follows stage 'mixup'"):
        constants(20).apply("mixup").split({"a": 0.5, "b": 0.5})


def test_a_bad_sample_is_skipped_wherever_it_is_needed():
    def fail(sample):
        assert sample["id"] != 5
        return sample

    mixed = constants(64).shuffle().map(fail).apply("mixup")
    with pytest.warns(UserWarning, match="Skipped"):
        small, large = (list(mixed.loader(size, on_error="skip")) for size in (8, 64))
    assert (~large[0]["__valid__"]).sum() == 2
    assert_same(torch.cat([batch["label"] for batch in small]), large[0]["label"])


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda s: s | {"mask": s["image"][0]}, {}, "'mask' would no longer fit"),
        (lambda s: s | {"image": s["image"][..., s["id"] :]}, {}, "one size first"),
        (lambda s: s | {"label": "cat"}, {}, "a whole number, or a row"),
        (lambda s: s, {"classes": 2}, "outside 0 to 1"),
        (lambda s: s, {"label": "id"}, "needs classes="),
        (lambda s: s, {"alpha": 0}, "would mix nothing"),
    ],
)
def test_what_cannot_be_mixed(change, arguments, message):
    with pytest.raises(fl.FeedlineError, match=message):
        whole(constants(4).map(change).apply("mixup", **arguments))


def test_boxes_and_streams_are_refused():
    with pytest.raises(fl.UsageError, match="'boxes' would no longer fit"):
        constants(4).with_meta(kinds={"boxes": "boxes"}).apply("mixup")
    with pytest.raises(fl.UsageError, match="which a stream does not have"):
        fl.stream([{"image": np.eye(2), "label": 0}]).apply("mixup", classes=2)


class Together:
    feedline_partners, feedline_partner_distance = 3, 2

    def __call__(self, batch, keys, partners):
        return batch | {"ids": np.stack([each["id"] for each in (batch, *partners)], axis=1)}


@pytest.mark.parametrize("size", [4, 21, 64])
def test_a_plugin_gets_distinct_partners_that_names_shows(size, plugin):
    plugin(stages={"together": Together})
    chains = [each.apply("together") for each in (constants(size), constants(size).shuffle())]
    for chain in chains:
        ids = whole(chain)["ids"]
        assert {len(set(row)) for row in ids.tolist()} == {4}
        assert_same(np.stack([chain[index]["ids"] for index in range(size)]), ids)
        assert all(f"sample {number} " in chain.names([1])[0] for number in ids[1])
