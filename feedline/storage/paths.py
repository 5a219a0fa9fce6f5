"""Finding files by path, folder, glob or list."""

import glob
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from feedline.core.errors import UsageError, warn
from feedline.storage.file_kinds import advice_for

#: What file managers, archivers and notebooks leave behind, beside hidden files.
STRAY_NAMES = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
    | {".AppleDouble", ".git", ".ipynb_checkpoints"}
)
# What GIS programs and Windows put beside a file.
_COMPANIONS = (".aux.xml", ".ovr", ".tif.msk", ".tfw", ":zone.identifier")
_OF_VOLUMES = ("lost+found", "System Volume Information")
_NAMED = 3
_NOTE = re.compile(
    r"((read_?me|licen[cs]e|copying|notice|citation|changelog|authors)(\W.*|_.*|s)?)"
    r"|(md5|sha\d+)sums(\.txt)?|.*\.md",
    re.IGNORECASE,
)
# Also as in fraudTest and testset.
_HELD_OUT = re.compile(
    r"((?<![a-zA-Z])|(?=[A-Z][a-z]))(?i:val|valid|validation|dev|test|testing|eval|holdout)"
    r"(?=(?i:set|data)?(?![a-zA-Z])|[A-Z][a-z])"
)
_SHARD_NUMBER = re.compile(r"\d+-of-\d+")


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in STRAY_NAMES or name.lower().endswith(_COMPANIONS)


def matched_stray(pattern: str, match: str) -> bool:
    """Whether a glob has found a stray file, at any depth below the folder that it spells out."""
    spelled = [*itertools.takewhile(lambda name: not glob.has_magic(name), pattern.split("/"))]
    return any(is_stray(name) and name != ".." for name in match.split("/")[len(spelled) :])


def held_out_name(path: Path) -> str | None:
    """The word by which its name or its folder's says that it is not for training."""
    found = _HELD_OUT.search(path.name) or _HELD_OUT.search(path.parent.name)
    return found[0] if found else None


def training_siblings(path: Path) -> list[Path]:
    """What lies beside a file or folder, with ``train`` in place of a word such as ``val``."""
    if not held_out_name(path):
        return []
    folders = _trained_beside(path.parent.parent, path.parent.name) or [path.parent]
    found = [each for folder in folders for each in _trained_beside(folder, path.name)]
    found = found or [folder / path.name for folder in folders if folder != path.parent]
    if not found and (word := _HELD_OUT.search(path.name)):  # As train.tsv to dev_matched.tsv
        plain = path.name[: word.end()] + "".join(path.suffixes)
        found = _trained_beside(path.parent, plain) if path.is_file() else []
    return [each for each in found if each.exists() and each.is_dir() == path.is_dir()]


def _trained_beside(folder: Path, name: str) -> list[Path]:
    if not (word := _HELD_OUT.search(name)) or not os.access(folder, os.R_OK | os.X_OK):
        return []
    before, after = (
        _SHARD_NUMBER.pattern.join(map(re.escape, _SHARD_NUMBER.split(each)))
        for each in (name[: word.start()], name[word.end() :])
    )
    pattern = re.compile(f"{before}train(ing)?{after}", re.IGNORECASE)
    return sorted(filter(lambda each: pattern.fullmatch(each.name), folder.glob("*")))


def warn_of_left_out(place: object, names: Sequence[object], wanted: str) -> None:
    if names := [name for name in names if not _NOTE.fullmatch(os.path.basename(str(name)))]:
        some = ", ".join(map(str, names[:_NAMED])) + (", ..." if len(names) > _NAMED else "")
        count = "1 file is" if len(names) == 1 else f"{len(names):,} files are"
        warn(f"{count} left out of {place}, as not {wanted}: {some}")


def files_below(folder: Path) -> list[Path]:
    """Sorted and without stray files, following links but not their loops."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(f for f in folders if not is_stray(f))
        if real not in seen:
            found += [Path(parent, name) for name in names if not is_stray(name)]
        seen.add(real)
    return sorted(found)


def _refuse_unreadable(error: OSError) -> None:
    """What is missing is for the caller to report. A volume's own folders hold no data."""
    is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    if not is_missing and os.path.basename(error.filename) not in _OF_VOLUMES:
        raise UsageError(
            f"the folder {error.filename} cannot be read ({error.strerror}), so its files would be "
            "left out. Get access to it, or move it elsewhere."
        ) from error


def files_matching(pattern: str) -> list[Path]:
    matches = glob.glob(pattern, recursive=True)
    wanted = (Path(match) for match in matches if not matched_stray(pattern, match))
    return sorted(path for path in wanted if not path.is_dir())


def find_files(given: Path | Sequence[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """A list keeps its order; a glob, or a folder's files with these suffixes, come sorted."""
    if not isinstance(given, str | os.PathLike):
        return [file for each in given for file in find_files(each, suffixes)]
    path = Path(given).expanduser()
    if path.is_dir():
        files = _with_suffixes(path, suffixes)
    elif path.exists():
        files = [path]
    elif not glob.has_magic(str(path)):
        raise UsageError(f"{path} does not exist. Check the path.")
    elif not (files := files_matching(str(path))):
        raise UsageError(f"there are no files at {path}. Check the path.")
    return [file.absolute() for file in files]


def _with_suffixes(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    every, kinds = files_below(folder), " or ".join(suffixes)
    others = [str(f.relative_to(folder)) for f in every if not f.name.lower().endswith(suffixes)]
    if len(others) == len(every):
        raise UsageError(
            f"there are no files that end in {kinds} at {folder}. Check the path."
            + advice_for(others)
        )
    warn_of_left_out(folder, others, f"ending in {kinds}")
    return [file for file in every if file.name.lower().endswith(suffixes)]


class FileTimes(NamedTuple):
    size: int
    written: int
    changed: int


def file_times(path: str | os.PathLike[str]) -> FileTimes | None:
    """None if it cannot be had, which is for whoever reads the file to report."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return FileTimes(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_stamp(path: Path) -> str:
    """Changes whenever the file does, even if a copying tool has put its time back."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
