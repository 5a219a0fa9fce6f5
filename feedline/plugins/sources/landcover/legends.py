"""What the values of a label field mean: no data, their dtype, their names and colours."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from rasterio.windows import Window

from feedline.contract.argument_types import as_names
from feedline.contract.numbering import lookalikes
from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover.arguments import Names
from feedline.plugins.sources.landcover.codes import Remap, remap_name
from feedline.plugins.sources.landcover.polygons import Polygons
from feedline.plugins.sources.landcover.rasters import Raster

Labels: TypeAlias = Raster | Polygons
#: By the codes in the files.
_KNOWN = {
    "chesapeake": {
        1: ("water", "2b6cc4"),
        2: ("trees and shrubs", "1f6b35"),
        3: ("low vegetation", "a3d977"),
        4: ("barren", "b08d57"),
        5: ("other impervious", "9a9a9a"),
        6: ("road", "3a3a3a"),
        15: ("no data", "000000"),
    },
    "nlcd": {
        11: ("open water", "466b9f"),
        12: ("ice and snow", "d1def8"),
        21: ("developed, open space", "dec5c5"),
        22: ("developed, low intensity", "d99282"),
        23: ("developed, medium intensity", "eb0000"),
        24: ("developed, high intensity", "ab0000"),
        31: ("barren", "b3ac9f"),
        41: ("deciduous forest", "68ab5f"),
        42: ("evergreen forest", "1c5f2c"),
        43: ("mixed forest", "b5c58f"),
        51: ("dwarf scrub", "af963c"),
        52: ("shrub and scrub", "ccb879"),
        71: ("grassland", "dfdfc2"),
        72: ("sedge", "d1d182"),
        73: ("lichens", "a3cc51"),
        74: ("moss", "82ba9e"),
        81: ("pasture and hay", "dcd939"),
        82: ("cultivated crops", "ab6c28"),
        90: ("woody wetlands", "b8d9eb"),
        95: ("herbaceous wetlands", "6c9fb8"),
    },
}
_PROBED_FILES, _PROBED_SIDE = 16, 128
#: No data among measurements whose files name no whole number for it.
_NO_MEASURE = -9999
_CHESAPEAKE_MERGED = {4: ["barren", "impervious"]}


@dataclass(frozen=True)
class LabelChoices:
    """What the user has said of one label field."""

    remap: Remap | None
    nodata: int | None
    names: dict[str, int] | None
    #: The name of the known codes that its files have.
    scheme: str | None


@dataclass(frozen=True)
class Labelling:
    """What the label files of one field have in common."""

    remap: Remap | None
    nodata: int
    #: False if nothing says what no data is, so that 0 may be a class as well.
    nodata_is_declared: bool
    dtype: np.dtype[Any]
    #: The names that the user or the polygons give to its values.
    names: dict[str, int] | None
    scheme: str | None
    #: Whether the files' own value for no data is no whole number, and nobody has given another.
    stands_for_nan: bool
    #: The code for no data in the first file that has one, unless the user has said what it is.
    tag: int | None

    def disputed_code(self, file: Labels) -> int | None:
        """The code that is no data by another file's tag, and a class by this one's."""
        own = file.nodata if isinstance(file, Raster) else None
        if own is None or own == self.tag:
            return None
        merged = (c for c, v in self.remap.table.items() if v == self.nodata) if self.remap else ()
        return None if own in merged else self.tag

    @classmethod
    def of(cls, files: Sequence[Labels], choices: LabelChoices) -> "Labelling":
        remap, nodata = choices.remap, choices.nodata
        rasters = [file for file in files if isinstance(file, Raster)]
        with_gaps = [f for f in files if isinstance(f, Polygons) and f.classes is not None]
        tags = [file.nodata for file in rasters if file.nodata is not None]
        tag = next((int(each) for each in tags if each.is_integer() and abs(each) < 2**31), None)
        taken = tag if nodata is None and not (remap and remap.knows_nodata) else None
        if not (remap or choices.names or choices.scheme) and any(
            map(_has_fractions, rasters[:_PROBED_FILES])
        ):
            gap = nodata if nodata is not None else _NO_MEASURE if tag is None else tag
            return cls(None, gap, True, np.dtype(np.float32), None, None, False, taken)
        declared = (
            nodata is not None
            or bool(tags or with_gaps)
            or not files
            or bool(remap and remap.knows_nodata)
        )
        unmapped = remap and tag is not None and tag not in remap.table and not remap.knows_nodata
        if nodata is None and remap and unmapped and 0 in remap.table.values():
            raise UsageError(
                f"{next(f.path for f in rasters if f.nodata == tag)} marks no data as {tag}, which "
                "remap lacks, and 0 is taken by a class. Add it to remap, or give nodata=."
            )
        is_zero_free = remap and (remap.knows_nodata or 0 not in remap.table.values())
        if stands_for_nan := bool(nodata is None and tags and tag is None and not is_zero_free):
            nodata = -1
        if nodata is None:
            nodata = (remap.table.get(tag, 0) if remap and tag is not None else tag) or 0
            for polygons in dict.fromkeys(with_gaps):
                _check_unused(nodata, polygons, remap)
        if remap:
            kinds = [np.min_scalar_type(value) for value in remap.table.values()]
        else:
            kinds = [np.dtype("int32" if "float" in file.dtype else file.dtype) for file in files]
        dtype = np.result_type(*kinds or [np.dtype(np.uint8)])
        if dtype.kind == "f" or not np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max:
            dtype = np.dtype(np.int64)
        names, scheme = choices.names, choices.scheme
        return cls(remap, nodata, declared, dtype, names, scheme, stands_for_nan, taken)


def _has_fractions(file: Raster) -> bool:
    """In some windows from all over it. Classes are often stored as floats too."""
    if "float" not in file.dtype:
        return False
    starts = ({*np.linspace(0, max(side - _PROBED_SIDE, 0), 5, dtype=int)} for side in file.shape)
    with file.reading() as dataset:
        for top, left in itertools.product(*starts):
            values = dataset.read(1, window=Window(left, top, _PROBED_SIDE, _PROBED_SIDE))
            if (values[np.isfinite(values) & (values != file.nodata)] % 1).any():
                return True
    return False


def _check_unused(nodata: int, polygons: Polygons, remap: Remap | None) -> None:
    values = remap.apply(polygons.codes, polygons.path) if remap else polygons.codes
    if nodata in values and not (remap and remap.knows_nodata):
        raise UsageError(
            f"a class of {polygons.path} is {nodata}, which also marks the pixels that no polygon "
            "covers. Give those another value, as in nodata=255."
        )


def spelled_out(given: Names, remap: Remap | None) -> dict[str, int] | None:
    """The value of each of the user's own names."""
    if given is None or isinstance(given, str):
        return None
    values: dict[str, int] = {}
    for value, own in given.items() if isinstance(given, Mapping) else enumerate(given):
        for name in as_names(own):
            if values.setdefault(name, value) != value:
                raise UsageError(
                    f"class_names= gives {name!r} to two values. Merge them with remap=."
                )
        if remap and value and value not in remap.table.values():
            raise UsageError(
                f"class_names= names the value {value}, which remap= never gives. Name the values "
                "that samples hold, after remap."
            )
    return values


