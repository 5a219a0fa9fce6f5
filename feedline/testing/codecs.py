"""The checks of a codec."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import CodecAdapter, Codecs
from feedline.contract.exactness import is_identical
from feedline.core.batch import same_values, stack
from feedline.storage.members import Members, as_members
from feedline.testing import findings
from feedline.testing.findings import Outcome, Skipped


def check_codec(codec: Any, values: Sequence[Any], /, *, lossy: bool = False) -> None:
    """Check that a codec gives values back unchanged, and always encodes them to the same bytes.

    It also looks for draws from the global generators, changes to the values that it is given, and
    failure on threads or after pickling. If the codec has ``encode_batch``, ``decode_batch`` or
    ``feedline_holds``, they are compared with ``encode`` and ``decode``.

    Args:
        codec: A registered extension, with any arguments as in ``"png(level=1)"``, a codec's class
            or factory, or a codec itself.
        values: One or more values that it should be able to store.
        lossy: Whether values may come back changed. Arrays must still keep their dtype and shape.
            This is implied if the codec sets ``feedline_lossy``.

    Raises:
        AssertionError: If any check fails. It lists each fault and how to fix it.
        ValueError: If there are no values, or the extension is unknown.

    Example:
        >>> from feedline.testing import check_codec
        >>> check_codec("json", [{"a": 1}, ["b"]])
    """
    name = codec if isinstance(codec, str) else getattr(codec, "__name__", type(codec).__name__)
    if isinstance(codec, str):
        first, *wrappers = Codecs()(codec).parts
        if wrappers:
            raise ValueError(f"check_codec takes one codec at a time, not the chain {codec!r}")
        codec = first.codec
    codec = codec() if isinstance(codec, type) or not hasattr(codec, "decode") else codec
    if not len(values):
        raise ValueError("check_codec needs at least one value")
    adapter = CodecAdapter(codec, name)
    traits = adapter.traits
    lossy = lossy or traits.lossy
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

    def threads() -> Outcome:
        if not traits.thread_safe:
            return findings.NOT_THREAD_SAFE
        fine = all(findings.on_threads(lambda n: returns(n % len(values)), 32))
        return None if fine else "a value comes back changed on several threads"

    def batches() -> Outcome:
        if not (traits.encode_batch or traits.decode_batch):
            return Skipped("It has neither encode_batch nor decode_batch.")
        at_once = adapter.encode(stack(copy.deepcopy(list(values))))
        if list(map(bytes, at_once)) != list(map(bytes, encoded)):
            return "encode_batch gives other bytes than encode"
        members = as_members(encoded)
        tar = members.joined()
        column = adapter.decode(Members(tar, members.sizes))
        tar[:] = 0  # As when it is closed: members are valid during the call only.
        column = map(bytes, column) if isinstance(column, Members) else column
        expected = (codec.decode(bytes(member)) for member in encoded)
        same = all(map(is_identical, expected, column))
        return (
            None if same else "decode_batch gives other values than decode, or views of its input"
        )

    def claims() -> Outcome:
        if (holds := traits.holds) is None:
            return Skipped("It has no feedline_holds.")
        for number, value in enumerate(values):
            # The bytes of a file are held as that file, and come back decoded.
            is_file = isinstance(value, bytes) and encoded[number] == value
            if (
                holds(value)
                and not is_file
                and not is_identical(value, codec.decode(bytes(encode(number))))
            ):
                return f"feedline_holds is true for value {number}, which comes back changed"
        return None

    checks: findings.Checks = {
        "encoding": (encoding, "return bytes from encode"),
        "round trip": (
            round_trip,
            "store all that decode needs, dtype and shape too, or give lossy=True",
        ),
        "repeating": (repeating, "write no times or counters, and keep no state"),
        "global randomness": (lambda: findings.uses_globals(round_trip), "use none"),
        "mutation": (mutation, "work on a copy"),
        "threads": (threads, "share no buffers between calls, or do not set thread_safe"),
        "batches": (batches, "give just what encode and decode give, in new memory"),
        "claims": (claims, "return False for values that it does not hold exactly"),
        "pickling": (lambda: round_trip(findings.pickled(codec)), "hold no open files or locks"),
    }
    findings.conclude(f"Codec {name}", findings.run(checks))
