"""Whether a value has come back from a codec as it went in."""

from typing import Any

import numpy as np

from feedline.contract.values import as_array, in_native_order
from feedline.core.batch import NUMBERS, same_values


def is_identical(value: Any, back: Any) -> bool:
    """Arrays must keep their dtype and shape, and containers their kind; numbers go by value."""
    value, back = as_array(value), as_array(back)
    if isinstance(value, np.ndarray):
        if not isinstance(back, np.ndarray | np.generic):
            return False
        dtypes = {in_native_order(np.asarray(each)).dtype for each in (value, back)}
        return len(dtypes) == 1 and same_values(value, back)
    if isinstance(value, dict):
        return (
            isinstance(back, dict)
            and value.keys() == back.keys()
            and all(is_identical(item, back[key]) for key, item in value.items())
        )
    if isinstance(value, list | tuple):
        if isinstance(back, np.ndarray):
            # A list of numbers is an array in any field, except when it is empty.
            return not value and back.shape == (0,)
        same_kind = isinstance(back, list if isinstance(value, list) else tuple)
        return same_kind and len(value) == len(back) and all(map(is_identical, value, back))
    if isinstance(value, NUMBERS):
        # As Python's numbers, which NumPy would round before comparing.
        both = [each.item() if isinstance(each, np.generic) else each for each in (value, back)]
        return isinstance(back, NUMBERS) and (both[0] == both[1] or all(n != n for n in both))
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__:  # Nothing more can be known of it.
        return kind is type(back)
    try:
        return not isinstance(back, np.ndarray) and bool(np.all(value == back))
    except Exception:  # As a dataclass of arrays does when it is compared.
        return kind is type(back)
