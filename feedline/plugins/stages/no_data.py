"""Finding the pixels of imagery that stand for no data."""

import numpy as np

from feedline.contract.fields import Field
from feedline.core.batch import Array

#: A value beyond this is no measurement, and nor is one below 0.
_LARGEST_MEASUREMENT = 1e6
_FAR = 999


def missing(values: Array, record: Field, surely: bool = False) -> Array:
    """For outer×bands×pixels.

    An unsigned type's no-data value is a real one too, if another band of its file differs. With
    ``surely``, so is any value that such a type could have held before it was converted.
    """
    found, count = ~np.isfinite(values), values.shape[1]
    files = record.image_nodata_by_file
    if not files or max(band for file in files for band in file["bands"]) >= count:
        files = [{"bands": slice(None), "values": [each]} for each in record.image_nodata or ()]
    for file in files:
        nodata = np.array(file["values"], values.dtype if values.dtype.kind == "f" else None)
        holds = values[:, file["bands"]] == nodata[:, None]
        may_be_real = values.dtype.kind == "u" or (surely and 0 <= nodata[0] < _LARGEST_MEASUREMENT)
        found[:, file["bands"]] |= holds.all(axis=1, keepdims=True) if may_be_real else holds
    return found


def smeared(values: Array, record: Field) -> float | None:
    """A no-data value far from all data, if resampling has blended it into real pixels."""
    for nodata in record.image_nodata or () if record.is_blended else ():
        is_near = values < nodata / 2 if nodata < 0 else values > nodata / 2
        if abs(nodata) >= _FAR and (is_near & (values != nodata)).any():
            return nodata
    return None
