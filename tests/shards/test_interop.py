"""Other people's readers get the same values from our shards."""

import io
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset
import wids

import feedline as fl
from tests.support import assert_same, whole

SIZE = 23


def columns():
    rng = np.random.default_rng(0)
    return {
        "x": rng.normal(size=(SIZE, 5, 40)).astype(np.float32),
        "label": rng.integers(-(2**62), 2**62, SIZE),
        "ragged": [np.arange(128 * index, dtype=np.uint16) for index in range(SIZE)],
        "caption": ["größe ✓ " * index for index in range(SIZE)],
        "note": [{"number": index, "tags": ["a", None]} for index in range(SIZE)],
        "blob": [rng.bytes(510 + index) for index in range(SIZE)],
    }


MEMBERS = ["x.npy", "label.cls", "ragged.npy", "caption.txt", "note.json", "blob.bin"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    fl.source("arrays", data=columns()).write(folder, 10)
    return folder


def tars(folder):
    return sorted(map(str, folder.glob("*.tar")))


def assert_samples(samples, name_of):
    assert len(samples) == SIZE
    for member, column in zip(MEMBERS, columns().values(), strict=True):
        assert_same([sample[name_of(member)] for sample in samples], list(column))


def test_we_read_back_what_we_wrote(folder):
    assert_same(whole(fl.open(folder)), columns())


def test_webdataset_with_its_stock_decoder(folder):
    samples = list(webdataset.WebDataset(tars(folder), shardshuffle=False).decode())
    assert [sample["__key__"] for sample in samples] == [f"{i:09d}" for i in range(SIZE)]
    assert_samples(samples, lambda member: member)


@pytest.mark.filterwarnings("ignore:String specifications")
def test_wids(folder, tmp_path):
    dataset = wids.ShardListDataset(str(folder / "index.json"), cache_dir=str(tmp_path))
    samples = [dataset[index] for index in range(len(dataset))]
    for sample in samples:
        sample[".blob.bin"] = sample[".blob.bin"].read()
    assert_samples(samples, lambda member: f".{member}")


def test_tarfile_would_write_the_same_bytes(folder):
    for path in tars(folder):
        copy = io.BytesIO()
        with (
            tarfile.open(path) as ours,
            tarfile.open(fileobj=copy, mode="w", format=tarfile.USTAR_FORMAT) as theirs,
        ):
            for member in ours:
                info = tarfile.TarInfo(member.name)
                info.size = member.size
                theirs.addfile(info, ours.extractfile(member))
        with open(path, "rb") as file:
            written = file.read()
        assert written.endswith(bytes(1024))
        assert written.rstrip(b"\0") == copy.getvalue().rstrip(b"\0")


def test_gnu_tar(folder, tmp_path):
    for path in tars(folder):
        done = subprocess.run(["tar", "-xmf", path, "-C", tmp_path], capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
    assert len(list(tmp_path.iterdir())) == SIZE * len(MEMBERS)
    for index in range(SIZE):
        assert_same(np.load(tmp_path / f"{index:09d}.x.npy"), columns()["x"][index])
        assert int((tmp_path / f"{index:09d}.label.cls").read_text()) == columns()["label"][index]


def test_photos_go_in_untouched(data, tmp_path):
    photos = fl.source("image_folder", path=data / "imagefolder")
    shards = photos.map(lambda s: {**s, "label": s["label"] + 1}, writes="label").write(tmp_path)
    files = sorted((data / "imagefolder").glob("*/*.jpg"))
    stored = webdataset.WebDataset(tars(tmp_path), shardshuffle=False).decode()
    assert [sample["image.jpg"] for sample in stored] == [file.read_bytes() for file in files]
    assert_same(whole(shards)["image"], whole(photos)["image"])
    assert shards.meta == photos.meta


def test_webdataset_decodes_gzip_and_png(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (2, 3, 5, 7), np.uint8)
    source = fl.source("arrays", data={"a": image, "b": image})
    source.write(tmp_path, codecs={"a": "npy.gz", "b": "png"})
    sample = next(iter(webdataset.WebDataset(tars(tmp_path), shardshuffle=False).decode("rgb8")))
    assert_same(sample["a.npy.gz"], image[0])
    assert_same(sample["b.png"], image[0].transpose(1, 2, 0))
