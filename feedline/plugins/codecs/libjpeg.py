"""Decoding a region of a JPEG file inside a kernel, with the libjpeg-turbo that Pillow loads.

libjpeg reports a fault by calling a function that must not return. Ours jump back to a ``setjmp``,
after which the decoder is destroyed, and with it all that it has allocated.
"""

import ctypes
import functools
from ctypes import c_double, c_int, c_long, c_ubyte, c_uint, c_ushort, c_void_p
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from feedline.core.batch import Array
from feedline.kernels.intrinsics import instruction, load8, load64, store64
from feedline.kernels.jit import allocation_free, i64, u64


def _members(*groups: tuple[str, Any] | tuple[str, Any, bool]) -> list[tuple[str, Any]]:
    """Each group has some names, their type, and perhaps whether this version has them."""
    return [(n, kind) for names, kind, *has in groups if all(has) for n in names.split()]


def _decompress_struct(version: int) -> Any:
    """``struct jpeg_decompress_struct`` of ``jpeglib.h``. Its enums and booleans are ints."""
    fields = _members(
        ("err mem progress client_data", c_void_p),
        ("is_decompressor global_state", c_int),
        ("src", c_void_p),
        ("image_width image_height", c_uint),
        ("num_components jpeg_color_space out_color_space", c_int),
        ("scale_num scale_denom", c_uint),
        ("output_gamma", c_double),
        ("buffered_image raw_data_out dct_method do_fancy_upsampling do_block_smoothing", c_int),
        ("quantize_colors dither_mode two_pass_quantize desired_number_of_colors", c_int),
        ("enable_1pass_quant enable_external_quant enable_2pass_quant", c_int),
        ("output_width output_height", c_uint),
        ("out_color_components output_components rec_outbuf_height actual_number_of_colors", c_int),
        ("colormap", c_void_p),
        ("output_scanline input_scan_number input_iMCU_row", c_uint),
        ("output_scan_number output_iMCU_row", c_uint),
        ("coef_bits", c_void_p),
        ("quant_tbl_ptrs dc_huff_tbl_ptrs ac_huff_tbl_ptrs", c_void_p * 4),
        ("data_precision", c_int),
        ("comp_info", c_void_p),
        ("is_baseline", c_int, version >= 80),
        ("progressive_mode arith_code", c_int),
        ("arith_dc_L arith_dc_U arith_ac_K", c_ubyte * 16),
        ("restart_interval saw_JFIF_marker", c_uint),
        ("JFIF_major_version JFIF_minor_version density_unit", c_ubyte),
        ("X_density Y_density", c_ushort),
        ("saw_Adobe_marker", c_int),
        ("Adobe_transform", c_ubyte),
        ("CCIR601_sampling", c_int),
        ("marker_list", c_void_p),
        ("max_h_samp_factor max_v_samp_factor min_DCT_scaled_size", c_int),
        ("min_DCT_v_scaled_size", c_int, version >= 70),
        ("total_iMCU_rows", c_uint),
        ("sample_range_limit", c_void_p),
        ("comps_in_scan", c_int),
        ("cur_comp_info", c_void_p * 4),
        ("MCUs_per_row MCU_rows_in_scan blocks_in_MCU", c_uint),
        ("MCU_membership", c_int * 10),
        ("Ss Se Ah Al", c_int),
        ("block_size", c_int, version >= 80),
        ("natural_order", c_void_p, version >= 80),
        ("lim_Se", c_int, version >= 80),
        ("unread_marker", c_int),
        (
            "master main coef post inputctl marker entropy idct upsample cconvert cquantize",
            c_void_p,
        ),
    )
    return type("Decompress", (ctypes.Structure,), {"_fields_": fields})


class _ErrorManager(ctypes.Structure):
    _fields_ = _members(
        ("error_exit emit_message output_message format_message reset_error_mgr", c_void_p),
        ("msg_code", c_int),
        ("msg_parm", c_int * 20),
        ("trace_level", c_int),
        ("num_warnings", c_long),
        ("jpeg_message_table", c_void_p),
        ("last_jpeg_message", c_int),
        ("addon_message_table", c_void_p),
        ("first_addon_message last_addon_message", c_int),
    )


#: The interfaces of Pillow's wheels and Debian, and of conda. The members that we use lie alike.
VERSIONS = 62, 80
_Decompress = _decompress_struct(max(VERSIONS))


