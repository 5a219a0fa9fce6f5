"""The built-ins, registered as any other plugin would be."""

from collections.abc import Callable
from typing import Any

from feedline.plugins.codecs.compression import Gzip, Zstd
from feedline.plugins.codecs.images import Jpeg, Png
from feedline.plugins.codecs.plain import Integer, Json, Npy, Raw, Text
from feedline.plugins.hooks import hookimpl
from feedline.plugins.sources.arrays import Arrays
from feedline.plugins.sources.gaussian import Gaussian
from feedline.plugins.sources.image_folder import ImageFolder
from feedline.plugins.sources.shards import Shards


@hookimpl
def feedline_sources() -> dict[str, Callable[..., Any]]:
    return {"arrays": Arrays, "gaussian": Gaussian, "image_folder": ImageFolder, "shards": Shards}


@hookimpl
def feedline_codecs() -> dict[str, Callable[[], Any]]:
    return {
        "bin": Raw,
        "cls": Integer,
        "gz": Gzip,
        "jpg": Jpeg,
        "json": Json,
        "npy": Npy,
        "png": Png,
        "txt": Text,
        "zst": Zstd,
    }
