"""Every geometric stage moves every field by its kind."""

import pickle
import warnings

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from feedline.pipelines.nodes.transform import unfused
from feedline.sheets import BOX_COLOUR, POINT_COLOUR
from feedline.testing import check_stage
from tests.support import assert_same, feedline, whole

pytestmark = pytest.mark.kernels

TARGET = {"boxes": "boxes", "masks": "mask", "points": "keypoints", "labels": "per_box"}
KINDS = {"later": "image", "xywh": "boxes_xywh", "target": TARGET}


def painted(count, side=48, seed=0):
    """Each of up to three squares is alone in its band."""
    rng = np.random.default_rng(seed)
    image, corners = np.zeros((3, side, side), np.uint8), rng.integers(0, side - 12, (count, 2))
    for band, (x, y) in enumerate(corners):
        image[band, y : y + 12, x : x + 12] = 255
    target = {
        "boxes": np.hstack([corners, corners + 12]),
        "masks": image[:count] > 0,
        "points": np.hstack([corners + 5.5, np.full((count, 1), 2)])[:, None],
        "labels": np.arange(count),
        "size": [side, side],
    }
    xywh = np.hstack([corners, np.full((count, 2), 12)]).astype(np.float32)
    return {"image": image, "later": image.copy(), "xywh": xywh, "target": target}


def objects(sides=(48, 48, 48, 48, 48, 48)):
    samples = [painted(number % 4, side, number) for number, side in enumerate(sides)]
    return fl.source(samples).with_meta(kinds=KINDS)


STAGES = {
    "flip": {},
    "dihedral": {},
    "center_crop": {"size": 32},
    "random_crop": {"size": 32},
    "random_crop, padded": {"size": 40, "padding": 8},
    "resize": {"size": 60},
    "resize, cubic": {"size": 44, "interpolation": "bicubic"},
    "random_resized_crop": {"size": 48, "scale": (0.3, 1), "ratio": (0.9, 1.1)},
    "affine": {"degrees": 180, "translate": 0.3, "scale": (0.9, 1.3), "shear": 10, "shear_y": 10},
    "affine, nearest": {"degrees": 40, "interpolation": "nearest"},
}


def through(pipeline, names, seed=0):
    for name in names:
        pipeline = pipeline.apply(name.partition(",")[0], seed=seed, **STAGES[name])
    return pipeline


def assert_in_place(sample):
    target, (height, width) = sample["target"], sample["image"].shape[1:]
    assert target["masks"].shape == (len(target["labels"]), height, width)
    bare = np.setdiff1d(range(3), target["labels"])
    assert (sample["later"][bare] > 200).sum() <= 4
    parts = (target[name] for name in ("labels", "boxes", "masks", "points"))
    for band, (left, top, right, bottom), mask, ((x, y, visible),) in zip(*parts, strict=True):
        ys, xs = np.nonzero(sample["later"][band] > 127)
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
        assert ((left - 2 < xs) & (xs < right + 1) & (top - 2 < ys) & (ys < bottom + 1)).all()
        assert (
            mask[sample["later"][band] > 250].sum() >= 0.9 * (sample["later"][band] > 250).sum() - 2
        )
        assert (sample["later"][band][mask] > 0).sum() >= 0.9 * mask.sum() - 2
        if visible:
            around = sample["later"][
                band, max(round(y) - 1, 0) : round(y) + 2, max(round(x) - 1, 0) : round(x) + 2
            ]
            assert around.max() > 60


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(sorted(STAGES)), min_size=1, max_size=4),
    st.integers(0, 99),
    st.booleans(),
)
def test_a_painted_object_stays_in_its_box_under_its_mask_and_on_its_point(names, seed, is_ragged):
    chain = through(objects((48, 56, 48, 64, 48, 48) if is_ragged else (48,) * 6), names, seed)
    samples = list(chain)
    for number, sample in enumerate(samples):
        assert_in_place(sample)
        assert_same(sample["image"], sample["later"])
        assert_same(sample, chain[number])
        corners = np.hstack([sample["xywh"][:, :2], sample["xywh"][:, :2] + sample["xywh"][:, 2:]])
        np.testing.assert_allclose(corners, sample["target"]["boxes"], atol=1e-3)
    node = chain.apply("normalize", mean=9, std=3).apply("erase", value="random")._node
    assert_same(node.read(np.arange(6)), unfused(node).read(np.arange(6)))


