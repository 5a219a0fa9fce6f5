"""What to use in place of the names that people bring from torchvision, webdataset and torch."""

import functools
import inspect
import os
from collections.abc import Callable, Container
from typing import Any, TypeVar, cast

from feedline.core.errors import spelling

Method = TypeVar("Method", bound=Callable[..., Any])

#: For each kind of name, the advice and the names that get it.
_ADVICE = {
    "source": {
        "Use 'table'.": "csv tsv json jsonl ndjson parquet arrow pandas dataframe huggingface hf",
        "Use 'shards', or fl.open().": "webdataset wds wids tar tars",
        "Use 'image_folder'.": "dataset_folder folder images imagenet",
        "Use 'arrays'.": "numpy npy npz tensor_dataset tensors",
        "Use 'landcover'.": "geotiff tiff tif raster",
        "Use 'gaussian'.": "fake_data random noise synthetic",
        "Give torchvision's dataset itself to fl.source(), with fields=['image', 'label'].": (
            "mnist fashion_mnist cifar cifar10 cifar100"
        ),
    },
    "stage": {
        "Use 'erase'.": "random_erasing random_erase cutout",
        "Use 'flip'.": "random_horizontal_flip horizontal_flip random_flip hflip mirror",
        "Use 'flip', with axis=-2.": "random_vertical_flip vertical_flip vflip",
        "'dihedral' gives all eight turns and mirror images.": "random_rotate90 rot90",
        "Use 'affine'.": "random_affine random_rotation rotation rotate",
        "Use 'random_crop' or 'center_crop'.": "crop",
        "Use 'multiview'.": "five_crop ten_crop",
        "Use 'trivial_augment'.": "trivial_augment_wide",
        "Use 'mixup', with cutmix=1.": "cutmix",
        "Use 'cast'.": "to_dtype convert_image_dtype",
        "Use 'to_pil'.": "to_pil_image",
        "Use 'pad'.": "pad_sequence",
        "The loader makes tensors. For floats from 0 to 1: 'cast', dtype='float32', scale=1/255.": (
            "to_tensor pil_to_tensor to_image"
        ),
        "Values are decoded without being asked.": "decode",
        "Give loader() as_tuple=.": "to_tuple",
        "loader(batch_size) makes the batches.": "batch batched",
        "Use where() or redraw().": "filter",
        "Give that transform to map().": (
            "auto_augment aug_mix random_perspective random_posterize random_equalize "
            "elastic_transform"
        ),
        "Use 'blur'.": "gaussian_blur",
        "Use 'grayscale', with p=.": "random_grayscale greyscale",
        "Use 'solarize', with p=.": "random_solarize solarise",
    },
    "codec": {"Use 'jpg'.": "jpeg", "Use 'gz'.": "gzip", "Use 'zst'.": "zstd zstandard"},
}

#: Other libraries' arguments, and ours that may stand for each.
_ARGUMENTS = {
    "root": "path",
    "urls": "path",
    "url": "path",
    "data_dir": "path",
    "data_files": "path",
    "num_classes": "classes",
    "num_samples": "size",
    "prob": "p",
    "sigma": "std",
    "sep": "delimiter",
    "patch_size": "patch",
    "label_smoothing": "smoothing",
}

#: Arguments of a ``DataLoader`` that a loader lacks.
_LOADER_ARGUMENTS = {
    "num_workers": "Use workers=, with processes=True if your own Python code is slow.",
    "shuffle": "Call shuffle() on the pipeline.",
    "drop_last": "Use tail='drop'.",
    "pin_memory": "Use device=, which pins batches and copies them ahead.",
    "sampler": "Ranks need none. For other orders use shuffle(), balance(), sample() or reorder().",
    "batch_sampler": "Use batch(), bucket() or reorder() on the pipeline.",
    "persistent_workers": "Worker processes stay between passes by themselves.",
}

#: Methods of torch's and webdataset's datasets that a pipeline or a stream lacks.
_METHODS = {
    "batch": "Use loader(batch_size).",
    "batched": "Use loader(batch_size).",
    "decode": "Values are decoded without being asked.",
    "to_tuple": "Give loader() as_tuple=.",
    "with_epoch": "Give loader() steps=.",
    "filter": "Use where() or redraw().",
    "select": "Use where() or redraw() for samples, and apply('select') for fields.",
    "train_test_split": "Use split().",
    "random_split": "Use split().",
    "set_epoch": "Call that on its loader() or dataset().",
    "state_dict": "Call that on its loader().",
    "class_to_idx": "Use meta['class_to_idx'].",
    "targets": "Use column('label').",
}


def advice_on_name(kind: str, name: str) -> str:
    """For a source, stage or codec that does not exist. Empty if there is none."""
    for advice, names in _ADVICE.get(kind, {}).items():
        if spelling(name) in map(spelling, names.split()):
            return advice
    if kind == "source" and os.path.isdir(name):
        return "That is a folder. Give it as path= to a source such as 'image_folder' or 'shards'."
    return ""


def advice_on_argument(name: str, valid: Container[str]) -> str:
    ours = _ARGUMENTS.get(name, "")
    return f"Use {ours}=." if ours in valid else ""


def with_advice_on_arguments(method: Method) -> Method:
    """Adds what to do to the ``TypeError`` for arguments that a method does not take."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def checked(*values: Any, **arguments: Any) -> Any:
        try:
            signature.bind(*values, **arguments)
        except TypeError as error:
            advice = [_LOADER_ARGUMENTS[name] for name in arguments if name in _LOADER_ARGUMENTS]
            if "positional" in str(error) and len(values) > 1:
                advice.append("Give the others by name, as in name=value.")
            raise TypeError(" ".join([f"{method.__name__}(): {error}.", *advice])) from None
        return method(*values, **arguments)

    return cast(Method, checked)


def advice_on_method(name: str) -> str:
    return _METHODS.get(name, "")
