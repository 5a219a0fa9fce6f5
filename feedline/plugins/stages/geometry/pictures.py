"""Files of which only the headers have been read, and drawing a window of each."""

import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.contract.codec_adapter import CodecChain, Codecs
from feedline.contract.encoded import Encoded, EncodedColumn
from feedline.contract.values.pictures import Box, OpenPicture, Region
from feedline.core.batch import Array, Column, row_by_row, stack
from feedline.core.errors import PluginError, in_rows
from feedline.core.runtime import buffers
from feedline.plugins.codecs.images import Jpeg
from feedline.plugins.codecs.picture_reading import AS_STORED, JpegFile, jpeg_orientation
from feedline.storage.members import Members, as_members

_UINT8_HIGHEST = np.float32(255)


@dataclass(frozen=True, slots=True)
class Picture:
    file: Encoded
    opened: OpenPicture
    #: As it would be decoded.
    shape: tuple[int, int, int]

    @classmethod
    def of(cls, codecs: Codecs, value: Any) -> "Picture | None":
        if not (isinstance(value, Encoded) and _may_be_picture(value)):
            return None
        codec = value.codec or codecs(value.extension or "")
        if not (file := codec.open_picture and codec.open_picture(value.data)):
            return None
        channels, height, width = file.shape
        if value.mode and channels not in (1, 3):
            return None
        return cls(value, file, (3 if value.mode else channels, height, width))

    def region(self, box: Box, most_reduction: int) -> Region:
        """Contiguous pixels with this picture's channels, which are known to cover the box."""
        found = self.opened.region(box, most_reduction)
        if found is None:
            found = np.moveaxis(self.file.decode(), 0, -1), 0, 0, 1
        pixels, top, left, reduction = found
        if pixels.shape[2] < self.shape[0]:
            pixels = np.repeat(pixels, self.shape[0], axis=2)
        high, wide, channels = pixels.shape
        covers = top <= box[0] and box[0] + box[2] <= top + high * reduction
        covers &= left <= box[1] and box[1] + box[3] <= left + wide * reduction
        if not (covers and channels == self.shape[0] and pixels.dtype == np.uint8):
            raise PluginError(f"the region that {self.file!r} decodes to does not hold {box}")
        return Region(pixels if pixels.flags.carray else pixels.copy(), top, left, reduction)


def _may_be_picture(files: Encoded | EncodedColumn) -> bool:
    return files.shape is None or (files.dtype, len(files.shape)) == ("uint8", 3)


