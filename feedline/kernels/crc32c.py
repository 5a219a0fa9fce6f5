"""CRC-32C (Castagnoli) inside kernels, so that bytes are checked while they are in cache.

x86 and Arm have an instruction for it. Other processors use a table.
"""

import platform
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types

from feedline.core.batch import Array
from feedline.kernels.intrinsics import (
    call_llvm,
    copy_bytes,
    instruction,
    load8,
    load64,
    prefetch,
    stream_line,
)
from feedline.kernels.jit import U64, helper, i64, inlined, kernel, u64

_POLYNOMIAL = 0x82F63B78
ALL_ONES = u64(0xFFFFFFFF)
# The instruction takes three cycles but starts one each cycle, so three lanes run side by side.
_LANE = 256
_STRIDE = 3 * _LANE
_LINE = 64
_LOOK_AHEAD = 3 * _STRIDE


def _byte_table() -> Array:
    table = np.arange(256, dtype=np.uint64)
    for _ in range(8):
        table = (table >> u64(1)) ^ ((table & u64(1)) * u64(_POLYNOMIAL))
    return table


def _lane_table() -> Array:
    """What each byte of a state becomes after a lane of zeros; the effects combine by xor."""
    states = np.arange(256, dtype=np.uint64) << np.array([[0], [8], [16], [24]], np.uint64)
    for _ in range(_LANE):
        states = (states >> u64(8)) ^ _BYTE_TABLE[states & u64(255)]
    return states.astype(np.uint32)


def _product(left: U64, right: U64) -> U64:
    """Of two polynomials, modulo the CRC's. The highest of 32 bits is the constant term."""
    product = u64(0)
    for bit in range(31, -1, -1):
        product ^= right * ((left >> u64(bit)) & u64(1))
        right = (right >> u64(1)) ^ ((right & u64(1)) * u64(_POLYNOMIAL))
    return product


def _zeros_table() -> Array:
    """The factor by which 1, 2, 4 and so on bytes of zeros change a state."""
    factors = [u64(1 << 23)]
    for _ in range(40):
        factors.append(_product(factors[-1], factors[-1]))
    return np.array(factors)


_BYTE_TABLE = _byte_table()
_LANE_TABLE = _lane_table()
_ZEROS_TABLE = _zeros_table()
helper(_product)


def _has_feature(name: str) -> bool:
    """Whether the processor that numba compiles for, which may not be the host's, has it."""
    if numba.config.CPU_FEATURES is not None:
        return f"+{name}" in numba.config.CPU_FEATURES.split(",")
    try:
        return bool(llvmlite.binding.get_host_cpu_features().get(name))
    except RuntimeError:
        return False


@inlined
def _feed_byte(state: U64, byte: U64) -> U64:
    return u64((state >> u64(8)) ^ _BYTE_TABLE[(state ^ u64(byte)) & u64(255)])


@inlined
def _feed_word_by_table(state: U64, word: U64) -> U64:
    for shift in range(0, 64, 8):
        state = _feed_byte(state, word >> u64(shift))
    return state


@instruction(types.uint64(types.uint64, types.uint64))
def _feed_word_on_x86(builder: Any, state: Any, word: Any) -> Any:
    return call_llvm(builder, "llvm.x86.sse42.crc32.64.64", state.type, state, word)


@instruction(types.uint64(types.uint64, types.uint64))
def _feed_word_on_arm(builder: Any, state: Any, word: Any) -> Any:
    narrow = builder.trunc(state, ir.IntType(32))
    fed = call_llvm(builder, "llvm.aarch64.crc32cx", narrow.type, narrow, word)
    return builder.zext(fed, state.type)


_feed_word: Any = _feed_word_by_table
if platform.machine() == "x86_64" and _has_feature("sse4.2"):
    _feed_word = _feed_word_on_x86
elif platform.machine() in ("aarch64", "arm64") and _has_feature("crc"):
    _feed_word = _feed_word_on_arm


@inlined
def _skip_lane(state: U64) -> U64:
    return u64(
        _LANE_TABLE[0, state & u64(255)]
        ^ _LANE_TABLE[1, (state >> u64(8)) & u64(255)]
        ^ _LANE_TABLE[2, (state >> u64(16)) & u64(255)]
        ^ _LANE_TABLE[3, state >> u64(24)]
    )


@helper
def feed(state: U64, source: int, count: int, target: int, upcoming: int, streams: int) -> U64:
    """Run ``count`` bytes through a CRC state, and copy them to ``target`` unless it is 0.

    A checksum starts from ALL_ONES and ends xor-ed with it. ``upcoming`` is the address that
    will be read after these bytes: hardware prefetchers cannot guess it. With ``streams`` the
    copy goes past the caches, to a target that starts on a cache line.

    Give constants as ``i64(0)``: a bare one makes numba compile this again.
    """
    done = 0
    while done + _STRIDE <= count:
        start = source + done
        ahead = done + _LOOK_AHEAD
        wanted = source + ahead if ahead < count else upcoming + (ahead - count)
        second = third = u64(0)
        for line in range(0, _LANE, _LINE):
            for lane in range(3):
                prefetch(wanted + 3 * line + lane * _LINE)
            for at in range(start + line, start + line + _LINE, 8):
                state = _feed_word(state, load64(at))
                second = _feed_word(second, load64(at + _LANE))
                third = _feed_word(third, load64(at + 2 * _LANE))
            for at in range(3 * line, 3 * (line + _LINE) if streams else 0, _LINE):
                stream_line(target + done + at, start + at)
        state = _skip_lane(_skip_lane(state) ^ second) ^ third
        if target and not streams:
            copy_bytes(target + done, start, _STRIDE)
        done += _STRIDE
    if target:
        copy_bytes(target + done, source + done, count - done)
    return feed_few(state, source + done, count - done)


@inlined
def feed_few(state: U64, source: int, count: int) -> U64:
    """For too few bytes to fill the lanes."""
    done = 0
    while done + 8 <= count:
        state = _feed_word(state, load64(source + done))
        done += 8
    while done < count:
        state = _feed_byte(state, load8(source + done))
        done += 1
    return state


@helper
def feed_known(state: U64, from_ones: U64, count: int) -> U64:
    """As ``feed``, without reading bytes that are known to take ALL_ONES to ``from_ones``."""
    state ^= ALL_ONES
    for power in range(len(_ZEROS_TABLE)):
        if (count >> power) & 1:
            state = _product(state, _ZEROS_TABLE[power])
    return state ^ from_ones


@kernel
def _extend(checksum: int, address: int, count: int) -> U64:
    return u64(feed(u64(checksum) ^ ALL_ONES, address, count, i64(0), address, i64(0)) ^ ALL_ONES)


def crc32c(data: bytes | Array, checksum: int = 0) -> int:
    """The checksum of some bytes, continuing from that of the bytes before them."""
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
    return int(_extend(checksum, array.ctypes.data, array.nbytes))
