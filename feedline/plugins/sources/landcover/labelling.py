"""Settling what no data is in a label field, and its dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover.codes import Remap
from feedline.plugins.sources.landcover.polygons import Polygons
from feedline.plugins.sources.landcover.rasters import Raster

Labels: TypeAlias = Raster | Polygons


@dataclass(frozen=True)
class Labelling:
    """What the label files of one field have in common."""

    remap: Remap | None
    nodata: int
    #: False if nothing says what no data is, so that 0 may be a class as well.
    nodata_is_declared: bool
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, files: Sequence[Labels], remap: Remap | None, nodata: int | None) -> "Labelling":
        rasters = [file for file in files if isinstance(file, Raster)]
        with_gaps = [f for f in files if isinstance(f, Polygons) and f.classes is not None]
        tags = [file.nodata for file in rasters if file.nodata is not None]
        tag = next((int(each) for each in tags if each.is_integer() and abs(each) < 2**31), None)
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
        return cls(remap, nodata, declared, dtype)


def _check_unused(nodata: int, polygons: Polygons, remap: Remap | None) -> None:
    values = remap.apply(polygons.codes, polygons.path) if remap else polygons.codes
    if nodata in values and not (remap and remap.knows_nodata):
        raise UsageError(
            f"a class of {polygons.path} is {nodata}, which also marks the pixels that no polygon "
            "covers. Give those another value, as in nodata=255."
        )
