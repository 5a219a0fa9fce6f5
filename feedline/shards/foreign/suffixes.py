"""From the suffixes of a foreign tar's members to types and field names."""

from collections.abc import Mapping

INTEGER_SUFFIXES = ("cls", "cls2", "id", "index", "inx")
_COMPRESSIONS = ("gz", "zst")


def extension_of(suffix: str) -> str:
    """``npy.gz`` of ``seg.npy.gz``: the type, and any compression after it."""
    parts = suffix.split(".")
    return ".".join(parts[-2:] if parts[-1] in _COMPRESSIONS else parts[-1:])


def stem_of(suffix: str) -> str:
    """``seg`` of ``seg.npy``, and ``txt`` of ``txt.gz``."""
    extension = extension_of(suffix)
    return suffix.removesuffix(extension).rstrip(".") or extension.partition(".")[0]


def field_names(suffixes: set[str], shared_stems: set[str]) -> dict[str, str]:
    """A field is named by its stem, unless some sample has two members with that stem."""
    return {
        suffix: suffix if stem_of(suffix) in shared_stems else stem_of(suffix)
        for suffix in suffixes
    }


def parts_of_keys(counts: Mapping[str, int], sample_count: int) -> list[str]:
    """Of suffixes and how many samples have each, those that look like the rest of a dotted key."""
    dotted = [suffix for suffix in counts if suffix != extension_of(suffix)]
    for extension in dict.fromkeys(map(extension_of, dotted)):
        alike = [suffix for suffix in dotted if extension_of(suffix) == extension]
        is_sparse = 2 * sum(counts[suffix] for suffix in alike) <= len(alike) * sample_count
        is_numbered = all(any(map(str.isdigit, stem_of(suffix))) for suffix in alike)
        if len(alike) > 1 and (is_sparse or (is_numbered and len(alike) > sample_count)):
            return alike
    return []
