"""Running the code of the manual, and of the manual as it was released, in the current folder."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from feedline.cli.main import app

BLOCK = re.compile(r"```(python|toml|sh)\n(.*?)```", re.DOTALL)
#: A block that starts so is a file for the reader to save.
FILE = re.compile(r"# (\S+\.(?:py|toml))\n")


class Exemption(NamedTuple):
    """A block of a released manual that no longer runs, and where users are told why."""

    page: str
    #: Counted from 0 in the stored page.
    block: int
    #: A heading or phrase of ``CHANGELOG.md``.
    explained_by: str
    #: The block after the changelog's upgrade step, if later blocks need what it defines.
    instead: str = ""


def manual_in(folder):
    """The ``(language, code)`` blocks of each page that has any, by the page's path."""
    pages = [folder / "README.md", *sorted((folder / "docs").rglob("*.md"))]
    found = {str(page.relative_to(folder)): BLOCK.findall(page.read_text()) for page in pages}
    return {page: blocks for page, blocks in found.items() if blocks}


def faults_of(exemptions, released, changelog):
    faults = []
    for page, block, phrase, _ in exemptions:
        if block not in range(len(released.get(page, []))):
            faults.append(f"the released manual has no block {block} in {page}")
        # A phrase may be wrapped at any of its spaces.
        if not phrase.strip() or " ".join(phrase.split()) not in " ".join(changelog.split()):
            faults.append(f"CHANGELOG.md does not say {phrase!r}")
    return faults


def still_to_run(released, current, exemptions):
    """The released pages, less their exempt blocks, that running the current ones does not cover.

    A block depends on those before it and on the files that its page's name is given, and on
    nothing else. So a page is covered if the current one of that name starts with the same blocks.
    """
    replaced = {(each.page, each.block): each.instead for each in exemptions}
    pages = {}
    for page, blocks in released.items():
        kept = [(lang, replaced.get((page, n), code)) for n, (lang, code) in enumerate(blocks)]
        kept = [(language, code) for language, code in kept if code]
        if kept != current.get(page, [])[: len(kept)]:
            pages[page] = kept
    return pages


def run_page(page, blocks):
    names = {"__name__": "page"}
    for language, code in blocks:
        if file := FILE.match(code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        for program, words in re.findall(r"^(feedline|torchrun) (.*)", code, re.MULTILINE):
            run_command(program, shlex.split(words))


def run_command(program, words):
    if program == "torchrun":
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *words], check=True)
    elif "--plugin" in words:  # It would stay registered in this process.
        subprocess.run([sys.executable, "-m", "feedline", *words], check=True)
    else:
        assert not app(words, standalone_mode=False)
