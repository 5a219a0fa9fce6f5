"""The manual's examples run, its links lead somewhere, and it names all that users can name."""

import re
from pathlib import Path

import pytest

import feedline as fl
from feedline.cli.main import app
from feedline.contract import hooks
from feedline.contract.hooks import KINDS
from feedline.contract.registry import registry
from tests.support import ROOT
from tests.support.geodata import zion_as_delivered
from tests.support.pages import BLOCK, run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_examples_run(page, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = data / "text" / "wikitext-2"
    files = {
        "photos": data / "imagefolder",
        "tiles": data / "landcover" / "naip_1m",
        "mnist": data / "webdataset",
        "questions.jsonl": data / "tabular" / "gsm8k_test.jsonl",
    }
    for name, target in (
        files | {"train.txt": texts / "test.txt", "valid.txt": texts / "valid.txt"}
    ).items():
        Path(name).symlink_to(target)
    if page.stem == "landcover":
        zion_as_delivered(data, tmp_path)
    if page.stem == "detection":
        Path("coco").mkdir()
        for file in (data / "coco" / "boxes").iterdir():
            Path("coco", "annotations.json" if file.suffix == ".json" else file.name).symlink_to(
                file
            )
    monkeypatch.syspath_prepend(tmp_path)
    run_page(page)


def test_every_registered_and_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [entry.name for kind in KINDS for entry in registry().entries(kind)]
    names += [name for name in fl.__all__ if name != "__version__"]
    names += [name for kind in (fl.Pipeline, fl.Stream) for name in dir(kind) if name[0] != "_"]
    names += [name for name in dir(hooks) if name.startswith("feedline_")]
    names += [c.name or c.callback.__name__.replace("_", "-") for c in app.registered_commands]
    assert [name for name in names if not re.search(rf"[`.]{name}[`( \n]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    text = page.read_text()
    assert page.name == "README.md" or str(page.relative_to(ROOT)) in PAGES[0].read_text()
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((\S+?)\)", text)):
        target = page.parent / path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [each.lower().replace(" ", "-") for each in headings]
    assert all(
        (ROOT / path).exists() for path in re.findall(r"(?:examples|feedline)/[\w/.]*\w", text)
    )
