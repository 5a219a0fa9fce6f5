"""``fl.preview``, which lays samples out on a contact sheet."""

import colorsys
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from feedline.contract.arguments import bind
from feedline.contract.facts import Facts
from feedline.contract.fields import BOXES, Field, Records
from feedline.contract.values.pictures import from_pil, is_pil
from feedline.core.batch import Array, Sample
from feedline.core.checking import whole_number
from feedline.core.errors import SampleError, UsageError, store_error_behind, warn
from feedline.core.nested import Path, entries, shown
from feedline.core.terminal import printable
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.stream import Stream
from feedline.plugins.stages.geometry.declared import as_coordinates

_MOST_SAMPLES = 1024
_SIDE, _GAP, _LINE, _WIDTH = 128, 12, 15, 1212
_PAPER, _INK = (244, 244, 241), (40, 40, 40)
_CAPTION_LINES, _TEXT_LINES = 4, 5
_CHARACTER = 6.2
_LONGEST_KEY = 60

_MASKS = ("mask", "coarse", "seg")
_IMAGES = ("image", "jpg", "jpeg", "png", "webp", "x", "npy")
_OPACITY = 0.55
_MOST_IN_LEGEND = 64
BOX_COLOUR, POINT_COLOUR = (255, 230, 0), (0, 255, 255)


class _Key(NamedTuple):
    """An entry of a legend."""

    text: str
    colour: tuple[int, ...]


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
    chosen = bind("preview()", _bands_signature, {"bands": bands}).values["bands"]
    if chosen is not None and (len(chosen) not in (1, 3) or min(chosen) < 0):
        raise UsageError(f"bands are one number or three, counted from 0, not {bands!r}.")
    if isinstance(data, Pipeline):
        spread = data._spread_over(count)
        try:
            samples = list(spread)
        except SampleError as error:
            if store_error_behind(error):
                raise
            samples = spread._sound_samples(range(len(spread)))
            warn(f"The sheet leaves out what cannot be read: {error}")
    else:
        samples = list(itertools.islice(data, count))
    if not samples:
        raise UsageError("the stream yields no sample, so there is nothing to draw.")
    return draw_sheet(samples, data._built.facts, data._built.lineage.shown_text, chosen)


def _bands_signature(bands: list[int] | None = None) -> None:
    """What ``bands`` is checked against."""


def draw_sheet(
    samples: list[Sample], known: Facts, title: str, bands: list[int] | None = None
) -> Image.Image:
    pictures, legends = _pictures_of(samples, known.records, bands)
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


def _legend_places(legends: dict[str, list[_Key]], width: int, y: int) -> tuple[list[Any], int]:
    keys: list[Any] = []
    for field, legend in legends.items():
        keys.append((_GAP, y, printable(field), None))
        x = 100
        for text, colour in legend:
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
            number = f"{value:.4g}" if isinstance(value, np.floating | float) else value
            facts.append(f"{field}\xa0{named or number}")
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


def _pictures_of(
    samples: list[Sample], records: Records, bands: list[int] | None
) -> tuple[list[list[Image.Image]], dict[str, list[_Key]]]:
    """Each sample's image and its masks over it, or a plot; and each mask field's legend."""
    field = _main_field(samples[0], records)
    arrays = [_array(sample.get(field or "")) for sample in samples]
    present = [array for array in arrays if array is not None]
    if bands and (not present or present[0].ndim == 1):
        raise UsageError("bands chooses among the bands of an image, and these samples have none.")
    if not present:
        return [[] for _ in samples], {}
    if present[0].ndim == 1:
        low, high = _range(present, (0, 100))
        return [[] if a is None else [_plot((a - low) / (high - low))] for a in arrays], {}
    nodata = records[field or ""].image_nodata or []
    stretch = _stretch([_bands(array, bands) for array in present], nodata)
    pictures = [[] if a is None else [_fitted(stretch(_bands(a, bands)))] for a in arrays]
    legends = {}
    for name in _mask_fields(records):
        masks = [mask for s in samples if (mask := _class_map(s.get(name))) is not None]
        if name != field and len(masks) == len(samples) and all(pictures):
            legends[name] = _add_overlays(pictures, masks, records[name])
    for own, array, sample in zip(pictures, arrays, samples, strict=True):
        if array is not None:
            _draw_marks(own[0], _bands(array, bands).shape[-1], sample, records.kinds())
    return pictures, legends


def _add_overlays(
    pictures: list[list[Image.Image]], masks: list[Array], legend: Field
) -> list[_Key]:
    """Pixels without a label are left as they are."""
    values = np.unique(np.concatenate([np.unique(mask) for mask in masks]))
    colours = np.array([_colour(rank) for rank in range(len(values))], np.uint8)
    if legend.colours:  # What a palette leaves out is black in the file.
        colours[:] = [ImageColor.getrgb(legend.colours.get(v, "black")) for v in values.tolist()]
    opacities = np.where(values == legend.unlabelled, 0, round(255 * _OPACITY)).astype(np.uint8)
    tints = np.column_stack([colours, opacities])
    for own, mask in zip(pictures, masks, strict=True):
        tint = Image.fromarray(tints[np.searchsorted(values, mask)])
        tint = tint.resize(own[0].size, Image.Resampling.NEAREST)
        own.append(Image.alpha_composite(own[0].convert("RGBA"), tint).convert("RGB"))
    return [
        _Key(f"{value} no label", (255, 255, 255))
        if value == legend.unlabelled
        else _Key(f"{value} {legend.value_names.get(value, '')}".strip(), tuple(colour))
        for value, colour in zip(values[:_MOST_IN_LEGEND].tolist(), colours.tolist(), strict=False)
    ]


