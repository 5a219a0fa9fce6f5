"""Finding files by path, folder, glob or list."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from feedline.core.errors import UsageError

_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini"}


def is_litter(name: str) -> bool:
    """Hidden files, and what file managers and archivers leave behind."""
    return name.startswith(".") or name in _LITTER


def files_below(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(f for f in folders if not is_litter(f))
        if real not in seen:
            wanted = (name for name in names if name.lower().endswith(suffixes))
            found += [Path(parent, name) for name in wanted if not is_litter(name)]
        seen.add(real)
    return sorted(found)


def find_files(given: Path | Sequence[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """A list keeps its order; a glob, or a folder's files with these suffixes, come sorted."""
    if not isinstance(given, str | os.PathLike):
        return [file for each in given for file in find_files(each, suffixes)]
    path = Path(given).expanduser()
    if path.is_dir():
        files = files_below(path, suffixes)
    elif path.exists():
        files = [path]
    elif not glob.has_magic(str(path)):
        raise UsageError(f"{path} does not exist. Check the path.")
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = sorted(file for file in matches if not file.is_dir() and not is_litter(file.name))
    if not files:
        kinds = f" that end in {' or '.join(suffixes)}" if path.is_dir() else ""
        raise UsageError(f"there are no files{kinds} at {path}. Check the path.")
    return [file.absolute() for file in files]


def file_stamp(path: Path) -> str:
    """Changes whenever the file does, even if a copying tool has put its time back."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
