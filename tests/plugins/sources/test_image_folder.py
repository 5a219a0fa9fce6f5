import numpy as np
import pytest
from PIL import Image, ImageOps

import feedline as fl
from tests.support import assert_same, epoch, whole


def picture(mode="RGB"):
    rows, columns = np.mgrid[:24, :40]
    pixels = np.stack([rows * 10, columns * 6, rows * columns // 4], axis=-1).astype(np.uint8)
    return Image.fromarray(pixels).convert(mode)


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or picture()).save(path, **options)
    return path


def as_pillow_shows(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB")).transpose(2, 0, 1)


def assert_reads_right(file, folder):
    source = fl.source("image_folder", path=file.parents[1])
    for pipeline in (source, source.write(folder)):
        image = pipeline[0]["image"]
        assert image.dtype == np.uint8
        np.testing.assert_allclose(image.astype(int), as_pillow_shows(file), atol=2)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.JPG", "RGB"),
        ("a.jpeg", "L"),
        ("a.jpg", "CMYK"),
        ("a.PNG", "P"),
        ("a.png", "RGBA"),
        ("a.png", "LA"),
        ("a.png", "1"),
        ("a.gif", "P"),
        ("a.bmp", "RGB"),
        ("ä b.webp", "RGB"),
        ("deeper/a.tif", "CMYK"),
    ],
)
def test_every_kind_of_file_is_rgb(name, mode, tmp_path):
    file = put(tmp_path / "in" / "cat" / name, picture(mode))
    source = fl.source("image_folder", path=tmp_path / "in")
    for pipeline in (source, source.write(tmp_path / "out")):
        assert_same(pipeline[0]["image"], as_pillow_shows(file))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_exif_rotation(name, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_reads_right(put(tmp_path / "in" / "cat" / name, exif=exif), tmp_path / "out")


def test_a_png_that_is_named_jpg(tmp_path):
    assert_reads_right(put(tmp_path / "in" / "cat" / "a.jpg", format="PNG"), tmp_path / "out")


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    put(tmp_path / "cat" / "a.png", Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)))
    assert (
        fl.source("image_folder", path=tmp_path, as_rgb=True)[0]["image"].tolist()
        == [[[0, 128, 255]]] * 3
    )


def test_stray_files_are_passed_over(tmp_path):
    put(tmp_path / "cat" / "a.jpg")
    put(tmp_path / ".ipynb_checkpoints" / "a.jpg")
    for name in (".DS_Store", "cat/.DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "README.txt"):
        (tmp_path / name).write_bytes(b"junk")
    source = fl.source("image_folder", path=tmp_path)
    assert (len(source), source.meta) == (1, {"class_to_idx": {"cat": 0}})


def test_splits_share_one_mapping(tmp_path):
    for name in ("train/cat", "train/dog", "val/dog", "test/ant"):
        put(tmp_path / name / "a.png")
    with pytest.raises(fl.UsageError, match=r"only folder.*classes=\['ant', 'cat', 'dog'\]"):
        fl.source("image_folder", path=tmp_path, split="train")
    put(tmp_path / "test/dog/a.png")
    for split, labels in {"train": [1, 2], "valid": [2], "test": [0, 2]}.items():
        source = fl.source("image_folder", path=tmp_path, split=split)
        assert epoch(source, 0, "label") == labels
        assert source.meta["class_to_idx"] == {"ant": 0, "cat": 1, "dog": 2}
    with pytest.raises(fl.UsageError, match="holds splits.*split='train'"):
        fl.source("image_folder", path=tmp_path)


def test_a_broken_file_is_named(tmp_path):
    file = put(tmp_path / "in" / "cat" / "cut.jpg")
    file.write_bytes(file.read_bytes()[:-60])
    source = fl.source("image_folder", path=tmp_path / "in")
    for use in (whole, lambda pipeline: pipeline.write(tmp_path / "out")):
        with pytest.raises(fl.SampleError, match=r"cut\.jpg"):
            use(source)


def test_a_folder_without_classes(tmp_path):
    put(tmp_path / "a.jpg")
    with pytest.raises(fl.UsageError, match="<class>/<picture>"):
        fl.source("image_folder", path=tmp_path)


def test_real_photos_and_weights_by_name(data):
    source = fl.source("image_folder", path=data / "imagefolder")
    files = sorted((data / "imagefolder").glob("*/*.jpg"))
    for sample, file in zip(source, files, strict=True):
        assert sample["label"] == source.meta["class_to_idx"][file.parent.name]
        assert_same(sample["image"], as_pillow_shows(file))
    assert set(source.balance(weights={"hat": 1}).column("label")) == {1}


@pytest.mark.parametrize("per_shard", [None, 50])
def test_files_and_pixels_in_one_set_both_come_back_unchanged(per_shard, tmp_path):
    (tmp_path / "in" / "cat").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(40):
        grey = Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8))
        grey.save(tmp_path / "in" / "cat" / f"{number}.{'png' if number % 2 else 'jpg'}")
    files = fl.source("image_folder", path=tmp_path / "in")
    both = fl.concat([files, files.apply("flip")])
    assert_same(whole(both.write(tmp_path / "set", per_shard)), whole(both))
    with pytest.raises(fl.FeedlineError, match="read as RGB"):
        both.write(tmp_path / "other", per_shard, codecs={"image": "png"})


def test_a_set_of_files_joins_a_set_of_encoded_pixels(tmp_path):
    (tmp_path / "in" / "cat").mkdir(parents=True)
    Image.new("L", (8, 8), 9).save(tmp_path / "in" / "cat" / "a.png")
    files = fl.source("image_folder", path=tmp_path / "in")
    pixels = files.apply("flip").write(tmp_path / "pixels", codecs={"image": "png"})
    both = fl.concat([files.write(tmp_path / "files"), pixels])
    assert_same(whole(both.write(tmp_path / "both")), whole(both))
