"""A crop that decodes its own pictures gives what it gives on decoded ones."""

import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline.pipelines.nodes.transform import unfused
from feedline.plugins.codecs import images, picture_reading
from feedline.plugins.stages.geometry import crop_kernels, pictures
from tests.support import assert_same, ranks, seeded, whole
from tests.support.mutations import saved
from tests.support.tars import make

pytestmark = pytest.mark.kernels

NORMALIZE = "normalize", {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.1], "scale": 1 / 255}
CHAINS = [
    [("resize", {"size": 20})],
    [("resize", {"size": (70, 9)}), ("flip", {})],
    [("resize", {"size": 36}), ("center_crop", {"size": 33}), NORMALIZE],
    [("resize", {"size": 20}), ("flip", {}), ("random_crop", {"size": 7}), ("flip", {})],
    [("resize", {"size": (9, 9)}), ("dihedral", {}), NORMALIZE],
    [("center_crop", {"size": (11, 17)})],
    [("center_crop", {"size": 12}), ("dihedral", {})],
    [("random_crop", {"size": 15}), ("flip", {}), NORMALIZE],
    [("random_resized_crop", {"size": 40}), ("flip", {}), NORMALIZE],
    [("random_resized_crop", {"size": (5, 8), "scale": (0.01, 0.1)})],
]


def picture(height, width, seed=0):
    """Smooth, with sharp edges in it."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    smooth = np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    smooth[height // 3 : height // 2, width // 4 : width // 2] = (255, 0, 30)
    return Image.fromarray(smooth)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def assorted_files():
    options = [{"subsampling": each} for each in range(3)] + [turned(n) for n in range(2, 9)]
    options += [{"progressive": True}, {"restart_marker_blocks": 3}]
    files = [saved(picture(131 + n, 75 - n, n), "JPEG", **each) for n, each in enumerate(options)]
    files += [saved(picture(90, 64).convert(mode), "JPEG") for mode in ("L", "CMYK")]
    return [*files, files[0] + b"a trailer", saved(picture(50, 41))]


def encoded(files, **others):
    rows = [fl.Encoded("png" if file[1:4] == b"PNG" else "jpg", file, "RGB") for file in files]
    return fl.source("arrays", data={"image": rows, **others})


def chained(pipeline, chain, **first):
    for name, arguments in chain:
        pipeline, first = pipeline.apply(name, **arguments, **first), {}
    return pipeline


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    files, folder = assorted_files(), tmp_path_factory.mktemp("files")
    sizes = [images.decode_image(file).shape[1:] for file in files]
    masks = [np.arange(h * w, dtype=np.int32).reshape(h, w) for h, w in sizes]
    (folder / "pictures" / "a").mkdir(parents=True)
    for number, file in enumerate([*files, saved(picture(40, 40), "BMP")]):
        (folder / "pictures" / "a" / f"{number:02d}.jpg").write_bytes(file)
    foreign = make(folder / "a.tar", {f"{n}.image.jpeg": file for n, file in enumerate(files)})
    in_memory = encoded(files, mask=masks)
    own = in_memory.write(folder / "own", 5)
    alike = in_memory.apply("resize", size=(48, 40))
    return {
        "in memory": in_memory,
        "own set": own,
        "folder": fl.source("image_folder", path=folder / "pictures"),
        "foreign": fl.open(foreign),
        "mix": fl.mix([own.shuffle(), in_memory.cache()])
        .apply("rename", image="a")
        .apply("rename", a="image"),
        "from arrays": alike.write(folder / "jpg", codecs={"image": "jpg"}),
        "png": alike.write(folder / "png", codecs={"image": "png"}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: "+".join(name for name, _ in chain))
def test_equal_to_separate_stages_on_decoded_pictures(sources, chain):
    for source in sources.values():
        positions = np.arange(2 * len(source))
        expected = unfused(chained(source.map(dict), chain)._node).read(positions)
        assert_same(chained(source, chain).read(positions), expected)


@seeded
@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 2), st.booleans(), st.data())
def test_a_crop_of_a_file_is_a_slice_of_its_picture(height, width, subsampling, progressive, data):
    noise = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    file = saved(Image.fromarray(noise), "JPEG", subsampling=subsampling, progressive=progressive)
    size = data.draw(st.integers(1, height)), data.draw(st.integers(1, width))
    top, left = round((height - size[0]) / 2), round((width - size[1]) / 2)
    expected = simplejpeg.decode_jpeg(file)[top : top + size[0], left : left + size[1]]
    found = encoded([file]).apply("center_crop", size=size)[0]["image"]
    assert_same(found, expected.transpose(2, 0, 1))


@pytest.fixture
def without_libjpeg(monkeypatch):
    monkeypatch.setattr(pictures, "_sound_library", lambda dtype: None)


@pytest.fixture
def decoded_sizes(monkeypatch, without_libjpeg):
    sizes, decode = [], simplejpeg.decode_jpeg

    def noting(*arguments, **options):
        sizes.append((pixels := decode(*arguments, **options)).shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", noting)
    return sizes


def test_nothing_is_done_to_the_whole_picture(decoded_sizes, monkeypatch):
    monkeypatch.setattr(picture_reading, "channels_first", None)
    monkeypatch.setattr(crop_kernels, "move", None)
    monkeypatch.setattr(crop_kernels, "scale", None)
    files = encoded([saved(picture(400, 100), "JPEG")])
    chained(files, [("center_crop", {"size": 40}), ("flip", {}), NORMALIZE])[0]
    assert decoded_sizes == [(220 + 16, 100)]
    chained(files, CHAINS[-2])[0]
    assert len(decoded_sizes) == 2


def test_a_stage_that_looks_at_the_picture_first_does_not_decode_it_twice(decoded_sizes):
    files = encoded([saved(picture(40, 40), "JPEG")])
    files.map(lambda s: s | {"n": s["image"].size}, writes="n").apply("resize", size=8)[0]
    files.redraw(lambda sample: True).apply("resize", size=8)[0]
    assert len(decoded_sizes) == 2


@pytest.mark.parametrize(
    ("size", "scaled"), [(50, (51, 101)), (51, (101, 201)), (200, (201, 402)), (201, (401, 803))]
)
def test_a_draft_is_never_below_the_result(size, scaled, decoded_sizes):
    encoded([saved(picture(401, 803), "JPEG")]).apply("resize", size=size, draft=True)[0]
    assert decoded_sizes == [scaled]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_draft_shows_the_same_place(orientation):
    """A ramp's value is its position, so a shift by one pixel of the file would show."""
    y, x = np.mgrid[:121, :123] * 2
    ramps = Image.fromarray(np.stack([y, x, y * 0 + 99], axis=-1).astype(np.uint8))
    files = encoded([saved(ramps, "JPEG", quality=100, subsampling=0, **turned(orientation))] * 40)
    crop = {"size": 12, "scale": (0.3, 0.8)}
    exact, draft = (
        whole(files.apply("random_resized_crop", **crop, draft=d)) for d in (False, True)
    )
    difference = (draft["image"].astype(int) - exact["image"])[:, :2, 1:-1, 1:-1]
    assert 0 < np.abs(difference).max() <= 3
    assert np.abs(difference.mean(axis=(0, 2, 3))).max() < 0.6


