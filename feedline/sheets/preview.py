"""``fl.preview``."""

import itertools
from collections.abc import Sequence

from PIL import Image

from feedline.contract.arguments import bind
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.stream import Stream
from feedline.sheets.sheet import draw_sheet

_MOST_SAMPLES = 1024


def preview(
    data: Pipeline | Stream, count: int = 24, *, bands: Sequence[int] | None = None
) -> Image.Image:
    """Draw some samples, after augmentation, on one sheet, which a notebook shows.

    Pictures get their labels, masks, boxes and keypoints. Vectors are plotted, and text is printed.

    Args:
        data: A pipeline, whose samples are taken from all over epoch 0, or a stream, whose first
            ones are.
        count: How many samples to draw, up to 1,024.
        bands: Three bands to show as red, green and blue, or one as grey, counted from 0. By
            default, the first three.

    Returns:
        A Pillow image. Outside a notebook, call its ``save`` or ``show``.

    Raises:
        UsageError: If an argument is invalid, or the pictures lack those bands.

    Example:
        >>> fl.preview(fl.source("gaussian", as_image=True).apply("flip"), 8).save("sheet.png")
    """
    if not isinstance(data, Pipeline | Stream):
        raise UsageError(f"preview() takes a pipeline or a stream, not a {type(data).__name__}.")
    count = whole_number("the count of preview()", count, 1, _MOST_SAMPLES)
    chosen = bind("preview()", _bands, {"bands": bands}).values["bands"]
    if chosen is not None and (len(chosen) not in (1, 3) or min(chosen) < 0):
        raise UsageError(f"bands are one number or three, counted from 0, not {bands!r}.")
    if isinstance(data, Pipeline):
        samples = list(data._spread_over(count))
    else:
        samples = list(itertools.islice(data, count))
    if not samples:
        raise UsageError("the stream yields no sample, so there is nothing to draw.")
    return draw_sheet(samples, data.meta, data._lineage.shown_text, chosen)


def _bands(bands: list[int] | None = None) -> None:
    """The signature that ``bands`` is checked against."""