class Windows(NamedTuple):
    """What to draw of each picture."""

    #: N×2×5, laid out as ``resize_kernels`` says.
    plans: Array
    #: The most that decoding may shrink each.
    reductions: Array
    #: Of the results, as N×3.
    shapes: Array
    is_cubic: bool
    dtype: Any
    #: The factors and offsets for each number of channels.
    coefficients: Mapping[int, tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class Pictures(Sequence[Any]):
    """A column of files. Those that open as pictures have channels in their ``shapes``."""

    values: Any
    shapes: Array
    #: Those that were opened one by one.
    opened: dict[int, Picture]
    #: For the others, rows as ``crop_files`` takes them, and the bytes that those point into.
    jpegs: Array | None = None
    members: Members | None = None

    @classmethod
    def of(cls, values: Any, codecs: Codecs) -> "Pictures":
        if (members := _jpeg_members(values, codecs)) is None:
            shapes, jpegs = np.zeros((len(values), 3), np.int64), None
        else:
            shapes, jpegs = _described(values, members)
        opened = {}
        if not shapes[:, 0].all():
            with in_rows(rows := np.flatnonzero(shapes[:, 0] == 0).tolist()):
                found = row_by_row(lambda row: Picture.of(codecs, values[row]), rows)
            opened = {row: each for row, each in zip(rows, found, strict=True) if each}
            for row, picture in opened.items():
                shapes[row] = picture.shape
        return cls(values, shapes, opened, jpegs, members)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, row: Any) -> Any:
        if row in self.opened or self.jpegs is None:
            return self.opened[row]
        from feedline.plugins.codecs.libjpeg import CHANNELS, HEIGHT, WIDTH
        from feedline.plugins.stages.geometry.jpeg_kernels import COLUMN_STEP, ROW_STEP, SWAPS

        value, facts = self.values[row], self.jpegs[row].tolist()
        turn = bool(facts[SWAPS]), facts[ROW_STEP], facts[COLUMN_STEP]
        file = JpegFile(value.data, facts[CHANNELS], facts[HEIGHT], facts[WIDTH], turn)
        return Picture(value, file, tuple(self.shapes[row].tolist()))

    def drawn(self, windows: Windows) -> Column:
        """All of them must be open."""
        library = None if self.jpegs is None else _sound_library(windows.dtype)
        return self._drawn(windows, library)[0]

    def _drawn(self, windows: Windows, library: Array | None) -> tuple[Column, list[int]]:
        """Also gives the rows that were left to their codecs."""
        shapes, sizes = windows.shapes, windows.shapes.prod(axis=1)
        starts = sizes.cumsum() - sizes
        out = buffers.empty((int(starts[-1] + sizes[-1]),), windows.dtype)
        if (shapes == shapes[0]).all():
            images: Any = out.reshape(len(self), *shapes[0].tolist())
        else:
            images = [*map(np.reshape, np.split(out, starts[1:]), shapes.tolist())]
        left = [*range(len(self))] if library is None else self._crop(library, windows, starts, out)
        if left:
            with in_rows(left):
                row_by_row(lambda row: self._draw(row, windows, images[row]), left)
        return stack(images) if isinstance(images, list) else images, left

    def _crop(self, library: Array, windows: Windows, starts: Array, out: Array) -> list[int]:
        from feedline.plugins.codecs.libjpeg import REDUCTION
        from feedline.plugins.stages.geometry import jpeg_kernels as kernels

        assert self.jpegs is not None
        files, outcomes = self.jpegs.copy(), np.full(len(self), kernels.WAITING)
        files[:, REDUCTION], files[:, kernels.OUT_AT] = windows.reductions, starts
        files[:, kernels.OUT_HEIGHT : kernels.OUT_WIDTH + 1] = windows.shapes[:, 1:]
        for row in self.opened:
            outcomes[row] = kernels.FAILED
        tables = np.empty((2, 4, 3), np.float32)
        for channels in windows.coefficients.keys() & {1, 3}:
            tables[:, channels, :channels] = windows.coefficients[channels]
        plans, (factors, offsets) = windows.plans.copy(), tables
        kernels.crop_files(library, files, plans, windows.is_cubic, factors, offsets, out, outcomes)
        return (outcomes != kernels.DONE).nonzero()[0].tolist()

    def _draw(self, row: int, windows: Windows, out: Array) -> None:
        from feedline.plugins.stages.geometry.resize_kernels import LENGTH, START, resample

        plan = windows.plans[row : row + 1].copy()
        box = plan[0, :, [START, LENGTH]].ravel().tolist()
        pixels, top, left, reduction = self[row].region(box, int(windows.reductions[row]))
        plan[0, :, START] -= top, left
        resample(
            *(pixels.reshape(-1), (1, *pixels.shape), plan, reduction, windows.is_cubic),
            *(_UINT8_HIGHEST, *windows.coefficients[len(out)], out.reshape(-1), out.shape[1:]),
        )


def _is_jpeg(codec: CodecChain) -> bool:
    return len(codec.parts) == 1 and type(codec.parts[0].codec) is Jpeg


