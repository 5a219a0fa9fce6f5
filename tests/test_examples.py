import re

from tests.support import ROOT, feedline, python, torchrun

EXAMPLES = ROOT / "examples"


def test_photos_to_shards_to_two_ranks_and_a_resume_on_one(data, tmp_path):
    shards, script = tmp_path / "shards", EXAMPLES / "train_ddp.py"
    feedline("write", "image_folder", shards, f"path={data / 'imagefolder'}")
    options = ["--batch-size=12", "--checkpoint", tmp_path / "run.pt"]
    first = torchrun(2, script, shards, "--epochs=2", *options).stdout
    assert re.findall(r"steps by rank (\[.*?\])", first) == ["[6, 6]"] * 2
    for counts in re.findall(r"samples by class \[(.*?)\]", first):
        assert sorted(map(int, counts.split(","))) == [6] * 6 + [7] * 4
    assert "on 16 held-out samples" in first

    second = torchrun(1, script, shards, "--epochs=3", *options).stdout
    assert re.findall(r"Epoch (\d): steps by rank (\[.*?\])", second) == [("2", "[6]")]


def test_the_demo_learns(tmp_path):
    printed = python(EXAMPLES / "demo.py", cwd=tmp_path).stdout
    assert float(re.search(r"Accuracy: ([\d.]+)%", printed)[1]) > 90