class _State(ctypes.Structure):
    """All that must outlast a jump, which spoils registers."""

    _fields_ = _members(
        ("decoder", _Decompress),
        ("errors", _ErrorManager),
        ("left width", c_uint),
        ("jump", c_double * 128),  # More than any system's jmp_buf.
        ("lines", c_void_p * 16),
    )


STATE_BYTES = ctypes.sizeof(_State)
_ERRORS, _LEFT, _WIDTH, _JUMP, _LINES = (
    getattr(_State, name).offset for name in ("errors", "left", "width", "jump", "lines")
)
_ERROR_EXIT, _EMIT_MESSAGE = _ErrorManager.error_exit.offset, _ErrorManager.emit_message.offset
_ERR, _COEF_BITS, _COMPONENTS, _OUT_SPACE, _SCALE_NUM, _SCALE_DENOM = (
    getattr(_Decompress, name).offset
    for name in "err coef_bits num_components out_color_space scale_num scale_denom".split()  # noqa: SIM905
)
_IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_WIDTH, _OUT_HEIGHT, _SCANLINE = (
    getattr(_Decompress, name).offset
    for name in ("image_width", "image_height", "output_width", "output_height", "output_scanline")
)
_GREY, _RGB = 1, 2
_MOST_LINES, _COEFFICIENTS = 16, 64
# Colour is interpolated across, so a column is exact only with one more on each side. Below this
# width libjpeg interpolates otherwise.
_LEAST_WIDTH = 5
#: A region comes with up to so many more columns than were asked for.
SPARE_COLUMNS = 64

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "finish_decompress", "destroy"),
)
# A library is the addresses of those, and then its version and the size of its decoder.
_STD_ERROR, _CREATE, _MEM_SRC, _READ_HEADER, _START = range(5)
_CROP, _SKIP, _READ, _FINISH, _DESTROY, _VERSION, _DECODER_BYTES = range(5, 12)

#: A job: the file, its stated size, how to decode it, and a box in the reduced picture as stored.
ADDRESS, SIZE, HEIGHT, WIDTH, CHANNELS, REDUCTION, TOP, LEFT, BOTTOM, RIGHT = range(10)
JOB_LENGTH = 10


@functools.cache
def library(version: int) -> Array | None:
    """None if its functions are hidden. Whether it has this version shows only in decoding."""
    from PIL import _imaging

    try:
        loaded, system = ctypes.CDLL(_imaging.__file__), ctypes.CDLL(None)
        functions = [getattr(loaded, f"jpeg_{name}") for name in _FUNCTIONS]
        # A kernel that needs a missing symbol would end the process.
        system._setjmp, system._longjmp  # noqa: B018
    except (OSError, AttributeError):
        return None
    addresses = [ctypes.cast(function, c_void_p).value for function in functions]
    return np.array([*addresses, version, ctypes.sizeof(_decompress_struct(version))], np.int64)


_I32, _I64 = ir.IntType(32), ir.IntType(64)


@instruction(types.int64(types.int64))
def _load32(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load(builder.inttoptr(address, _I32.as_pointer())), _I64)


@instruction(types.void(types.int64, types.int64))
def _store32(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, _I32), builder.inttoptr(address, _I32.as_pointer()))


@instruction(types.void(types.int64, types.int64, types.UniTuple(types.int64, 2)))
def _call(builder: Any, function: Any, state: Any, more: Any) -> None:
    """A function that takes fewer arguments ignores the rest."""
    pointer = builder.inttoptr(function, ir.FunctionType(_I64, [_I64] * 3).as_pointer())
    builder.call(pointer, [state, *cgutils.unpack_tuple(builder, more)])


@instruction(types.boolean(types.int64))
def _has_jumped(builder: Any, state: Any) -> Any:
    """False now, and true when it returns a second time, after a fault."""
    setjmp = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_I32, [_I64]), "_setjmp"
    )
    setjmp.attributes.add("returns_twice")
    builder.function.attributes.add("noinline")
    return builder.icmp_signed(
        "!=", builder.call(setjmp, [builder.add(state, _I64(_JUMP))]), _I32(0)
    )


