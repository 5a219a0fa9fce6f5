"""The compiled part of the Gaussian source."""

from feedline.core.batch import Array
from feedline.kernels.jit import U64, kernel
from feedline.kernels.random import draw, fill_normal, subkey, unit


@kernel
def draw_labels(key: U64, indices: Array, thresholds: Array, labels: Array) -> None:
    for row in range(len(indices)):
        sample_key = subkey(key, indices[row])
        for place in range(labels.shape[1]):
            chance = unit(draw(sample_key, place))
            label, span = 0, len(thresholds) + 1
            while span > 1:
                half = span >> 1
                label += half * (thresholds[label + half - 1] <= chance)
                span -= half
            labels[row, place] = label


@kernel
def draw_features(key: U64, indices: Array, labels: Array, means: Array, x: Array) -> None:
    places, digits = labels.shape[1], means.shape[1]
    for row in range(len(indices)):
        values = x[row]
        fill_normal(subkey(key, indices[row]), values)
        if len(means) == 0:
            continue
        digit = 0
        for start in range(0, len(values), places):
            for place in range(places):
                values[start + place] += means[labels[row, place], digit]
            digit = digit + 1 if digit + 1 < digits else 0
