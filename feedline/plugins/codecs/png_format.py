"""What reading and writing PNG files share."""

from typing import Any

from feedline.kernels.jit import i32, inlined

SIGNATURE = b"\x89PNG\r\n\x1a\n"


@inlined
def predicted(kind: int, left: Any, up: Any, corner: Any) -> Any:
    """What a filter from 1 to 4 expects a byte to be, from those of the neighbouring pixels."""
    if kind < 4:
        return i32(left if kind == 1 else up if kind == 2 else (i32(left) + i32(up)) >> 1)
    from_left, from_up = abs(i32(up) - i32(corner)), abs(i32(left) - i32(corner))
    from_corner = abs(i32(left) + i32(up) - 2 * i32(corner))
    nearer = left if from_left <= from_up else up
    return i32(nearer if min(from_left, from_up) <= from_corner else corner)
