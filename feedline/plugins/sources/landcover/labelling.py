"""Settling what no data is in a label field, and its dtype."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover.codes import Remap
from feedline.plugins.sources.landcover.rasters import Raster


@dataclass(frozen=True)
class Labelling:
    """What the label files of one field have in common."""

    remap: Remap | None
    nodata: int
    #: False if nothing says what no data is, so that 0 may be a class as well.
    nodata_is_declared: bool
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, files: list[Raster], remap: Remap | None, nodata: int | None) -> "Labelling":
        tags = [file.nodata for file in files if file.nodata is not None]
        tag = next((int(each) for each in tags if each.is_integer() and abs(each) < 2**31), None)
        declared = (
            nodata is not None or bool(tags) or not files or bool(remap and remap.knows_nodata)
        )
        unmapped = remap and tag is not None and tag not in remap.table and not remap.knows_nodata
        if nodata is None and remap and unmapped and 0 in remap.table.values():
            raise UsageError(
                f"{next(f.path for f in files if f.nodata == tag)} marks no data as {tag}, which "
                "remap lacks, and 0 is taken by a class. Add it to remap, or give nodata=."
            )
        if nodata is None:
            nodata = (remap.table.get(tag, 0) if remap and tag is not None else tag) or 0
        if remap:
            kinds = [np.min_scalar_type(value) for value in remap.table.values()]
        else:
            kinds = [np.dtype("int32" if "float" in file.dtype else file.dtype) for file in files]
        dtype = np.result_type(*kinds or [np.dtype(np.uint8)])
        if dtype.kind == "f" or not np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max:
            dtype = np.dtype(np.int64)
        return cls(remap, nodata, declared, dtype)