@instruction(types.void(types.int64))
def _jump_on_faults(builder: Any, state: Any) -> None:
    """Warnings are faults too. The handlers lie in the kernel's code, and are cached with it."""
    module, kind = builder.module, ir.FunctionType(ir.VoidType(), [_I64, _I32])
    longjmp = cgutils.get_or_insert_function(module, kind, "_longjmp")
    for offset in (_ERROR_EXIT, _EMIT_MESSAGE):
        handler = ir.Function(module, kind, module.get_unique_name("on_jpeg_fault"))
        handler.linkage, (decoder, level) = "internal", handler.args
        inner = ir.IRBuilder(handler.append_basic_block())
        is_warning = inner.icmp_signed("<", level, _I32(0))
        with inner.if_then(cgutils.true_bit if offset == _ERROR_EXIT else is_warning):
            inner.call(longjmp, [inner.add(decoder, _I64(_JUMP)), _I32(1)])
        inner.ret_void()
        slot = builder.inttoptr(builder.add(state, _I64(_ERRORS + offset)), _I64.as_pointer())
        builder.store(builder.ptrtoint(handler, _I64), slot)


@allocation_free
def _read_lines(functions: Array, state: int, stop: int, target: int, stride: int) -> None:
    first = _load32(state + _SCANLINE)
    line = first
    while line < stop:
        count = min(stop - line, _MOST_LINES)
        for each in range(count):
            store64(state + _LINES + 8 * each, u64(target + (line + each - first) * stride))
        _call(functions[_READ], state, (state + _LINES, count))
        line = _load32(state + _SCANLINE)


@allocation_free
def _decode(functions: Array, state: int, job: Array, target: int) -> bool:
    _call(functions[_CREATE], state, (functions[_VERSION], functions[_DECODER_BYTES]))
    _call(functions[_MEM_SRC], state, (job[ADDRESS], job[SIZE]))
    _call(functions[_READ_HEADER], state, (1, 0))
    if _load32(state + _IMAGE_HEIGHT) != job[HEIGHT] or _load32(state + _IMAGE_WIDTH) != job[WIDTH]:
        return False
    _store32(state + _OUT_SPACE, _GREY if job[CHANNELS] == 1 else _RGB)
    _store32(state + _SCALE_NUM, 1)
    _store32(state + _SCALE_DENOM, job[REDUCTION])
    _call(functions[_START], state, (0, 0))
    height, width = _load32(state + _OUT_HEIGHT), _load32(state + _OUT_WIDTH)
    if height < job[BOTTOM] or width < job[RIGHT]:
        return False
    # Where a progressive file lacks scans, blocks are smoothed, and otherwise at a region's edge.
    bits = i64(load64(state + _COEF_BITS))
    for at in range(_COEFFICIENTS * _load32(state + _COMPONENTS) if bits else 0):
        if _load32(bits + 4 * at):
            return False

    left = max(min(job[LEFT] - 1, width - _LEAST_WIDTH), 0)
    _store32(state + _LEFT, left)
    _store32(state + _WIDTH, min(max(job[RIGHT] + 1, left + _LEAST_WIDTH), width) - left)
    _call(functions[_CROP], state, (state + _LEFT, state + _WIDTH))
    if _load32(state + _WIDTH) > job[RIGHT] - job[LEFT] + SPARE_COLUMNS:
        return False
    stride = _load32(state + _WIDTH) * job[CHANNELS]
    if job[TOP]:
        _call(functions[_SKIP], state, (job[TOP], 0))
    _read_lines(functions, state, job[BOTTOM], target, stride)

    end = job[ADDRESS] + job[SIZE]
    if load8(end - 2) != 0xFF or load8(end - 1) != 0xD9:  # It may be cut short further down.
        if height - job[BOTTOM] > 1:
            _call(functions[_SKIP], state, (height - job[BOTTOM] - 1, 0))
        _read_lines(functions, state, height, target + (job[BOTTOM] - job[TOP]) * stride, stride)
        _call(functions[_FINISH], state, (0, 0))
    return True


@allocation_free
def decode_region(functions: Array, state: int, job: Array, target: int) -> tuple[int, int]:
    """Gives the first column and the width of what was decoded, which is 0 for any flaw.

    ``target`` needs room for the box, with SPARE_COLUMNS and one more row.
    """
    _call(functions[_STD_ERROR], state + _ERRORS, (0, 0))
    store64(state + _ERR, u64(state + _ERRORS))
    _jump_on_faults(state)
    if _has_jumped(state) or not _decode(functions, state, job, target):
        _store32(state + _WIDTH, 0)
    _call(functions[_DESTROY], state, (0, 0))
    return _load32(state + _LEFT), _load32(state + _WIDTH)
