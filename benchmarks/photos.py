"""Generated JPEG photos, and the peers' ways to decode, crop to 224 and flip one."""

import io
import math
import random

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torchvision.io import decode_jpeg
from torchvision.transforms.v2 import functional

from benchmarks.encoded_workloads import unlike
from benchmarks.sizes import sized

SIZE, BATCH_SIZE, SIDE = sized(4_000, 400), 64, 224
_WIDTH, _HEIGHT = 500, 375
_DISTINCT = sized(200, 20)


def make_photos() -> list[bytes]:
    """Noise whose amplitude falls with frequency, as in photos, at about ImageNet's bit rate."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(_HEIGHT)[:, None], np.fft.rfftfreq(_WIDTH)) + 1 / _WIDTH
    files = []
    for _ in range(_DISTINCT):
        noise = np.fft.rfft2(rng.normal(size=(4, _HEIGHT, _WIDTH)))
        planes = np.fft.irfft2(noise / frequency**1.2)
        planes = (planes - planes.mean()) / planes.std()
        pixels = (128 + 50 * planes[0] + 15 * planes[1:]).clip(0, 255).astype(np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(pixels.transpose(1, 2, 0)).save(buffer, "JPEG", quality=90)
        files.append(buffer.getvalue())
    return unlike(files * (SIZE // _DISTINCT))


def _random_box(full_height: int, full_width: int) -> tuple[int, int, int, int]:
    """Left, top, width and height, distributed as torchvision's, without its tensor overhead."""
    for _ in range(10):
        area = full_width * full_height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= full_width and height <= full_height:
            left = random.random() * (full_width - width + 1)
            top = random.random() * (full_height - height + 1)
            return int(left), int(top), width, height
    return 0, 0, full_width, full_height


def with_pillow(data: bytes) -> torch.Tensor:
    pixels = simplejpeg.decode_jpeg(data)
    left, top, width, height = _random_box(*pixels.shape[:2])
    image = Image.fromarray(pixels[top : top + height, left : left + width])
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def with_torchvision(data: bytes) -> torch.Tensor:
    image = decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    left, top, width, height = _random_box(*image.shape[1:])
    image = functional.resized_crop(image, top, left, height, width, [SIDE, SIDE], antialias=True)
    return functional.horizontal_flip(image) if random.random() < 0.5 else image
