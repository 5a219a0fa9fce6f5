"""Weights for samples that hold several classes, so that the delivered shares meet a target.

This is a linear program: the least total variation, with a cap and a floor on each weight. With a
little entropy added, the solution is as even as it can be, and each weight is the exponential of a
price for each class. So only the prices are searched for, each with its own step size (Rprop).

Every rank fits for itself and must get the same bits. Hence no BLAS, no library's exponential, and
sums in one order.
"""

import math

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.terminal import progress
from feedline.kernels.jit import kernel

_MOST_ROUNDS, _PATIENCE = 800, 100
_NEAR_ENOUGH = 1e-4
#: For each doubling of the cap. The entropy then costs at most 0.03 of total variation.
_PRICE_LIMIT = 12
#: A class that is further off may have a higher price, so that a surplus is shared out evenly.
_EVENNESS = 0.25
_LEAST_FULLNESS, _DAMPING = 0.1, 0.05
_LARGEST_EXPONENT, _SQUARINGS = 300, 10


def fitted_weights(
    starts: Indices,
    members: Array,
    amounts: Array,
    target: Array,
    draws: float,
    cap: float,
    floor: float,
) -> tuple[Array, Array]:
    """For samples numbered from 0: weights that add up to ``draws``, and the shares that they give.

    Class c has ``amounts[starts[c]:starts[c + 1]]`` in ``members[starts[c]:starts[c + 1]]``.
    """
    count = int(members.max()) + 1
    amounts = amounts * (count / np.cumsum(amounts)[-1])
    limit = _PRICE_LIMIT * math.ceil(min(cap, draws)).bit_length()
    prices, steps, last_way = np.zeros(len(target)), np.full(len(target), 0.1), 0.0
    usual = target
    best: tuple[float, Array, Array] = math.inf, target, target
    waited = 0
    with progress("Fitting weights to the shares", 0) as advance:
        for _ in range(_MOST_ROUNDS):
            # A share is a ratio, so what counts is a class's price above that of the usual mix.
            margins = prices - math.fsum(prices * usual)
            weights = _bounded(_values(starts, members, amounts, margins, count), draws, cap, floor)
            totals = _totals(starts, members, amounts, weights)
            shares = totals / math.fsum(totals)
            misses = target - shares
            loss = math.fsum(abs(misses)) + _EVENNESS * math.fsum(misses * misses)
            waited = 0 if loss < best[0] - _NEAR_ENOUGH else waited + 1
            best = min(best, (loss, weights, shares), key=lambda each: each[0])
            if loss < _NEAR_ENOUGH or waited > _PATIENCE:
                break
            # Prices are for an average sample, and the drawn ones may hold less of any class.
            fullness = min(max(math.fsum(totals) / draws, _LEAST_FULLNESS), 1)
            bounds = limit / fullness * (1 + _EVENNESS * abs(misses) / abs(misses).max())
            way = np.sign(np.sign(misses) * bounds - prices)
            turned = way * last_way < 0
            steps = np.minimum(np.where(turned, steps * 0.5, steps * 1.2), limit / 8)
            last_way = way * ~turned
            prices = prices + steps * way
            usual = usual + _DAMPING * (shares - usual)
            advance(1)
    return best[1:]


def _bounded(values: Array, draws: float, cap: float, floor: float) -> Array:
    """``clip(values * scale, floor, cap)``, with the scale at which those add up to ``draws``."""
    ordered, raised = np.sort(values), 0
    while True:
        # The sum is the least of these lines, one for each number of values that are capped.
        below, left = np.cumsum(ordered[raised:]), draws - raised * floor
        scale = ((left - cap * np.arange(len(below))[::-1]) / below).max()
        # Raising some lowers the scale, which may bring more below the floor.
        now = min(int(np.searchsorted(ordered, floor / scale)), len(values) - 1)
        if now <= raised:
            return np.asarray(np.clip(values * scale, floor, cap))
        raised = now


@kernel
def _values(starts: Indices, members: Array, amounts: Array, prices: Array, count: int) -> Array:
    """About the exponential of each sample's price."""
    values = np.zeros(count)
    for code in range(len(prices)):
        for entry in range(starts[code], starts[code + 1]):
            values[members[entry]] += prices[code] * amounts[entry]
    for index in range(count):
        value = 1 + min(max(values[index], -_LARGEST_EXPONENT), _LARGEST_EXPONENT) / 2**_SQUARINGS
        for _ in range(_SQUARINGS):
            value *= value
        values[index] = value
    return values


@kernel
def _totals(starts: Indices, members: Array, amounts: Array, weights: Array) -> Array:
    totals = np.empty(len(starts) - 1)
    for code in range(len(totals)):
        total = 0.0
        for entry in range(starts[code], starts[code + 1]):
            total += weights[members[entry]] * amounts[entry]
        totals[code] = total
    return totals
