"""Run an example, and kill its first rank right after the third checkpoint."""

import itertools
import os
import runpy
import signal
import sys

replace, saves = os.replace, itertools.count(1)


def replace_and_die(source, target):
    replace(source, target)
    if str(target).endswith(".pt") and next(saves) == 3:
        os.kill(os.getpid(), signal.SIGKILL)


os.replace = replace_and_die
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