def text_classes(files: Sequence[Polygons], choices: LabelChoices) -> dict[str, int] | None:
    """Numbers for the classes that polygons give as text: the user's, else from 1 in order."""
    texts = sorted(set().union(*(file.texts for file in files)))
    if not texts:
        return choices.names
    if choices.remap:
        raise UsageError(
            f"remap= takes numbers, but the classes are text, such as {texts[0]!r}. Number them "
            "with class_names= alone, which also merges them: {1: ['forest', 'shrub']}."
        )
    if choices.names:
        return choices.names
    if pair := lookalikes(texts):
        raise UsageError(
            f"the polygons have both {pair[0]!r} and {pair[1]!r}. Spell them alike, or list both "
            "in class_names= if they are two classes."
        )
    numbers = (number for number in range(1, len(texts) + 2) if number != choices.nodata)
    return dict(zip(texts, numbers, strict=False))


def legend(files: Sequence[Labels], labelling: Labelling) -> dict[str, Any]:
    """Names and colours by value, after remap. A file's own palette overrides a known one."""
    remap = labelling.remap
    known = _KNOWN.get(labelling.scheme or remap_name(remap) or "", {})
    palette = next((f.palette for f in files if isinstance(f, Raster) and f.palette), {})
    colours = {code: bytes(rgb).hex() for code, rgb in palette.items()}
    colours = colours or {code: colour for code, (_, colour) in known.items()}
    by_value = _by_value({code: name for code, (name, _) in known.items()}, remap)
    by_value |= _CHESAPEAKE_MERGED if remap_name(remap) == "chesapeake" else {}
    if names := labelling.names:
        by_value = {value: [n for n in names if names[n] == value] for value in names.values()}
    found = {
        "names": {str(value): " or ".join(each) for value, each in by_value.items()},
        "colours": {str(value): f"#{each[0]}" for value, each in _by_value(colours, remap).items()},
    }
    return {kind: entries for kind, entries in found.items() if entries}


def _by_value(by_code: dict[int, str], remap: Remap | None) -> dict[int, list[str]]:
    found = collections.defaultdict(list)
    for code, entry in by_code.items():
        if not remap or code in remap.table:
            found[remap.table[code] if remap else code].append(entry)
    return found
