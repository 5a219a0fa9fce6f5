"""Geometry leaves nothing behind, pads with no real class, and lets all else pass in silence."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import feedline as fl
from tests.support import assert_same, put, whole
from tests.support.picture_files import saved
from tests.support.tables import table

pytestmark = pytest.mark.usefixtures("silent")

H, W = 48, 64


def boxes(rng, count=None):
    corners = rng.uniform(0, 30, (count or rng.integers(1, 4), 2))
    return np.hstack([corners, corners + rng.uniform(4, 16, corners.shape)]).astype(np.float32)


def yolo(rng):
    centres = rng.uniform(0.3, 0.7, (2, 2))
    return np.hstack([[[0], [3]], centres, rng.uniform(0.1, 0.5, (2, 2))])


SPATIAL = {
    "points": lambda rng: boxes(rng)[:, :2],
    "a": lambda rng: boxes(rng, 3)[:, 2:],
    "b": boxes,
    "c": lambda rng: boxes(rng)[0],
    "d": lambda rng: boxes(rng)[0].astype(int),
    "e": lambda rng: np.c_[boxes(rng, 2), [7, 9]].tolist(),
    "f": lambda rng: np.dstack([boxes(rng, 4).reshape(2, 4, 2), np.full((2, 4), 2)]),
    "g": yolo,
    "heat": lambda rng: rng.random((5, H // 4, W // 4)),
    "flow": lambda rng: rng.random((H, W, 2)),
    "depth": lambda rng: rng.random((H, W)),
    "sharp": lambda rng: rng.random((3, 2 * H, 2 * W)),
    "file": lambda rng: fl.Encoded("png", saved(Image.new("L", (W, H)), "PNG")),
    "bbox_xyxy": lambda rng: [1, 1, 2, 2],
    "landmarks": lambda rng: rng.random(10),
    "xmin": lambda rng: 3,
    "objects": lambda rng: [{"name": "cat", "where": boxes(rng)[0]}],
    "typed": lambda rng: tv_tensors.BoundingBoxes(boxes(rng), format="XYXY", canvas_size=(H, W)),
}
HARMLESS = {
    "embedding": lambda rng: rng.normal(size=512),
    "small embedding": lambda rng: rng.normal(size=4),
    "codes": lambda rng: rng.random(4),
    "token embeddings": lambda rng: rng.normal(size=(7, 32)),
    "narrow embeddings": lambda rng: rng.normal(size=(9, 4)),
    "narrow fractions": lambda rng: rng.random((9, 4)),
    "cloud": lambda rng: rng.normal(size=(100, 3)),
    "label": lambda rng: rng.dirichlet(np.ones(4)),
    "one-hot rows": lambda rng: np.eye(4)[rng.integers(4, size=3)],
    "attributes": lambda rng: rng.integers(0, 2, 4),
    "input_ids": lambda rng: rng.integers(0, 60, rng.integers(3, 6)),
    "caption": lambda rng: "a box with points",
    "captions": lambda rng: ["one", "two"],
    "size": lambda rng: [H, W],
    "num_boxes": lambda rng: 3,
    "intrinsics": lambda rng: np.array([[50, 0, 32], [0, 50, 24], [0, 0, 1.0]]),
    "pose": lambda rng: np.vstack([rng.uniform(1, 9, (3, 4)), [0, 0, 0, 1]]),
    "mel": lambda rng: rng.random((20, 101)),
    "json": lambda rng: {"width": W, "height": H, "url": "a", "tags": [{"name": "cat"}]},
    "nothing": lambda rng: None,
    "features": lambda rng: np.float32([3, 0, 17, 30]),
    "image_sizes": lambda rng: [[H, W]],
    "offset_mapping": lambda rng: [[0, 3], [4, 9], [10, 12]],
    "key_points": lambda rng: ["a", "b"],
    "coords": lambda rng: rng.uniform(0, 40, 2),
    "joints": lambda rng: np.linspace(-2, 2, 6),
    "coarse": lambda rng: 3,
    "mask": lambda rng: np.ones(rng.integers(2, 9)),
}


def beside(name, make, form="array"):
    rng, pixels = np.random.default_rng(0), np.zeros((3, H, W), np.uint8)
    file = saved(Image.new("RGB", (W, H)), "PNG" if form == "png" else "JPEG")
    image = pixels if form == "array" else fl.Encoded(form, file)
    return fl.source([{"image": image, name: make(rng)} for _ in range(24)])


@pytest.mark.parametrize("form", ["array", "png", "jpg"])
@pytest.mark.parametrize("name", SPATIAL)
def test_what_belongs_to_the_picture_is_refused_until_it_has_a_kind(name, form):
    data = beside(name, SPATIAL[name], form)
    for batch_size in (1, 8):
        loader = data.apply("center_crop", size=16).loader(batch_size, workers=0, on_error="skip")
        with pytest.raises(fl.UsageError, match=f"would leave '{name}' behind.*kinds="):
            list(loader) if batch_size == 1 else next(iter(loader))
    assert (
        len(whole(data.with_meta(kinds={name: "fixed"}).apply("center_crop", size=16))[name]) == 24
    )


@pytest.mark.parametrize("name", HARMLESS)
def test_all_else_passes_in_silence(name):
    for batch_size in (1, 8):
        flipped = beside(name, HARMLESS[name]).apply("flip")
        assert len(list(flipped.loader(batch_size, workers=0))) == 24 // batch_size


def test_squares_beside_a_square_picture():
    def flipped(name, side):
        row = {"image": np.zeros((3, 64, 64), "u1"), name: np.ones((side, side))}
        return fl.source([row]).apply("flip")[0]

    for name, side in (("a", 50), ("token_embeddings", 64), ("attention_mask", 16)):
        assert flipped(name, side)[name].shape == (side, side)
    with pytest.raises(fl.UsageError, match="would leave 'a'"):
        flipped("a", 16)


@pytest.mark.parametrize(
    ("rows", "guess"),
    [
        ([[30, 20, 9, 9]], "boxes_xywh"),
        ([[9, 9, 30, 20]], "boxes"),
        ([[2, 30, 20, 40, 25]], "fixed"),
    ],
)
def test_the_guess_for_boxes(rows, guess):
    with pytest.raises(fl.UsageError, match=f"kinds={{'bbox': '{guess}'}}"):
        beside("bbox", lambda rng: rows).apply("flip")[0]


def test_a_field_that_is_empty_at_first():
    rows = [{"image": np.zeros((3, H, W)), "found": np.zeros((0, 4))}] * 20
    rows.append(rows[0] | {"found": np.float32([[2, 4, 20, 30]])})
    with pytest.raises(fl.UsageError, match="'found': 'boxes'"):
        list(fl.source(rows).apply("flip").loader(2, workers=0))


def test_a_write_and_a_stream_and_mixup_look_too(tmp_path):
    data = beside("depth", SPATIAL["depth"], "png").write(tmp_path / "set")
    with pytest.raises(fl.UsageError, match="would leave 'depth'"):
        data.apply("resize", size=8).write(tmp_path / "small")
    with pytest.raises(fl.UsageError, match="would leave 'depth'"):
        list(fl.stream(list(data)).apply("flip"))
    labelled = beside("b", boxes).map(lambda sample: sample | {"label": 0})
    with pytest.raises(fl.UsageError, match="would leave 'b'"):
        labelled.apply("mixup", classes=2)[0]
    assert data.apply("flip").apply("select", fields="image")[0]["image"].shape == (3, H, W)


def test_an_entry_for_each_box():
    def sample(count, **fields):
        image, found = np.zeros((3, H, W)), boxes(np.random.default_rng(0), count)
        return {"image": image, "boxes": found, "size": [H, W], **fields}

    def flipped(rows):
        return list(fl.source(rows).with_meta(kinds={"boxes": "boxes"}).apply("flip").loader(1))

    with pytest.raises(fl.UsageError, match="'names': 'per_box'"):
        flipped([sample(2, names=["cat", "dog"])])
    assert len(flipped([sample(2), sample(2), sample(3)])) == 3


def grid():
    values = np.arange(1, 17, dtype=np.uint8).reshape(4, 4)
    return fl.source([{"image": values[None], "mask": values, "other": values[None] + 0}])


def test_naming_a_mask_adds_to_the_usual_ones():
    flipped = grid().apply("flip", p=1, masks=["other"])[0]
    assert flipped["image"][0, 0, 0] == flipped["mask"][0, 0] == flipped["other"][0, 0, 0] == 4


def test_two_pictures_that_move_independently():
    apart = grid().with_meta(kinds={"image": "fixed", "other": "fixed"})
    with pytest.raises(fl.UsageError, match="would leave 'mask'"):
        apart.apply("flip", p=1, field="other", masks=[])[0]
    moved = apart.apply("flip", p=1).apply("select", fields=["image", "other"])
    moved = moved.apply("center_crop", size=2, field="other")[0]
    assert (moved["image"][0, 0, 0], moved["other"].tolist()) == (4, [[[6, 7], [10, 11]]])


def photo_table(folder, mask, rows=("a",), **columns):
    put(folder / "a.png", saved(Image.new("RGB", mask.shape[::-1]), "PNG"))
    put(folder / "a_y.png", saved(Image.fromarray(mask), "PNG"))
    path = put(folder / "a.csv", "id\n" + "".join(f"{row}\n" for row in rows))
    return table(path, files={"image": "{id}.png", "y": "{id}_y.png"}, **columns)


def test_the_masks_of_a_source_move_by_themselves(tmp_path):
    mask = np.eye(8, dtype=np.uint8)
    data = photo_table(tmp_path, mask, masks=["y"])
    for each in (data, data.write(tmp_path / "set")):
        assert_same(each.apply("flip", p=1)[0]["y"], mask[None, :, ::-1])
    with pytest.raises(fl.UsageError, match="would leave 'y'"):
        photo_table(tmp_path, mask).apply("flip")[0]


def one_plane(name, value, count):
    found = np.float32([[0, 0, 4, 4], [15, 15, 25, 25]])[:count]
    row = {"image": np.ones((3, 40, 40), "u1"), name: np.full((1, 40, 40), value, "u1")}
    return fl.source([row | {"boxes": found}]).with_meta(kinds={"boxes": "boxes", name: "mask"})


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize(("name", "value"), [("y", 2), ("seg", 1)])
def test_a_class_map_beside_boxes_is_no_objects_mask(name, value, count):
    data = one_plane(name, value, count)
    assert data.apply("center_crop", size=16)[0][name].shape == (1, 16, 16)
    padded = data.apply("random_crop", size=48, padding=4, mask_fill=9)[0][name]
    assert np.unique(padded).tolist() == [value, 9]


def test_one_objects_mask_goes_with_its_box_and_is_padded_with_zero():
    data = one_plane("y", 1, 1)
    assert data.apply("center_crop", size=16)[0]["y"].shape == (0, 16, 16)
    for stage in (
        {"name": "random_crop", "size": 48, "padding": 4},
        {"name": "affine", "degrees": (9, 9)},
    ):
        assert np.unique(data.apply(stage.pop("name"), **stage, mask_fill=9)[0]["y"]).tolist() == [
            0,
            1,
        ]


PADDING = [
    ("random_crop", {"size": 12, "padding": 2}),
    ("affine", {"degrees": (45, 45)}),
    ("rand_augment", {"num_ops": 12, "magnitude": 20}),
]


def masked(*values, dtype="uint8"):
    mask = np.resize(np.array(values, dtype), (8, 8))
    return fl.source([{"image": np.ones((3, 8, 8), "u1"), "mask": mask, "weight": np.ones((8, 8))}])


@pytest.mark.parametrize(("stage", "arguments"), PADDING)
@pytest.mark.parametrize(
    ("ignored", "dtype"), [(255, "uint8"), (255, "int64"), (-1, "int8"), (-100, "int64")]
)
def test_padding_is_no_class_where_a_value_is_ignored(ignored, dtype, stage, arguments):
    data = masked(1, 2, ignored, dtype=dtype)
    with pytest.raises(fl.UsageError, match=f"nodata={{'mask': {ignored}}}.*mask_fill=0"):
        data.apply(stage, **arguments)[0]
    known = data.with_meta(nodata={"mask": ignored}).apply(stage, **arguments)[0]
    assert_same(known, data.apply(stage, **arguments, mask_fill=ignored)[0])
    assert known["mask"].all()
    assert np.unique(known["weight"]).tolist() == [0, 1]


@pytest.mark.parametrize(("stage", "arguments"), PADDING)
@pytest.mark.parametrize("values", [(255,), (1, 2), (255, 240, 17)])
def test_masks_that_ignore_nothing_are_padded_with_zero(values, stage, arguments):
    assert masked(*values).apply(stage, **arguments)[0]["mask"].min() == 0


def test_stages_that_pad_nothing_need_no_value():
    data = (
        masked(1, 255).apply("flip").apply("random_crop", size=8, padding=2, padding_mode="reflect")
    )
    assert data.apply("resize", size=4)[0]["mask"].all()


def test_one_hot_masks_are_padded_with_zeros():
    data = masked(1, 255).with_meta(nodata={"mask": 255})
    hot = data.apply("one_hot", field="mask", classes=2, ignore=255, axis=0, dtype="uint8")
    assert hot.apply("random_crop", size=12, padding=2)[0]["mask"].max() == 1


def test_keypoints_as_fractions_and_a_sliver_in_the_first_pixel():
    row = {
        "image": np.zeros((3, 8, 8), "u1"),
        "p": np.float32([[0.5, 0.25]]),
        "b": np.float32([0, 0, 2.5, 2.5]),
    }
    with pytest.raises(fl.UsageError, match="'p' lie between 0 and 1"):
        fl.source([row]).with_meta(kinds={"p": "keypoints", "b": "boxes"}).apply("flip")[0]
    data = fl.source([row]).with_meta(kinds={"p": "fixed", "b": "boxes"})
    cropped = (
        data.apply("center_crop", size=4)
        .apply("resize", size=4)
        .apply("affine", scale=(1.01, 1.01))
    )
    assert 0 < cropped[0]["b"].max() < 1


def turned(box):
    tag, file = Image.Exif(), io.BytesIO()
    tag[0x0112] = 6
    Image.new("RGB", (48, 16)).save(file, "JPEG", exif=tag)
    row = {"image": fl.Encoded("jpg", file.getvalue()), "boxes": np.float32([box])}
    return fl.source([row]).with_meta(kinds={"boxes": "boxes"})


@pytest.mark.parametrize(
    ("stage", "arguments"), [("flip", {"p": 0}), ("resize", {"size": 16}), *PADDING[1:]]
)
def test_boxes_that_fit_only_the_picture_as_stored(stage, arguments):
    with pytest.raises(fl.UsageError, match="exif=False"):
        turned([10, 2, 46, 10]).apply(stage, **arguments)[0]
    assert turned([2, 10, 14, 46]).apply(stage, **arguments)[0]["image"].shape == (3, 48, 16)


def test_a_mask_that_fits_only_the_upright_photo(tmp_path):
    put(tmp_path / "a.jpg", turned([0, 0, 1, 1])._node.adapter.source[0]["image"].data)
    files = {"image": "{id}.jpg", "mask": "{id}.png"}
    put(tmp_path / "a.png", saved(Image.new("L", (16, 48)), "PNG"))
    assert table(put(tmp_path / "a.csv", "id\na\n"), files=files)[0]["mask"].shape == (1, 48, 16)
    put(tmp_path / "a.png", saved(Image.new("L", (48, 16)), "PNG"))
    with pytest.raises(fl.UsageError, match="exif=False"):
        table(tmp_path / "a.csv", files=files)[0]
    stored = table(tmp_path / "a.csv", files=files, exif=True).write(tmp_path / "set")
    assert stored[0]["image"].shape == (3, 48, 16)


@pytest.mark.parametrize("joined", [["boxes"], ["boxes", "labels"]])
def test_partners_bring_what_goes_with_their_boxes(joined, plugin):
    class Mosaic:
        feedline_partners = 1

        def __call__(self, batch, keys, partners):
            pairs = {n: zip(batch[n], partners[0][n], strict=True) for n in joined}
            return batch | {n: [np.concatenate(pair) for pair in each] for n, each in pairs.items()}

    plugin(stages={"mosaic": Mosaic})
    rows = [{"boxes": torch.ones(2, 4), "labels": np.arange(2)}] * 4
    data = fl.source(rows).with_meta(kinds={"boxes": "boxes", "labels": "per_box"}).apply("mosaic")
    if len(joined) == 1:
        with pytest.raises(fl.UsageError, match="'labels' another length than 'boxes'"):
            data[0]
    else:
        assert len(data[0]["labels"]) == 4
