"""The compiled part of ``mixup``."""

import math
from typing import Any

import numpy as np

from feedline.core.batch import Array, Keys
from feedline.kernels.jit import U64, brief_kernel, f32, helper, kernel
from feedline.kernels.pixels import store
from feedline.kernels.random import draw, normal_pair, subkey, unit


@helper
def _log_gamma_draw(key: U64, shape: float) -> float:
    """By Marsaglia and Tsang's method. A logarithm, since a small shape's draws underflow."""
    centre, number = shape + 2 / 3, 1
    while True:
        normal = float(normal_pair(draw(key, number))[0])
        cube, chance = (1 + normal / math.sqrt(9 * centre)) ** 3, 1 - unit(draw(key, number + 1))
        if cube > 0 and math.log(chance) < normal**2 / 2 + centre * (1 - cube + math.log(cube)):
            return math.log(centre * cube) + math.log(1 - unit(draw(key, 0))) / shape
        number += 2


@brief_kernel
def beta_draws(keys: Keys, alphas: Array) -> Array:
    """One from Beta(alpha, alpha) for each key."""
    out = np.empty(len(keys))
    for row in range(len(keys)):
        first = _log_gamma_draw(subkey(keys[row], 0), alphas[row])
        second = _log_gamma_draw(subkey(keys[row], 1), alphas[row])
        out[row] = 1 / (1 + math.exp(min(second - first, 700)))
    return out


@kernel
def mix(own: Array, other: Array, shares: Array, boxes: Array, highest: Any, out: Array) -> None:
    """Of N×planes×H×W: a blend with ``shares`` of a row's own, and then a box of the other."""
    for row in range(len(own)):
        share, rest = f32(shares[row]), f32(1 - shares[row])
        first, second, target = own[row].ravel(), other[row].ravel(), out[row].ravel()
        if rest:
            for at in range(len(target)):
                store(target, at, share * f32(first[at]) + rest * f32(second[at]), highest)
        else:
            for at in range(len(target)):
                target[at] = first[at]
        top, left, bottom, right = boxes[row]
        for plane in range(own.shape[1]):
            for y in range(top, bottom):
                line, pasted = out[row, plane, y, left:], other[row, plane, y, left:]
                for x in range(right - left):
                    line[x] = pasted[x]