@pytest.mark.parametrize(
    ("name", "arguments"), [("rand_augment", {"magnitude": 20}), ("trivial_augment", {})]
)
def test_policies_move_objects_too(name, arguments):
    source = objects().repeat(30)
    changed = list(source.apply(name, **arguments))
    for sample in changed:
        assert_in_place(sample)
    moved = [
        not np.array_equal(a["later"], b["later"]) for a, b in zip(source, changed, strict=True)
    ]
    assert 0.15 < np.mean(moved) < 0.7


def test_files_and_shards_give_what_arrays_give(tmp_path):
    source = objects((48, 56, 48, 64))
    stored = source.write(tmp_path / "set", codecs={"image": "jpg"})
    for names in (["random_resized_crop", "flip"], ["random_crop", "flip"], ["affine"]):
        ours, theirs = (whole(through(each, names)) for each in (stored, stored.cache()))
        assert_same(ours, theirs)
        for sample in pickle.loads(cloudpickle.dumps(through(stored, names))):
            assert_in_place(sample)
    only_labels = through(stored, ["random_crop"])
    assert_same(
        whole(only_labels.apply("select", fields="target"))["target"], whole(only_labels)["target"]
    )


AFFINE = {"angle": 25.0, "translate": [0, 0], "scale": 1.2, "shear": [10.0, -5.0]}
SAME_AFFINE = {"degrees": (25, 25), "scale": (1.2, 1.2), "shear": (10, 10), "shear_y": (-5, -5)}


@pytest.mark.parametrize(
    ("name", "arguments", "theirs"),
    [
        ("flip", {"p": 1}, tv.horizontal_flip),
        ("center_crop", {"size": (30, 40)}, lambda value: tv.center_crop(value, [30, 40])),
        ("resize", {"size": (25, 90)}, lambda value: tv.resize(value, [25, 90])),
        ("affine", SAME_AFFINE, lambda value: tv.affine(value, **AFFINE)),
    ],
)
def test_boxes_equal_torchvisions(name, arguments, theirs):
    boxes = np.float32([[10, 12, 30, 20], [2, 22, 40, 49], [20.5, 0, 60, 31]])
    source = fl.source([{"image": np.zeros((3, 50, 60), "u1"), "boxes": boxes}])
    ours = source.with_meta(kinds={"boxes": "boxes"}).apply(name, **arguments)[0]["boxes"]
    wrapped = tv_tensors.BoundingBoxes(boxes.copy(), format="XYXY", canvas_size=(50, 60))
    np.testing.assert_allclose(ours, theirs(wrapped), atol=1e-3)


@pytest.fixture(scope="module")
def photo(data):
    pixels = np.asarray(Image.open(data / "coco" / "keypoints" / "000000000785.jpg").reduce(3))
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_affine_equals_torchvisions(interpolation, photo):
    ours = fl.source([{"image": photo}]).apply("affine", **SAME_AFFINE, interpolation=interpolation)
    if interpolation == "bicubic":  # Which torchvision's affine does not offer for tensors.
        height, width = photo.shape[1:]
        places = tv.affine(
            torch.from_numpy(np.mgrid[:height, :width][::-1] + 1.0),
            **AFFINE,
            interpolation=InterpolationMode.BILINEAR,
        )
        grid = ((places - 0.5) / torch.tensor([width, height])[:, None, None] * 2 - 1).permute(
            1, 2, 0
        )
        theirs = torch.nn.functional.grid_sample(
            torch.from_numpy(photo).double()[None], grid[None], "bicubic", align_corners=False
        )
        difference = (ours[0]["image"] - theirs[0].clamp(0, 255).numpy())[:, 40:-40, 60:-60]
    else:
        theirs = tv.affine(
            torch.from_numpy(photo), **AFFINE, interpolation=InterpolationMode(interpolation)
        )
        difference = ours[0]["image"].astype(int) - theirs.numpy()
    assert (np.abs(difference) > 1).mean() <= (0.001 if interpolation == "nearest" else 0)


