"""Dividing whole numbers in hot loops."""

from feedline.kernels.jit import i64, inlined


@inlined
def quotient(number: int, divisor: int) -> int:
    """Floats divide several times faster, and exactly enough below 2**52. Neither is negative."""
    return i64(number / divisor) if number < 2**52 else number // divisor
