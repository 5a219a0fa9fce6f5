"""Counter-based randomness for kernels: every draw is a function of a key and a number.

Saved orders and generated samples depend on these exact bits.
"""

import numpy as np

from feedline.core.batch import Array, Keys
from feedline.kernels.intrinsics import bits_of_float, float_of_bits, multiply_high
from feedline.kernels.jit import U64, brief_kernel, f32, i32, i64, inlined, u32, u64

GOLDEN = u64(0x9E3779B97F4A7C15)
MIX_1 = u64(0xBF58476D1CE4E5B9)
MIX_2 = u64(0x94D049BB133111EB)


@inlined
def scramble(value: U64) -> U64:
    """The SplitMix64 finaliser, a bijection on 64 bits."""
    value = (value ^ (value >> u64(30))) * MIX_1
    value = (value ^ (value >> u64(27))) * MIX_2
    return u64(value ^ (value >> u64(31)))


@inlined
def subkey(key: U64, number: int) -> U64:
    """An independent key for each number."""
    return scramble(scramble(u64(number) + GOLDEN) ^ u64(key))


@inlined
def draw(key: U64, number: int) -> U64:
    """The 64 random bits at place ``number`` in the stream of a key."""
    return scramble(u64(key) + (u64(number) + u64(1)) * GOLDEN)


@inlined
def below(bits: U64, bound: int) -> int:
    """A whole number in [0, bound) from 64 random bits."""
    return i64(multiply_high(u64(bits), u64(bound)))


@inlined
def unit(bits: U64) -> float:
    """A number in [0, 1) from 64 random bits."""
    return i64(bits >> u64(11)) * 2.0**-53


@inlined
def normal_pair(bits: U64) -> tuple[float, float]:
    """Two independent standard normal float32 values, by Box and Muller's method.

    Series stand in for the C library's log, sin and cos: they vectorise, and they round the
    same way on every platform.
    """
    uniform = (f32(i32(bits >> u64(33))) + f32(0.5)) * f32(2.0**-31)
    # Split into 2**exponent * mantissa, with the mantissa between the roots of 1/2 and 2.
    shifted = i32(i32(bits_of_float(uniform)) - i32(0x3F3504F3))
    mantissa = float_of_bits(u32((shifted & i32(0x7FFFFF)) + i32(0x3F3504F3)))
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    square = ratio * ratio
    series = f32(2) + square * (f32(2 / 3) + square * (f32(2 / 5) + square * f32(2 / 7)))
    logarithm = f32(i32(shifted >> i32(23))) * f32(0.6931471805599453) + ratio * series
    radius = np.sqrt(f32(-2) * logarithm)

    # Half of an angle within the right half-plane; the lowest bit picks the other half.
    half = f32(i32(bits & u64(0xFFFFFF00))) * f32(np.pi / 4 * 2.0**-31)
    square = half * half
    sine = half + half * square * (f32(-1 / 6) + square * (f32(1 / 120) - square * f32(1 / 5040)))
    cosine = f32(1) + square * (
        f32(-1 / 2) + square * (f32(1 / 24) + square * (f32(-1 / 720) + square * f32(1 / 40320)))
    )
    radius = -radius if bits & u64(1) else radius
    return radius * (f32(1) - f32(2) * sine * sine), radius * f32(2) * sine * cosine


@inlined
def fill_normal(key: U64, out: Array) -> None:
    """Fill a float32 vector with the standard normal values of a key."""
    pairs = len(out) // 2
    first, second = out[:pairs], out[pairs:]
    for index in range(pairs):
        first[index], second[index] = normal_pair(draw(key, index))
    if len(out) % 2:
        out[-1] = normal_pair(draw(key, pairs))[0]


def row_keys(key: int, numbers: Array) -> Keys:
    """One key for each of some positions or indices."""
    return _row_keys(u64(key), np.ascontiguousarray(numbers).astype(np.int64, copy=False))


@brief_kernel
def uniforms(keys: Keys, count: int) -> Array:
    """The first ``count`` numbers in [0, 1) of each key."""
    out = np.empty((len(keys), count))
    for row in range(len(keys)):
        for number in range(count):
            out[row, number] = unit(draw(keys[row], number))
    return out


@brief_kernel
def _row_keys(key: U64, numbers: Array) -> Keys:
    keys = np.empty(len(numbers), np.uint64)
    for row in range(len(numbers)):
        keys[row] = subkey(key, numbers[row])
    return keys