def test_a_draft_keeps_the_promise_and_the_masks(sources, tmp_path):
    chain = [("random_resized_crop", {"size": 8}), ("flip", {})]
    drafted, exact = (chained(sources["own set"], chain, draft=d) for d in (True, False))
    expected = whole(drafted)
    assert_same(expected["mask"], whole(exact)["mask"])
    assert not np.array_equal(expected["image"], whole(exact)["image"])
    assert_same(whole(drafted.write(tmp_path)), expected)
    assert_same(
        whole(drafted.repeat(1).apply("select", fields="image"))["image"], expected["image"]
    )
    for rank, loader in enumerate(ranks(drafted, 2, 1, workers=2)):
        assert_same(np.concatenate([b["image"] for b in loader]), expected["image"][rank::2])


def test_real_photos_agree_with_pillow(data):
    paths = [*sorted((data / "imagefolder").glob("*/*.jpg"))[::8], data / "coco/boxes/terrain1.jpg"]
    files = [path.read_bytes() for path in paths]
    found = whole(encoded(files).apply("resize", size=(100, 120)))["image"]
    for ours, file in zip(found, files, strict=True):
        theirs = Image.open(io.BytesIO(file)).convert("RGB").resize((120, 100), Image.BILINEAR)
        assert np.abs(ours.transpose(1, 2, 0).astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("chain", [CHAINS[0], CHAINS[5], CHAINS[-2]])
def test_a_file_that_is_cut_short_is_its_sources_failure(chain):
    sound = saved(picture(300, 60), "JPEG")
    pipeline = chained(encoded([sound, sound[:-40], sound]), chain)
    with pytest.raises(fl.SampleError, match="source 'arrays'.*sample 1.*truncated"):
        whole(pipeline)
    with pytest.warns(UserWarning, match="Skipped"):
        (batch,) = pipeline.loader(3, on_error="skip")
    assert batch["__valid__"].tolist() == [True, False, True]


def test_mistakes_are_named_as_for_decoded_pictures():
    file = saved(picture(30, 20), "JPEG")
    with pytest.raises(
        fl.SampleError, match="center_crop.*sample 0.*larger than its image of 30×20"
    ):
        encoded([file]).apply("center_crop", size=25).apply("flip")[0]
    with pytest.raises(fl.SampleError, match="'mask' is \\(3, 3\\) and 'image' is \\(30, 20\\)"):
        encoded([file], mask=np.zeros((1, 3, 3))).apply("resize", size=8)[0]
    with pytest.raises(fl.UsageError, match="would leave 'label' behind"):
        encoded([file], label=np.zeros((1, 30, 20))).apply("resize", size=8)[0]


def test_a_users_decoder_is_not_passed_over(tmp_path):
    encoded([saved(picture(30, 20), "JPEG")]).write(tmp_path)
    shards = fl.open(tmp_path, decode={"jpg": lambda data: np.full((1, 9, 9), 7, np.uint8)})
    assert_same(shards.apply("resize", size=2)[0]["image"], np.full((1, 2, 2), 7, np.uint8))


class Tiles:
    """An outside codec whose parts can be decoded by themselves."""

    thread_safe = True
    shape = 3, 20, 30
    pixels = np.arange(20 * 30 * 3).astype(np.uint8).reshape(20, 30, 3)
    missing_rows = 0

    def encode(self, value):
        return b"tiles"

    def decode(self, data):
        return np.zeros(self.shape, np.uint8)

    def feedline_open_picture(self, data):
        return self

    def region(self, box, most_reduction):
        top, left, height, width = box
        return (
            self.pixels[top : top + height - self.missing_rows, left : left + width],
            top,
            left,
            1,
        )


def test_an_outside_codec_decodes_just_the_crop(plugin, monkeypatch):
    plugin(codecs={"tiles": Tiles})
    cropped = fl.source([{"image": fl.Encoded("tiles", b"")}]).apply("center_crop", size=10)
    assert_same(cropped[0]["image"], Tiles.pixels[5:15, 10:20].transpose(2, 0, 1))
    monkeypatch.setattr(Tiles, "missing_rows", 1)
    with pytest.raises(fl.SampleError, match="does not hold"):
        cropped[0]