@pytest.mark.parametrize("size", [(50, 70), (300, 200)])
def test_bicubic_resizing_equals_torchvisions(size, photo):
    ours = fl.source([{"image": photo}]).apply("resize", size=size, interpolation="bicubic")[0]
    theirs = tv.resize(torch.from_numpy(photo).float(), size, InterpolationMode.BICUBIC)
    assert np.abs(ours["image"] - theirs.clamp(0, 255).numpy()).max() <= 0.51


def test_mirroring_exchanges_pairs_and_a_crop_hides_points():
    points = np.float32([[50, 5, 2], [10, 5, 2], [30, 8, 1], [0, 0, 0]])
    source = fl.source([{"image": np.zeros((20, 100), "u1"), "keypoints": points}])
    source = source.with_meta(kinds={"keypoints": "keypoints"}, keypoint_pairs=[[1, 2]])
    mirrored = source.apply("flip", p=1)
    assert mirrored[0]["keypoints"].tolist() == [[49, 5, 2], [69, 8, 1], [89, 5, 2], [0, 0, 0]]
    assert_same(mirrored.apply("flip", p=1)[0]["keypoints"], points)
    assert source.apply("center_crop", size=(20, 50))[0]["keypoints"][:3].tolist() == [
        [25, 5, 2],
        [-15, 5, 0],
        [5, 8, 1],
    ]
    turned = source.apply("affine", degrees=(180, 180))[0]["keypoints"]
    np.testing.assert_allclose(turned[1], [89, 14, 2], atol=1e-4)


def test_emptied_boxes_take_their_fields_along():
    boxes = [[0, 0, 4, 4], [8, 8, 30, 12], [0, 0, 0, 0]]
    target = {"boxes": boxes, "names": ["gone", "cut", "padding"], "id": [1, 2, 3]}
    rows = [target, {"boxes": [], "names": [], "id": [4], "masks": []}]
    rows[0]["masks"] = np.ones((3, 20, 20), "u1")
    kinds = {"target": {"boxes": "boxes", "names": "per_box", "id": "fixed", "masks": "mask"}}
    source = fl.source([{"image": np.zeros((20, 20), "u1"), "target": each} for each in rows])
    first, second = (
        s["target"] for s in source.with_meta(kinds=kinds).apply("center_crop", size=10)
    )
    assert_same(first["boxes"], np.float32([[3, 3, 10, 7], [0, 0, 0, 0]]))
    assert (first["names"], first["id"]) == (["cut", "padding"], [1, 2, 3])
    assert [t["masks"].shape for t in (first, second)] == [(2, 10, 10), (0, 10, 10)]
    assert second["boxes"].shape == (0, 4)


@pytest.mark.parametrize("name", ["random_resized_crop", "random_crop", "multiview"])
def test_an_empty_stack_that_is_named_in_masks(name):
    rows = [
        {"image": np.zeros((3, 16, 16), "u1"), "m": np.zeros((n, 16, 16), "u1")} for n in (2, 0)
    ]
    assert [s["m"].shape[-3:] for s in fl.source(rows).apply(name, size=8, masks="m")] == [
        (2, 8, 8),
        (0, 8, 8),
    ]


