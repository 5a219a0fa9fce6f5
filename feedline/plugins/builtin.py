"""The built-ins, registered as any other plugin would be."""

from collections.abc import Callable
from typing import Any

from feedline.contract.hooks import hookimpl
from feedline.plugins.codecs.compression import Gzip, Zstd
from feedline.plugins.codecs.images import Jpeg, Png
from feedline.plugins.codecs.plain import Integer, Json, Npy, Raw, Text
from feedline.plugins.codecs.tree import Tree
from feedline.plugins.sources.arrays import Arrays
from feedline.plugins.sources.gaussian import Gaussian
from feedline.plugins.sources.image_folder import ImageFolder
from feedline.plugins.sources.landcover.source import LandCover
from feedline.plugins.sources.shards import Shards
from feedline.plugins.sources.svrt.source import Svrt
from feedline.plugins.sources.table.source import Table
from feedline.plugins.sources.words.source import WordPosition
from feedline.plugins.stages import (
    colour,
    conversion,
    fields,
    mixup,
    normalize,
    padding,
    policies,
    super_resolution,
)
from feedline.plugins.stages.geometry import crops, warping
from feedline.plugins.stages.media import audio, video


@hookimpl
def feedline_sources() -> dict[str, Callable[..., Any]]:
    return {
        "arrays": Arrays,
        "gaussian": Gaussian,
        "image_folder": ImageFolder,
        "landcover": LandCover,
        "shards": Shards,
        "svrt": Svrt,
        "table": Table,
        "word_position": WordPosition,
    }


@hookimpl
def feedline_stages() -> dict[str, Callable[..., Any]]:
    return {
        "affine": warping.affine,
        "band_jitter": colour.BandJitter,
        "blur": colour.Blur,
        "cast": conversion.Cast,
        "causal_labels": padding.CausalLabels,
        "center_crop": crops.center_crop,
        "color_jitter": colour.ColorJitter,
        "decode_audio": audio.DecodeAudio,
        "decode_video": video.DecodeVideo,
        "dihedral": crops.Dihedral,
        "erase": colour.Erase,
        "flip": crops.flip,
        "gaussian_noise": colour.GaussianNoise,
        "grayscale": colour.Grayscale,
        "label_intervals": super_resolution.LabelIntervals,
        "mixup": mixup.Mixup,
        "multiview": crops.Multiview,
        "normalize": normalize.Normalize,
        "one_hot": conversion.OneHot,
        "pad": padding.Pad,
        "rand_augment": policies.RandAugment,
        "random_crop": crops.random_crop,
        "random_resized_crop": crops.random_resized_crop,
        "rename": fields.Rename,
        "resize": crops.resize,
        "select": fields.Select,
        "solarize": colour.Solarize,
        "to_pil": conversion.ToPil,
        "trivial_augment": policies.TrivialAugment,
        "weight_map": super_resolution.WeightMap,
    }


@hookimpl
def feedline_codecs() -> dict[str, Callable[..., Any]]:
    return {
        "bin": Raw,
        "cls": Integer,
        "gz": Gzip,
        "jpg": Jpeg,
        "json": Json,
        "npy": Npy,
        "png": Png,
        "tree": Tree,
        "txt": Text,
        "zst": Zstd,
    }
