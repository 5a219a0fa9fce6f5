import numpy as np
import pytest
from scipy import stats

import feedline as fl
from tests.support import assert_same, whole

pytestmark = pytest.mark.kernels


def gaussian(**arguments):
    return fl.source("gaussian", **arguments)


def test_values_are_independent_standard_normals():
    x = whole(gaussian(size=20_000, shape=33))["x"]
    assert x.dtype == np.float32
    assert stats.kstest(x.ravel(), "norm").pvalue > 1e-3
    assert (np.abs(x) > 3.5).mean() == pytest.approx(2 * stats.norm.sf(3.5), rel=0.2)
    assert np.abs(np.corrcoef(x.T) - np.eye(33)).max() < 0.035


def test_a_sample_depends_on_seed_and_index_alone():
    huge = gaussian(size=10**12, shape=(2, 3), seed=0)
    assert_same(
        huge.read([7, 10**12 - 1, 7])["x"][2], gaussian(size=8, shape=(2, 3), seed=0)[7]["x"]
    )
    assert not np.array_equal(huge[7]["x"], gaussian(shape=(2, 3), seed=1)[7]["x"])
    assert next(iter(huge.shuffle().loader(4)))["x"].shape == (4, 2, 3)


def test_class_weights_and_the_free_column():
    source = gaussian(size=20_000, shape=1, class_weights=[7, 0, 3])
    assert_same(source.column("label"), whole(source)["label"])
    np.testing.assert_allclose(np.bincount(source.column("label")), [14_000, 0, 6000], rtol=0.03)


@pytest.mark.parametrize(("classes", "shape"), [(2, 1), (2, 8), (10, 8), (10, 1), (30, 2)])
def test_separable_classes_lie_at_least_six_apart(classes, shape):
    batch = whole(gaussian(size=1000 * classes, shape=shape, classes=classes, kind="separable"))
    means = np.array([batch["x"][batch["label"] == c].mean(axis=0) for c in range(classes)])
    gaps = np.linalg.norm(means[:, None] - means, axis=-1)[np.triu_indices(classes, 1)]
    assert gaps.min() > 5.8
    if classes == 2:
        np.testing.assert_allclose(means, [[-3] * shape, [3] * shape], atol=0.15)


def test_unique_cycles_a_pool():
    pooled = gaussian(size=10, unique=3)
    assert_same(whole(pooled), gaussian(size=10).read(np.arange(10) % 3))
    assert_same(pooled.column("label"), whole(pooled)["label"])


@pytest.mark.parametrize("label_shape", [(), (4, 5)])
def test_one_hot_matches_the_label(label_shape):
    plain, hot = (
        whole(gaussian(size=50, classes=3, label_shape=label_shape, one_hot=one_hot))["label"]
        for one_hot in (False, True)
    )
    assert plain.shape == (50, *label_shape)
    assert_same(np.moveaxis(hot, 1, -1), np.eye(3, dtype=np.float32)[plain])


def test_dense_labels_are_separable_pixel_by_pixel():
    batch = whole(gaussian(size=50, shape=(3, 4, 5), label_shape=(4, 5), kind="separable"))
    assert ((batch["x"].mean(axis=1) > 0) == batch["label"]).all()


def test_as_image_and_dtype():
    batch = whole(gaussian(size=20, as_image=True))
    image = batch["image"]
    assert (list(batch), image.dtype, image.shape) == (["image", "label"], "uint8", (20, 3, 32, 32))
    assert (image.min(), image.max()) == (0, 255)
    assert gaussian(dtype="float16")[0]["x"].dtype == np.float16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "seperable"}, "'gaussian' or 'separable'"),
        ({"classes": 3, "class_weights": [1, 1]}, "2 entries for 3 classes"),
        ({"class_weights": [1, -1]}, "negative"),
        ({"dtype": "uint8"}, "as_image=True"),
        ({"shape": (3, 0)}, "cannot take shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fl.UsageError, match=message):
        gaussian(**arguments)