@pytest.mark.parametrize("is_stored", [False, True])
def test_undeclared_fields_get_one_refusal_whose_remedy_works(is_stored, tmp_path):
    samples = [painted(n, seed=n) for n in (2, 3, 0, 1)]
    source = fl.source(
        [{"image": s["image"], "seg": s["later"][0], "target": s["target"]} for s in samples]
    )
    source = source.write(tmp_path / "set", codecs={"image": "jpg"}) if is_stored else source
    names = ["random_crop", "flip", "affine"]
    with pytest.raises(fl.UsageError, match="behind") as refusal:
        list(through(source, names[:2]).loader(4, workers=0, on_error="skip"))
    kinds = eval(str(refusal.value).partition("with_meta(kinds=")[2].removesuffix(")."))
    assert kinds == {
        "seg": "mask",
        "target": {"boxes": "boxes", "masks": "mask", "points": "keypoints", "labels": "per_box"},
    }
    source = source.with_meta(keypoint_pairs=[])
    with warnings.catch_warnings(action="error", category=UserWarning):
        whole(through(source.with_meta(kinds=kinds), names))
        whole(through(source.with_meta(kinds={"seg": "fixed", "target": "fixed"}), names))


def test_kinds_follow_renaming_and_selecting():
    source = (
        objects().apply("rename", target="objects").apply("select", fields=["image", "objects"])
    )
    assert source.meta["kinds"] == {"objects": TARGET}
    assert_same(whole(source.apply("flip"))["objects"], whole(objects().apply("flip"))["target"])
    fixed = fl.source([{"image": np.eye(2), "mask": np.eye(2)}]).with_meta(kinds={"mask": "fixed"})
    assert_same(fixed.apply("flip", p=1)[0]["mask"], np.eye(2))


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ({"kinds": {"xywh": "box"}}, "Did you mean 'boxes'"),
        ({"kinds": {"target.boxes": "boxes"}}, "inside a dict are declared as"),
        ({"kinds": {"target": {"bboxes": "boxes"}}}, "'target.bboxes', which this sample lacks"),
        ({"kinds": {"later": "boxes"}}, "numbers of N×4"),
        ({"kinds": {"xywh": "per_box"}}, "no boxes are declared beside it"),
        ({"kinds": {"target": TARGET | {"size": "per_box"}}}, "an entry for each of the 3 boxes"),
        ({"kinds": {"xywh": "image"}}, "cannot move together"),
        ({"kinds": {"image": "boxes"}}, "declares as boxes"),
        ({"kinds": KINDS, "keypoint_pairs": [[0, 1]]}, "names point 1"),
        ({"kinds": KINDS, "keypoint_pairs": [1, 2]}, "must list pairs"),
    ],
)
def test_bad_kinds(meta, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.source([painted(3)]).with_meta(**meta).apply("flip", p=1)[0]


def zoom_out(margin: int = 8):
    def maps(keys, height, width):
        lefts = (keys % np.uint64(margin + 1)).astype(float)
        return [[[1, 0, left], [0, 1, margin]] for left in lefts], (height + margin, width + margin)

    return fl.geometric(maps, thread_safe=True)


def test_a_plugin_gets_kinds_and_fusion_from_its_maps(plugin):
    check_stage(zoom_out, objects())
    plugin(stages={"zoom_out": zoom_out})
    moved = objects().apply("zoom_out")
    for sample in moved:
        assert_in_place(sample)
        assert sample["image"].shape == (3, 56, 56)
    fused = through(moved, ["random_crop", "dihedral"]).apply("normalize", mean=1, std=2)._node
    assert fused.fusion.stage_count == 4
    assert_same(fused.read(np.arange(6)), unfused(fused).read(np.arange(6)))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.eye(3)[None], (4, 4)), "N×2×3 maps"),
        (np.eye(2, 3)[None], "N×2×3 maps"),
        ((np.eye(2, 3)[None], (4.5, 4)), "whole pixels"),
        ((np.zeros((1, 2, 3)), (4, 4)), "flattens the picture"),
    ],
)
def test_bad_maps(result, message, plugin):
    plugin(stages={"bad": lambda: fl.geometric(lambda *_: result)})
    with pytest.raises(fl.SampleError, match=message):
        objects().apply("bad")[0]


