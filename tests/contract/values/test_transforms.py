"""torchvision's transforms do to our samples what they do to its own types."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline as fl
from tests.support import assert_same, whole

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 20), np.uint8)
FLIP = v2.RandomHorizontalFlip(p=1)
needs_a_later_torchvision = pytest.mark.skipif(
    not hasattr(tv_tensors, "KeyPoints"),
    reason="this torchvision has no keypoints, and takes each mask for one of instances",
)


class Detection(torch.utils.data.Dataset):
    def __init__(self, name="image"):
        self.name = name

    def __len__(self):
        return 2

    def __getitem__(self, index):
        image = torch.zeros(3, 8, 8, dtype=torch.uint8)
        image[:, :2, :3] = 255
        boxes = tv_tensors.BoundingBoxes([[0, 0, 3, 2]], format="XYXY", canvas_size=(8, 8))
        fields = {self.name: tv_tensors.Image(image), "target": {"boxes": boxes}}
        return fields | ({"mask": tv_tensors.Mask(image[0])} if self.name == "image" else {})


def marked(count=24):
    """A bright patch, with its mask and its box, and a small box in the corner."""
    image = np.zeros((3, 32, 40), np.uint8)
    image[:, 10:22, 14:30] = 255
    boxes = np.float32([[14, 10, 30, 22], [0, 0, 3, 3]])
    sample = {"image": image, "mask": image[0] // 255, "boxes": boxes, "classes": np.array([7, 8])}
    kinds = {"mask": "mask", "boxes": "boxes", "classes": "per_box", "camera": "fixed"}
    return fl.source([sample | {"camera": np.eye(3)}] * count).with_meta(kinds=kinds)


def box_around(plane):
    rows, columns = np.nonzero(np.asarray(plane))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("library", [v1, v2])
def test_masks_and_boxes_move_with_the_picture(library):
    steps = [library.RandomCrop(28), library.RandomHorizontalFlip(), library.RandomVerticalFlip()]
    samples = list(marked().map(library.Compose(steps)))
    for sample in samples:
        assert box_around(sample["image"][0]) == box_around(sample["mask"]) == [*sample["boxes"][0]]
        assert_same(sample["camera"], np.eye(3))
    assert len({tuple(sample["boxes"][0]) for sample in samples}) > 12


@needs_a_later_torchvision
def test_what_goes_with_a_box_is_dropped_with_it():
    sample = marked().map(v2.Compose([v2.CenterCrop(20), v2.SanitizeBoundingBoxes()]))[0]
    assert (sample["boxes"].tolist(), sample["classes"].tolist()) == ([[4, 4, 20, 16]], [7])


@needs_a_later_torchvision
def test_keypoints_change_sides_as_in_our_own_flip():
    sample = {"image": PIXELS, "joints": np.float32([[[2, 3, 2], [9, 4, 1]]])}
    people = fl.source([sample]).with_meta(kinds={"joints": "keypoints"})
    with pytest.raises(fl.UsageError, match="keypoint_pairs"):
        people.map(FLIP)[0]
    people = people.with_meta(keypoint_pairs=[[0, 1]])
    assert_same(people.map(FLIP)[0], people.apply("flip", p=1)[0])


@pytest.mark.parametrize("flip", [FLIP, v1.RandomHorizontalFlip(p=1)])
def test_an_undeclared_field_is_not_left_behind(flip):
    with pytest.raises(fl.UsageError, match="'depth'"):
        fl.source([{"image": PIXELS, "depth": PIXELS[0]}]).map(flip)[0]


def test_a_classic_chain_gives_what_it_gives_for_pillows_image():
    steps = [v1.Resize(8), v1.CenterCrop(8), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)]
    expected = v1.Compose(steps)(Image.fromarray(PIXELS.transpose(1, 2, 0)))
    found = fl.source([{"image": PIXELS, "label": 3}]).map(v1.Compose(steps))[0]
    assert_same(found, {"image": expected, "label": 3})


def test_torchvisions_own_types_keep_their_meaning():
    expected = FLIP(Detection()[0])
    (batch,) = fl.source(Detection()).cache().map(FLIP).loader(2)
    assert_same(batch["image"][0], expected["image"])
    assert_same(batch["mask"][0], expected["mask"])
    assert_same(batch["target"][0]["boxes"], expected["target"]["boxes"])
    assert batch["target"][0]["boxes"].canvas_size == (8, 8)
    assert_same(fl.source(Detection("photo")).map(FLIP)[0]["photo"], expected["image"])


def test_inside_a_function_it_works_on_a_lone_picture():
    flipped = fl.source([{"image": PIXELS}] * 2).map(lambda s: {"image": FLIP(s["image"])})
    assert_same(whole(flipped)["image"][1], PIXELS[..., ::-1])
    assert FLIP(PIXELS) is PIXELS, "outside a pipeline, torchvision is as it was"


@pytest.mark.parametrize(
    "function",
    [
        lambda s: FLIP(s),
        lambda s: dict(zip("ab", FLIP(torch.from_numpy(s["image"]), s["mask"]), strict=True)),
    ],
)
def test_inside_a_function_it_passes_over_no_array(function):
    with pytest.raises(fl.UsageError, match="passes over NumPy's arrays"):
        list(fl.source(Detection()).map(function).loader(2, on_error="skip"))


def test_a_function_that_wraps_the_picture_itself_is_left_in_peace():
    def flip(sample):
        return FLIP({"image": torch.from_numpy(sample["image"]), "target": sample["target"]})

    assert_same(fl.source(Detection()).map(flip)[0]["image"], FLIP(Detection()[0])["image"])


def test_a_transform_that_converts_arrays_itself_gets_them_as_they_are():
    last = np.stack([PIXELS.transpose(1, 2, 0)] * 2)
    transform = v2.Compose([v2.ToImage(), FLIP])
    for name, pictures in [("image", last), ("photo", last), ("image", np.stack([PIXELS] * 2))]:
        flipped = fl.source("arrays", data={name: pictures}).map(transform)[0][name]
        assert_same(flipped, PIXELS[..., ::-1])


def test_a_channels_last_picture_is_not_taken_for_channels_first():
    with pytest.raises(fl.UsageError, match="looks like H×W×C.*ToImage"):
        fl.source([{"image": PIXELS.transpose(1, 2, 0)}]).map(FLIP)[0]


def test_a_users_own_transform_gets_arrays():
    class Kind(v2.Transform):
        def forward(self, sample):
            return {"kind": type(sample["image"]).__name__}

    assert fl.source([{"image": PIXELS}]).map(v2.Compose([Kind()]))[0] == {"kind": "ndarray"}


@pytest.mark.parametrize(
    "steps",
    [
        [v2.ToImage(), FLIP, v2.Lambda(lambda value: value)],
        [v2.ToPILImage(), lambda sample: sample, FLIP, v2.ToImage()],
        [v2.ToImage(), v1.RandomHorizontalFlip(p=1)],
    ],
)
def test_steps_of_other_makes_leave_the_axes_alone(steps):
    assert_same(
        fl.source([{"image": PIXELS}]).map(v2.Compose(steps))[0]["image"], PIXELS[..., ::-1]
    )


def test_a_lambda_is_refused_beside_a_mask_if_it_moves_pixels():
    with pytest.raises(fl.FeedlineError, match="Lambda takes a picture alone"):
        marked().map(v1.Compose([v1.Lambda(v1.functional.hflip)]))[0]
    assert marked().map(v1.Compose([v1.Lambda(lambda x: x // 2)]))[0]["image"].max() == 127


def test_to_tensor_inside_a_function_never_turns_the_axes():
    pictures, convert = fl.source([{"image": PIXELS}]), v1.ToTensor()
    with pytest.raises(fl.UsageError, match="from .3, 16, 20. into .20, 3, 16.*to_pil"):
        pictures.map(lambda s: {"image": convert(s["image"])})[0]
    turned = pictures.map(lambda s: {"image": convert(s["image"].transpose(1, 2, 0))})
    assert turned[0]["image"].shape == PIXELS.shape
