"""From the suffixes of a foreign tar's members to types and field names."""

INTEGER_SUFFIXES = ("cls", "cls2", "id", "index", "inx")
_COMPRESSIONS = ("gz", "zst")


def extension_of(suffix: str) -> str:
    """``npy.gz`` of ``seg.npy.gz``: the type, and any compression after it."""
    parts = suffix.split(".")
    return ".".join(parts[-2:] if parts[-1] in _COMPRESSIONS else parts[-1:])


def stem_of(suffix: str) -> str:
    """``seg`` of ``seg.png``, and ``txt`` of ``txt.gz``."""
    extension = extension_of(suffix)
    return suffix.removesuffix(extension).rstrip(".") or extension.partition(".")[0]


def field_names(suffixes: set[str], shared_stems: set[str]) -> dict[str, str]:
    """A field is named by its stem, unless some sample has two members with that stem."""
    return {
        suffix: suffix if stem_of(suffix) in shared_stems else stem_of(suffix)
        for suffix in suffixes
    }
