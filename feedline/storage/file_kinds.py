"""Saying what a file is when it was given to the wrong reader, and which call reads it."""

import re
from typing import NamedTuple

from feedline.storage.compressed import plain_suffix

#: How many of a file's first bytes tell.
TELLING_BYTES = 512
_TABLE = "fl.source('table', path=...)"
_AS_TABLE = f"Read it with {_TABLE}."


class Kind(NamedTuple):
    name: str
    #: A regular expression for its first bytes. Empty if only its suffixes tell.
    signature: bytes
    suffixes: tuple[str, ...]
    remedy: str


TAR = Kind("a tar", rb"(?s).{257}ustar", (".tar", ".tgz"), "Read it with fl.open(...).")
PARQUET = Kind("a Parquet file", rb"PAR1", (".parquet", ".parq", ".pq"), _AS_TABLE)
ARROW = Kind(
    "an Arrow file",
    rb"(?s)ARROW1|\xff{4}..\0\0\x10\0\0\0",
    (".arrow", ".arrows", ".feather", ".ipc"),
    _AS_TABLE,
)
DELIMITED = Kind("a CSV or TSV file", b"", (".csv", ".tsv", ".tab", ".psv"), _AS_TABLE)
JSON = Kind("a JSON file", b"", (".jsonl", ".ndjson", ".json"), _AS_TABLE)
NPY = Kind(
    "a NumPy file", rb"\x93NUMPY", (".npy", ".npz"), "Read it with fl.source('arrays', path=...)."
)
TEXT = Kind(
    "a text file", b"", (".txt",), f"Read it with fl.source('word_position', ...) or {_TABLE}."
)
_OTHERS = (
    Kind(
        "a picture",
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]",
        (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"),
        "Read folders of pictures with fl.source('image_folder', path=...), and GeoTIFFs with "
        "fl.source('landcover', images=...).",
    ),
    Kind("a spreadsheet", b"", (".xlsx", ".xls", ".ods"), f"Save it as CSV, for {_TABLE}."),
    Kind("a recipe", b"", (".toml",), "Read it with fl.load(...)."),
    TEXT,
    Kind("a zip file", rb"PK\x03\x04", (".zip",), "Unpack it first."),
)
_KINDS = (TAR, PARQUET, ARROW, DELIMITED, JSON, NPY, *_OTHERS)


def kind_of(name: str, start: bytes = b"") -> Kind | None:
    """By its first bytes if they tell, else by its name. Some formats are zip files inside."""
    named = next((kind for kind in _KINDS if plain_suffix(name) in kind.suffixes), None)
    signed = (kind for kind in _KINDS if kind.signature and re.match(kind.signature, start))
    found = next(signed, named)
    is_packaging = start.startswith(b"PK") and plain_suffix(name) in (".npz", ".xlsx", ".ods")
    return named if is_packaging else found


def wrong_kind(shown: str, start: bytes, wanted: Kind) -> str | None:
    """The message for a file that is known to be of another kind."""
    kind = kind_of(shown, start)
    if kind is None or kind == wanted:
        return None
    return f"{shown} is {kind.name}, not {wanted.name}. {kind.remedy}"


def advice_for(names: list[str]) -> str:
    """For a folder that holds none of the files that were looked for."""
    found = next(((name, kind) for name in names if (kind := kind_of(name))), None)
    return "" if found is None else f" Its {found[0]} is {found[1].name}. {found[1].remedy}"
