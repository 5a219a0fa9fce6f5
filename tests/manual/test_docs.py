"""The manual's examples run, its links lead somewhere, and it names all that users can name.

The examples of the released manual run too, since users' programs follow them.
"""

import re
from pathlib import Path

import pytest

import feedline as fl
from feedline.cli.main import app
from feedline.contract import hooks
from feedline.contract.hooks import KINDS
from feedline.contract.registry import registry
from tests.support import ROOT, python
from tests.support.geodata import zion_as_delivered
from tests.support.media import for_the_guides
from tests.support.pages import Exemption, faults_of, manual_in, run_page, still_to_run
from tests.support.tars import crawl

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

CURRENT = manual_in(ROOT)
RELEASED = manual_in(ROOT / "tests" / "stored" / "4abc4dd" / "manual")
#: Only for a break that users gain from, and whose upgrade step is in the changelog.
EXEMPTIONS = [
    Exemption(
        "docs/guides/language-models.md",
        1,
        "`pack` that would cut a document whose `labels` or mask hide a prompt",
        instead="""
def rows_of(part):
    rows = part.pack(["input_ids", "is_answer"], 1024, too_long="cut")
    return rows.apply("causal_labels", mask="is_answer")


train, valid = rows_of(parts["train"]).shuffle(), rows_of(parts["valid"])
""",
    )
]

EXAMPLES = [pytest.param(page, blocks, id=page) for page, blocks in CURRENT.items()] + [
    pytest.param(page, blocks, id=f"{page} of 4abc4dd")
    for page, blocks in still_to_run(RELEASED, CURRENT, EXEMPTIONS).items()
]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(("page", "blocks"), EXAMPLES)
def test_examples_run(page, blocks, data, tmp_path, monkeypatch, silent):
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
    if Path(page).stem == "landcover":
        zion_as_delivered(data, tmp_path)
    if Path(page).stem in ("speech", "video", "volumes", "aspect-ratios"):
        for_the_guides(Path("photos"))
    if Path(page).stem == "crawls":
        crawl(Path("crawl"), 4, 25, is_broken=lambda number: number % 50 == 7)
    if Path(page).stem == "detection":
        Path("coco").mkdir()
        for file in (data / "coco" / "boxes").iterdir():
            Path("coco", "annotations.json" if file.suffix == ".json" else file.name).symlink_to(
                file
            )
    monkeypatch.syspath_prepend(tmp_path)
    run_page(page, blocks)


@pytest.mark.slow
def test_a_warning_would_fail_an_example_in_any_process(silent):
    code = "import feedline as fl\n"
    code += "fl.source('svrt').map(dict, seed_globals=True).loader(1, workers=2)"
    done = python("-c", code, check=False)
    assert done.returncode
    assert "FeedlineWarning" in done.stderr
    with pytest.raises(fl.FeedlineWarning):
        exec(code)


def test_the_changelog_explains_every_exemption():
    changelog = (ROOT / "CHANGELOG.md").read_text() if EXEMPTIONS else ""
    assert faults_of(EXEMPTIONS, RELEASED, changelog) == []


@pytest.mark.parametrize(
    ("exemption", "fault"),
    [
        (Exemption("README.md", 1, "Splits follow origins"), None),
        (Exemption("README.md", 1, "Splits are gone"), "does not say"),
        (Exemption("README.md", 1, " "), "does not say"),
        (Exemption("README.md", 2, "Splits"), "has no block 2"),
        (Exemption("docs/unreleased.md", 0, "Splits"), "has no block 0"),
    ],
)
def test_an_exemption_needs_a_released_block_and_an_explanation(exemption, fault):
    faults = faults_of([exemption], RELEASED, "## 0.2\n\nSplits follow\norigins.\n")
    assert [fault in each for each in faults] == ([True] if fault else [])


def python_page(*codes):
    return {"page.md": [("python", code) for code in codes]}


@pytest.mark.parametrize(
    ("current", "covered"),
    [
        (python_page("a", "b"), True),
        (python_page("a", "b", "c"), True),
        (python_page("c", "a", "b"), False),
        (python_page("b", "a"), False),
        (python_page("a", "c"), False),
        (python_page("a"), False),
        ({"renamed.md": python_page("a", "b")["page.md"]}, False),
    ],
)
def test_a_released_page_runs_unless_the_current_one_starts_with_its_blocks(current, covered):
    released = python_page("a", "b")
    assert still_to_run(released, current, []) == ({} if covered else released)


def test_an_exemption_spares_its_own_block_only():
    released = python_page("a", "b", "c") | {"other.md": [("sh", "a")]}
    exemptions = [Exemption("page.md", 0, "why"), Exemption("page.md", 1, "why", instead="B")]
    assert still_to_run(released, {}, exemptions) == released | python_page("B", "c")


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
