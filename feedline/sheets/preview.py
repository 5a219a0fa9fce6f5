"""``fl.preview``, which lays samples out on a contact sheet."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.contract.arguments import bind
from feedline.contract.facts import Facts
from feedline.core.batch import Sample
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError
from feedline.core.terminal import printable
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.stream import Stream
from feedline.sheets import panels

_MOST_SAMPLES = 1024
_SIDE, _GAP, _LINE, _WIDTH = 128, 12, 15, 1212
_PAPER, _INK = (244, 244, 241), (40, 40, 40)
_CAPTION_LINES, _TEXT_LINES = 4, 5
_CHARACTER = 6.2
_LONGEST_KEY = 60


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
    return draw_sheet(samples, data._built.facts, data._built.lineage.shown_text, chosen)


def _bands(bands: list[int] | None = None) -> None:
    """The signature that ``bands`` is checked against."""


def draw_sheet(
    samples: list[Sample], known: Facts, title: str, bands: list[int] | None = None
) -> Image.Image:
    pictures, legends = panels.pictures_of(samples, known.records, _SIDE, bands)
    panel_count = max(map(len, pictures))
    width = panel_count * (_SIDE + 2) - 2 if panel_count else (_WIDTH - 3 * _GAP) // 2
    captions = [_caption(sample, known, width, bool(panel_count)) for sample in samples]
    picture_height = (_SIDE + 3) * bool(panel_count)
    height = picture_height + _LINE * max(map(len, captions))
    columns = max(1, (_WIDTH - _GAP) // (width + _GAP))
    sheet_width = max(_WIDTH, width + 2 * _GAP)
    header = textwrap.wrap(
        printable(title), int((sheet_width - 2 * _GAP) / _CHARACTER), max_lines=3
    )
    top = 2 * _GAP + _LINE * len(header)
    bottom = top + -(-len(samples) // columns) * (height + _GAP)
    keys, end = _legend_places(legends, sheet_width, bottom)

    sheet = Image.new("RGB", (sheet_width, end), _PAPER)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)

    def write(x: int, y: int, lines: list[str]) -> None:
        for number, line in enumerate(lines):
            draw.text((x, y + number * _LINE), line, _INK, font)

    write(_GAP, _GAP, header)
    for number, (own, caption) in enumerate(zip(pictures, captions, strict=True)):
        x, y = _GAP + number % columns * (width + _GAP), top + number // columns * (height + _GAP)
        for place, picture in enumerate(own):
            sheet.paste(picture, (x + place * (_SIDE + 2), y + (_SIDE - picture.height) // 2))
        write(x, y + picture_height, caption)
    for x, y, text, colour in keys:
        if colour:
            draw.rectangle((x - 18, y + 1, x - 6, y + 13), colour)
        write(x, y, [text])
    sheet.info["samples"] = len(samples)
    return sheet


def _legend_places(
    legends: dict[str, list[panels.Key]], width: int, y: int
) -> tuple[list[Any], int]:
    keys: list[Any] = []
    for field, entries in legends.items():
        keys.append((_GAP, y, printable(field), None))
        x = 100
        for text, colour in entries:
            text = printable(textwrap.shorten(text, _LONGEST_KEY, placeholder="..."))
            length = round(_CHARACTER * len(text))
            x, y = (x, y) if x + length < width - _GAP else (100, y + _LINE + 4)
            keys.append((x, y, text, colour))
            x += length + 36
        y += _LINE + _GAP
    return keys, y


def _entry_text(value: Any) -> str:
    """Of an entry of a nested field. Boxes and masks are told by their shape."""
    if getattr(value, "ndim", 0) > 1:
        return "x".join(map(str, value.shape))
    return str(value.tolist() if hasattr(value, "tolist") else value)[:2000]


def _caption(sample: Sample, known: Facts, width: int, is_short: bool) -> list[str]:
    facts, texts = [], []
    if "vocab" in known.entries and "word1" in sample:
        texts.append(" ".join(known.entries["vocab"][word] for word in sample["word1"].tolist()))
    for field, value in sample.items():
        if isinstance(value, np.generic | int | float):
            named = known.records[field].value_names.get(value)
            shown = f"{value:.4g}" if isinstance(value, np.floating | float) else value
            facts.append(f"{field}\xa0{named or shown}")
        elif isinstance(value, bytes):
            facts.append(f"{field}\xa0{len(value):,}\xa0bytes")
        elif isinstance(value, dict):
            texts += [f"{name}: {_entry_text(entry)}" for name, entry in value.items()]
        elif isinstance(value, str | list):
            texts.append(f"{field}: {str(value)[:2000]}")
    most = _CAPTION_LINES if is_short else _TEXT_LINES
    paragraphs = (printable(text) for text in [", ".join(facts), *texts])
    lines = [
        line
        for each in paragraphs
        for line in textwrap.wrap(each, int(width / _CHARACTER), max_lines=most)
    ]
    return [line.replace("\xa0", " ") for line in lines[: 2 * most]]