def _of_kind(kind: str, records: Records) -> list[str]:
    return [name for name, record in records.items() if record.kind == kind]


def _mask_fields(records: Records) -> list[str]:
    class_maps = [name for name, record in records.items() if record.is_class_map]
    named = records.playing(*_MASKS, "label")
    return list(dict.fromkeys([*named, *_of_kind("mask", records), *class_maps]))


def _main_field(sample: Sample, records: Records) -> str | None:
    """A mask is the picture only if nothing else could be one."""
    arrays = [name for name, value in sample.items() if _array(value) is not None]
    images = *records.playing("image"), *_of_kind("image", records), *_IMAGES
    masks = _mask_fields(records)
    others = [n for n in arrays if n not in masks and np.ndim(sample[n]) > 1]
    named = [name for name in images if name in arrays]
    return next(iter(named or ([] if "word1" in sample else others or arrays)), None)


def _array(value: Any) -> Array | None:
    value = from_pil(value) if is_pil(value) else value
    is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 1
    return value if is_plain else None


def _bands(image: Array, chosen: list[int] | None) -> Array:
    """One or three planes, of the first view."""
    image = image[(0,) * (image.ndim - 3)] if image.ndim > 2 else image[None]
    if len(image) > 16 and image.shape[-1] <= 4:
        image = image.transpose(2, 0, 1)
    if chosen and max(chosen) >= len(image):
        raise UsageError(f"bands counts from 0, and these images have {len(image)} bands.")
    if chosen:
        return image[chosen]
    return image[:3] if len(image) >= 3 else image[:1]


def _range(
    arrays: list[Array], percentiles: tuple[float, float], nodata: Sequence[float] = ()
) -> tuple[float, float]:
    values = np.concatenate([a.reshape(-1)[:: 1 + a.size // 20_001] for a in arrays]).astype(float)
    values = values[np.isfinite(values) & ~np.isin(values, nodata)]
    if not len(values):
        return 0, 1
    for bounds in (percentiles, (0, 100)):
        low, high = np.percentile(values, bounds)
        if low < high:
            return low, high
    return 0, 1


def _stretch(images: list[Array], nodata: Sequence[float]) -> Any:
    """Bytes show as they are. Anything else is stretched alike over the sheet, band by band."""
    if all(image.dtype == np.uint8 and image.max() > 1 for image in images):
        return lambda image: image
    planes = ([image[band % len(image)] for image in images] for band in range(3))
    ranges = np.array([_range(each, (1, 99), nodata) for each in planes])

    def stretched(image: Array) -> Array:
        low, high = ranges[: len(image)].T[:, :, None, None]
        return (np.nan_to_num((image - low) / (high - low)).clip(0, 1) * 255).astype(np.uint8)

    return stretched


def _fitted(image: Array) -> Image.Image:
    picture = Image.fromarray(np.repeat(image, 3 // len(image), axis=0).transpose(1, 2, 0))
    scale = _SIDE / max(picture.size)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    return picture.resize(
        size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS
    )


def _class_map(value: Any) -> Array | None:
    if (mask := _array(value)) is None or mask.ndim < 2:
        return None
    if mask.ndim > 2 and mask.dtype.kind == "f":
        # One-hot, along whichever end has the shorter axis.
        mask = mask.argmax(axis=-1 if mask.shape[-1] < min(mask.shape[-3:-1]) else -3)
    return mask[(0,) * (mask.ndim - 2)].astype(np.int64)


def _colour(rank: int) -> list[float]:
    """Steps of the golden angle keep neighbouring classes far apart."""
    hue, brightness = (0.58 + rank * 0.382) % 1, 1 - rank // 5 % 2 * 0.35
    return [255 * part for part in colorsys.hsv_to_rgb(hue, 0.85, brightness)]


def _plot(values: Array) -> Image.Image:
    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    heights = (1 - np.nan_to_num(values).clip(0, 1)) * (_SIDE - 9) + 4
    points = zip(np.linspace(4, _SIDE - 5, len(values)).tolist(), heights.tolist(), strict=True)
    ImageDraw.Draw(picture).line(list(points), (30, 100, 200))
    return picture


def _draw_marks(
    picture: Image.Image, width: int, sample: Sample, kinds: Mapping[Path, str]
) -> None:
    """``width`` is that of the image which the picture shows."""
    draw, scale = ImageDraw.Draw(picture), picture.width / width
    for path, value in entries(sample):
        if (kind := kinds.get(path)) not in (*BOXES, "keypoints") or value is None:
            continue
        found = as_coordinates(value, shown(path), kind or "")
        rows = found.reshape(-1, found.shape[-1])
        if kind == "keypoints":
            for x, y in ((rows[(rows[:, 2:] > 0).all(axis=1), :2] + 0.5) * scale).tolist():
                draw.ellipse((x - 1.5, y - 1.5, x + 1.5, y + 1.5), POINT_COLOUR)
            continue
        highs = rows[:, 2:4] + (rows[:, :2] if kind == "boxes_xywh" else 0)
        for left, top, right, bottom in (np.hstack([rows[:, :2], highs]) * scale).tolist():
            if left < right and top < bottom:
                draw.rectangle(
                    (left, top, max(right - 1, left), max(bottom - 1, top)), None, BOX_COLOUR
                )
