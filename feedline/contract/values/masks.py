"""Palette pictures, whose pixels are colours in a picture but class numbers in a mask."""

import functools
import io
import re
from typing import Any

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.values.pictures import is_palette_png, is_pil
from feedline.core.errors import ChainError

_MASK_WORDS = re.compile(
    r"(mask|seg|segm|segmap|segmentation|label|labelmap|annotation|target|trimap|instance)s?"
    r"|coarse|gt|semantic|semseg"
)
#: Nobody calls a stack of objects so.
_CLASS_WORDS = re.compile(r"seg|segmap|semseg|semantic|label|labelmap|class(es|map)?|coarse|trimap")
#: The picture that a model is to give may be called so too.
_TARGET_WORDS = re.compile("targets?|gt")
_PICTURE_WORDS = re.compile(r"(image|img|picture|photo|icon|frame|rgb|thumbnail)s?")


def _has_word(words: re.Pattern[str], name: object) -> bool:
    parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name))
    return any(words.fullmatch(part.lower()) for part in parts)


@functools.lru_cache(maxsize=1024)
def is_named_as_mask(name: str) -> bool:
    """``masked_image`` and ``target_image`` are not."""
    return _has_word(_MASK_WORDS, name) and not is_named_as_picture(name)


@functools.lru_cache(maxsize=1024)
def is_named_as_class_map(name: str) -> bool:
    return _has_word(_CLASS_WORDS, name) and not name.endswith("masks")


def is_named_as_target(name: str) -> bool:
    return _has_word(_TARGET_WORDS, name) and not re.search("mask|seg", name.lower())


def is_named_as_picture(name: str) -> bool:
    return _has_word(_PICTURE_WORDS, name) and not re.search("mask|seg|label", str(name).lower())


def palette_in_doubt(name: str, remedy: str) -> ChainError:
    return ChainError(
        f"field {name!r} holds palette pictures, whose pixels may be colours or class numbers. If "
        f"they are masks, {remedy}."
    )


def has_palette(value: Any) -> bool:
    return is_pil(value) and value.mode in ("P", "PA")


def with_class_numbers(name: str, value: Any) -> Any:
    """A field's value, in which a mask with a palette has become a grey picture of its numbers."""
    if type(value) is dict:
        return {key: with_class_numbers(key, item) for key, item in value.items()}
    if not (isinstance(name, str) and is_named_as_mask(name)):
        return value
    if type(value) is list:
        return [with_class_numbers(name, item) for item in value]
    is_file = isinstance(value, Encoded) and value.codec is None and value.mode is None
    if not (has_palette(value) or (is_file and is_palette_png(value.data))):
        return value
    from PIL import Image

    if is_file:
        return np.array(Image.open(io.BytesIO(value.data)))[None]
    return Image.fromarray(np.asarray(value.getchannel(0)))
