"""The checks of a codec."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import CodecAdapter, Codecs
from feedline.contract.values.copies import is_identical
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
    name = findings.name_of(codec)
    if isinstance(codec, str):
        first, *wrappers = Codecs()(codec).parts
        if wrappers:
            raise ValueError(f"check_codec takes one codec at a time, not the chain {codec!r}")
        codec = first.codec
    codec = codec() if isinstance(codec, type) or not hasattr(codec, "decode") else codec
    if not len(values):
        raise ValueError("check_codec needs at least one value")
    trial = _Trial(CodecAdapter(codec, name), values, lossy)
    checks: findings.Checks = {
        "encoding": (trial.encoding, "return bytes from encode"),
        "round trip": (
            trial.round_trip,
            "store all that decode needs, dtype and shape too, or give lossy=True",
        ),
        "repeating": (trial.repeating, "write no times or counters, and keep no state"),
        "global randomness": (lambda: findings.uses_globals(trial.round_trip), "use none"),
        "mutation": (trial.mutation, "work on a copy"),
        "threads": (trial.threads, "share no buffers between calls, or do not set thread_safe"),
        "batches": (trial.batches, "give just what encode and decode give, in new memory"),
        "claims": (trial.claims, "return False for values that it does not hold exactly"),
        "pickling": (trial.pickling, "hold no open files or locks"),
    }
    findings.conclude(f"Codec {name}", findings.run(checks))


class _Trial:
    def __init__(self, adapter: CodecAdapter, values: Sequence[Any], lossy: bool) -> None:
        self._adapter, self._codec, self._traits = adapter, adapter.codec, adapter.traits
        self._values, self._numbers = values, range(len(values))
        self._lossy = lossy or adapter.traits.lossy
        #: What the first check got from ``encode``, for the others to compare with.
        self._encoded: list[bytes] = []

    def _encode(self, codec: Any, number: int) -> Any:
        return codec.encode(copy.deepcopy(self._values[number]))

    def _decoded_again(self, codec: Any, number: int) -> Any:
        return codec.decode(bytes(self._encode(codec, number)))

    def _comes_back(self, codec: Any, number: int) -> bool:
        value, found = self._values[number], self._decoded_again(codec, number)
        if isinstance(value, np.ndarray):
            layout = getattr(found, "dtype", 0), np.shape(found)
            if (value.dtype, value.shape) != layout:
                return False
        return self._lossy or same_values(value, found)

    def _first_change(self, codec: Any) -> str | None:
        changed = [number for number in self._numbers if not self._comes_back(codec, number)]
        return f"value {changed[0]} comes back changed" if changed else None

    def encoding(self) -> str | None:
        self._encoded = encoded = [self._encode(self._codec, number) for number in self._numbers]
        wrong = [each for each in encoded if not isinstance(each, bytes | bytearray | memoryview)]
        return f"encode returned a {type(wrong[0]).__name__}" if wrong else None

    def round_trip(self) -> str | None:
        return self._first_change(self._codec)

    def repeating(self) -> str | None:
        backwards = [self._encode(self._codec, number) for number in reversed(self._numbers)]
        is_same = backwards[::-1] == self._encoded
        return None if is_same else "a value is encoded to other bytes the next time"

    def mutation(self) -> str | None:
        copies = copy.deepcopy(list(self._values))
        for value in copies:
            self._codec.encode(value)
        return None if same_values(copies, list(self._values)) else "encode changes its argument"

    def threads(self) -> Outcome:
        if not self._traits.thread_safe:
            return findings.NOT_THREAD_SAFE
        count = len(self._values)
        fine = all(findings.on_threads(lambda n: self._comes_back(self._codec, n % count), 32))
        return None if fine else "a value comes back changed on several threads"

    def batches(self) -> Outcome:
        if not (self._traits.encode_batch or self._traits.decode_batch):
            return Skipped("It has neither encode_batch nor decode_batch.")
        at_once = self._adapter.encode(stack(copy.deepcopy(list(self._values))))
        if list(map(bytes, at_once)) != list(map(bytes, self._encoded)):
            return "encode_batch gives other bytes than encode"
        members = as_members(self._encoded)
        tar = members.joined()
        column = self._adapter.decode(Members(tar, members.sizes))
        tar[:] = 0  # As when it is closed: members are valid during the call only.
        column = map(bytes, column) if isinstance(column, Members) else column
        expected = (self._codec.decode(bytes(member)) for member in self._encoded)
        if all(map(is_identical, expected, column)):
            return None
        return "decode_batch gives other values than decode, or views of its input"

    def claims(self) -> Outcome:
        if (holds := self._traits.holds) is None:
            return Skipped("It has no feedline_holds.")
        for number, value in enumerate(self._values):
            # The bytes of a file are held as that file, and come back decoded.
            is_file = isinstance(value, bytes) and self._encoded[number] == value
            if not holds(value) or is_file:
                continue
            if not is_identical(value, self._decoded_again(self._codec, number)):
                return f"feedline_holds is true for value {number}, which comes back changed"
        return None

    def pickling(self) -> str | None:
        return self._first_change(findings.pickled(self._codec))
