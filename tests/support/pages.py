"""Running the code of a page of the manual, in the current folder."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from feedline.cli.main import app

BLOCK = re.compile(r"```(python|toml|sh)\n(.*?)```", re.DOTALL)
#: A block that starts so is a file for the reader to save.
FILE = re.compile(r"# (\S+\.(?:py|toml))\n")


def run_page(page):
    names = {"__name__": "page"}
    for language, code in BLOCK.findall(Path(page).read_text()):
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
