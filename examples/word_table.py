"""Moving words to the cells of LightRNN's table in which a model predicts them best."""

import torch
from torch import Tensor


def cells_of(table: Tensor) -> Tensor:
    """The row and column of each word."""
    return (table >= 0).nonzero()[table[table >= 0].argsort()]


def reallocated(table: Tensor, costs: Tensor) -> Tensor:
    """``costs`` is words×2×side: the loss of each word in each row, and in each column."""
    side, new = len(table), torch.full_like(table, -1)
    rows = _assigned(costs[:, 0], room=side)
    for row in range(side):
        words = (rows == row).nonzero()[:, 0]
        new[row, _assigned(costs[words, 1], room=1)] = words
    return min(table, new, key=lambda each: float(costs.gather(2, cells_of(each)[..., None]).sum()))


def _assigned(costs: Tensor, room: int) -> Tensor:
    """Greedy: the word that gains the most from a place gets it, while the place has room."""
    count, side = costs.shape
    places, left = [-1] * count, [room] * side
    for pair in (costs - costs.mean(1, keepdim=True)).flatten().argsort(stable=True).tolist():
        word, place = divmod(pair, side)
        if places[word] < 0 and left[place]:
            places[word], left[place] = place, left[place] - 1
    return torch.tensor(places, dtype=torch.int64)
