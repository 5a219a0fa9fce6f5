"""Measuring a piece of code in a process of its own."""

import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any


def own_bytes(pid: int | str = "self") -> int:
    """Anonymous memory. Mapped files belong to the page cache, which the system can take back."""
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """What a module's function returns in a new process, and that process's peak of own memory."""
    call = f"{function.__name__}(*json.loads(sys.argv[1]))"
    code = f"import json, sys; from {function.__module__} import {function.__name__}; "
    command = [sys.executable, "-c", f"{code}print(json.dumps({call}))"]
    process = subprocess.Popen([*command, json.dumps(arguments, default=os.fspath)], stdout=-1)
    peak, pause = 0, threading.Event()
    while process.poll() is None:
        peak = max(peak, own_bytes(process.pid))
        pause.wait(0.01)
    if process.returncode:
        raise RuntimeError(f"{function.__name__} failed")
    return json.loads(process.communicate()[0]), peak


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"