def test_a_preview_draws_boxes_and_keypoints(tmp_path):
    sample = {
        "image": np.full((3, 64, 64), 9, "u1"),
        "target": {"boxes": [[8, 16, 40, 32]], "points": [[[4, 50]]]},
    }
    kinds = {"target": {"boxes": "boxes", "points": "keypoints"}}
    fl.source([sample]).with_meta(kinds=kinds).write(tmp_path / "set")
    feedline("preview", tmp_path / "set", "-o", tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    corner, box, point = (
        np.argwhere((sheet == c).all(axis=2)) for c in (9, BOX_COLOUR, POINT_COLOUR)
    )
    corner = corner.min(axis=0)
    assert [*(box.min(axis=0) - corner), *(box.max(axis=0) - corner)] == [32, 16, 63, 79]
    np.testing.assert_allclose(point.mean(axis=0) - corner, [100.5, 8.5], atol=1)


def test_torchvisions_boxes_must_be_declared_in_their_own_format():
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(9, 9))
    source = fl.source([{"image": np.zeros((9, 9), "u1"), "target": {"boxes": boxes}}])
    right, wrong = (
        source.with_meta(kinds={"target": {"boxes": k}}) for k in ("boxes_xywh", "boxes")
    )
    assert right.apply("flip", p=1)[0]["target"]["boxes"].tolist() == [[5, 2, 3, 4]]
    with pytest.raises(fl.SampleError, match="in the format XYWH"):
        wrong.apply("flip")[0]


def one_object(**fields):
    sample = {"image": np.zeros((3, 32, 32), "u1"), "boxes": np.float32([[2, 4, 10, 12]])}
    return fl.source([sample | fields]).with_meta(kinds={"boxes": "boxes"})


def test_what_would_leave_boxes_wrong_is_refused():
    with pytest.raises(fl.SampleError, match="add it with apply"):
        one_object().map_batch(zoom_out())[0]
    with pytest.raises(fl.UsageError, match="reflecting would show objects again"):
        one_object().apply("random_crop", size=32, padding=4, padding_mode="reflect")
    with pytest.raises(fl.SampleError, match="ends before it begins.*'boxes_xywh'"):
        one_object(boxes=[[20, 20, 5, 5]]).apply("flip")[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"boxes": [[0.1, 0.2, 0.5, 0.6]]}, "between 0 and 1"),
        ({"objects": [{"bbox": [2, 4, 8, 8]}]}, "To move 'objects'"),
        ({"segmentation": [[[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7, 8]]]}, "draw polygons"),
    ],
)
def test_annotations_in_other_forms_are_refused(fields, message):
    with pytest.raises(fl.UsageError, match=message):
        one_object(**fields).apply("flip")[0]


def test_mirrored_keypoints_need_a_word_on_their_pairs():
    source = one_object(joints=np.ones((2, 2))).with_meta(
        kinds={"joints": "keypoints", "boxes": "boxes"}
    )
    with pytest.raises(fl.UsageError, match="keypoint_pairs"):
        source.apply("flip", p=1)[0]
    with warnings.catch_warnings(action="error", category=UserWarning):
        source.with_meta(keypoint_pairs=[]).apply("flip", p=1)[0]


def test_a_stack_that_is_named_in_masks_goes_with_its_boxes():
    cropped = one_object(m=np.ones((1, 32, 32), "u1")).apply("center_crop", size=4, masks="m")[0]
    assert (cropped["boxes"].shape, cropped["m"].shape) == ((0, 4), (0, 4, 4))


def test_a_sources_own_meta_of_these_names_is_left_alone():
    source = fl.source([{"image": np.eye(2), "label": 0}]).with_meta(kinds=["cat"], legends="none")
    assert_same(source.balance().apply("flip", p=1)[0]["image"], np.eye(2)[:, ::-1])
