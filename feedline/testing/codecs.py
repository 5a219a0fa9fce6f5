"""The checks of a codec."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.registry import registry
from feedline.core.batch import same_values
from feedline.testing import findings


def check_codec(codec: Any, values: Sequence[Any], /, *, lossy: bool = False) -> None:
    """Check a codec, given by extension, class or instance, on some values that it can hold."""
    name = codec if isinstance(codec, str) else getattr(codec, "__name__", type(codec).__name__)
    codec = registry().find("codec", codec).factory if isinstance(codec, str) else codec
    codec = codec() if isinstance(codec, type) or not hasattr(codec, "decode") else codec
    if not len(values):
        raise ValueError("check_codec needs at least one value")
    encoded: list[bytes] = []

    def encode(number: int, coder: Any = codec) -> Any:
        return coder.encode(copy.deepcopy(values[number]))

    def encoding() -> str | None:
        encoded.extend(map(encode, range(len(values))))
        wrong = [each for each in encoded if not isinstance(each, bytes | bytearray | memoryview)]
        return f"encode returned a {type(wrong[0]).__name__}" if wrong else None

    def returns(number: int, coder: Any = codec) -> bool:
        value = values[number]
        found = coder.decode(bytes(encode(number, coder)))
        if isinstance(value, np.ndarray):
            layout = getattr(found, "dtype", 0), np.shape(found)
            if (value.dtype, value.shape) != layout:
                return False
        return lossy or same_values(value, found)

    def round_trip(coder: Any = codec) -> str | None:
        changed = [number for number in range(len(values)) if not returns(number, coder)]
        return f"value {changed[0]} comes back changed" if changed else None

    def repeating() -> str | None:
        again = [encode(number) for number in reversed(range(len(values)))]
        return None if again[::-1] == encoded else "a value is encoded to other bytes the next time"

    def mutation() -> str | None:
        copies = copy.deepcopy(list(values))
        for value in copies:
            codec.encode(value)
        return None if same_values(copies, list(values)) else "encode changes its argument"

    def threads() -> str | None:
        safe = getattr(codec, "thread_safe", False) is True
        fine = not safe or all(findings.on_threads(lambda n: returns(n % len(values)), 32))
        return None if fine else "a value comes back changed on several threads"

    checks = {
        "encoding": (encoding, "return bytes from encode"),
        "round trip": (
            round_trip,
            "store all that decode needs, dtype and shape too, or give lossy=True",
        ),
        "repeating": (repeating, "write no times or counters, and keep no state"),
        "global randomness": (lambda: findings.uses_globals(round_trip), "use none"),
        "mutation": (mutation, "work on a copy"),
        "threads": (threads, "share no buffers between calls, or do not set thread_safe"),
        "pickling": (lambda: round_trip(findings.pickled(codec)), "hold no open files or locks"),
    }
    findings.conclude(f"Codec {name}", findings.run(checks))
