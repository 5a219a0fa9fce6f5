"""Sources, stages and codecs as a stranger would write them."""

import numpy as np


class Doubles:
    """Float64 vectors, with a log of the calls."""

    def __init__(self):
        self.calls = []

    def encode(self, value):
        self.calls.append("encode")
        return value.tobytes()

    def decode(self, data):
        self.calls.append("decode")
        return np.frombuffer(data)

    def feedline_holds(self, value):
        return isinstance(value, np.ndarray) and value.dtype == np.float64 and value.ndim == 1

    def encode_batch(self, column):
        self.calls.append("encode_batch")
        return [row.data for row in map(np.ascontiguousarray, column)]

    def decode_batch(self, members):
        self.calls.append("decode_batch")
        assert all(member.readonly for member in members)
        return [np.frombuffer(member) for member in members]


class Bytes:
    """Says nothing of what it holds, and rounds what is not a byte."""

    def encode(self, value):
        return value.astype(np.uint8).tobytes()

    def decode(self, data):
        return np.frombuffer(data, np.uint8)


def claiming(function, **claims):
    vars(function).update(claims)
    return function


class Squares:
    def __init__(self, size: int = 100):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return {"x": np.float32(i * i), "label": i % 2}