def _jpeg_members(values: Any, codecs: Codecs) -> Members | None:
    """The bytes of the rows that the built-in codec is to read, and none for the others."""
    if isinstance(values, EncodedColumn):
        return values.members if _is_jpeg(values.codec) and _may_be_picture(values) else None
    is_jpeg: Callable[..., bool] = functools.cache(
        lambda codec, extension: _is_jpeg(codec or codecs(extension))
    )
    files = [
        each.data
        if isinstance(each, Encoded)
        and _may_be_picture(each)
        and is_jpeg(each.codec, each.extension)
        else b""
        for each in values
    ]
    return as_members(files) if any(files) else None


def _described(values: Any, members: Members) -> tuple[Array, Array]:
    """Their shapes, and their rows for ``crop_files``."""
    from feedline.plugins.codecs import jpeg_headers as headers
    from feedline.plugins.codecs import libjpeg
    from feedline.plugins.stages.geometry import jpeg_kernels as kernels

    facts = headers.headers_of(members)
    shapes = facts[:, headers.CHANNELS : headers.WIDTH + 1]
    if isinstance(values, EncodedColumn):
        is_rgb: Any = bool(values.mode)
    else:
        is_rgb = np.array([bool(getattr(each, "mode", None)) for each in values])
    shapes[(shapes[:, 0] == 1) & is_rgb, 0] = 3

    files = np.empty((len(facts), kernels.FILE_LENGTH), np.int64)
    files[:, libjpeg.ADDRESS], files[:, libjpeg.SIZE] = members.addresses, members.sizes
    files[:, libjpeg.HEIGHT : libjpeg.WIDTH + 1], files[:, libjpeg.CHANNELS] = (
        shapes[:, 1:],
        shapes[:, 0],
    )
    files[:, kernels.FIRST_ALIKE] = facts[:, headers.FIRST_ALIKE]
    turns = files[:, kernels.SWAPS : kernels.COLUMN_STEP + 1]
    turns[:] = AS_STORED
    for row in (facts[:, headers.MAY_BE_TURNED] * shapes[:, 0]).nonzero()[0].tolist():
        # Tags are read by Pillow alone, so that a crop is always turned as its whole picture is.
        turns[row] = turn = jpeg_orientation(bytes(members[row]))
        shapes[row, 1:] = shapes[row, :0:-1] if turn[0] else shapes[row, 1:]
    return shapes, files


@functools.cache
def _sound_library(dtype: Any) -> Array | None:
    """The libjpeg that crops some files just as their codec does, and survives a bad one."""
    from feedline.plugins.codecs import libjpeg

    codecs, (files, windows) = Codecs(), _trial(dtype)
    sound = Pictures.of([Encoded("jpg", file) for file in files], codecs)
    cut = Pictures.of([Encoded("jpg", file[:-99]) for file in files], codecs)
    expected = sound._drawn(windows, None)[0]
    for library in map(libjpeg.library, libjpeg.VERSIONS):
        if library is not None:
            found, left = sound._drawn(windows, library)
            starts, spare = np.zeros(len(files), np.int64), np.empty(found[0].size, dtype)
            is_exact = not left and np.array_equal(found, expected)
            if is_exact and len(cut._crop(library, windows, starts, spare)) == len(files):
                return library
    return None


def _trial(dtype: Any) -> tuple[list[bytes], Windows]:
    """Each sampling and scale, with boxes that begin and end within blocks."""
    import simplejpeg
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (67, 93, 3), np.uint8)
    samplings = "444", "422", "420", "440", "411"
    files = [simplejpeg.encode_jpeg(noise, 90, colorsubsampling=each) for each in samplings]
    Image.fromarray(noise).save(progressive := io.BytesIO(), "JPEG", progressive=True)
    files = [*files, progressive.getvalue()] * 4
    plans = np.array([[[10 + n, 33, 33, 0, 1], [35 - n, 33, 33, 0, 1]] for n in range(len(files))])
    reductions = np.repeat([1, 2, 4, 8], len(files) // 4)
    unscaled = {3: (np.ones(3, "f4"), np.zeros(3, "f4"))}
    return files, Windows(
        plans, reductions, np.tile((3, 33, 33), (len(files), 1)), False, dtype, unscaled
    )
