"""Arrange weights so that sums of their products with bytes fit 16 bits.

A bin is a set of weights whose products are added in 16 bits. Activations lie between 0 and 255,
so the sum fits, whatever they are, if the bin's positive weights add up to at most 128 and its
negative ones to at least −128. Trained weights are mostly small, and of either sign, so nearly
every window of them can be dealt into such bins. What does not fit is left over for later.

Arrays here are [slot, filter, window]. A window's filters all share one order of its slots.
"""

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.lang import ceil_div, round_up
from zeropoint.quant import Array

CAPACITY = 128
#: The most swaps that are tried for a window, and the share of windows not worth another round.
_ROUNDS, _FEW = 24, 0.002
#: The weights that are enough to judge a layer by.
_SAMPLE = 1 << 13


def _sizes(weights: Array) -> Array:
    """What each weight takes of a bin, as if the two signs were separate filters."""
    return np.concatenate([weights.clip(0, 127), (-weights).clip(0, 128)], axis=1)


def _sums(sizes: Array, size: int) -> Array:
    return np.asarray(sizes.reshape(-1, size, *sizes.shape[1:]).sum(1, np.int16))


def _excess(sums: Array) -> Array:
    """By how much sums overflow, over all the filters."""
    return np.asarray(np.maximum(sums - CAPACITY, 0).sum(-2, np.int16))


def crowding(codes: Array, zero_points: ArrayLike) -> dict[int, float]:
    """By size, the share of bins that would overflow as they come, in a sample of the filters."""
    some = slice(None, None, ceil_div(codes.size, _SAMPLE))
    centres = np.broadcast_to(zero_points, len(codes))[some].astype(np.int16)
    weights = codes.reshape(len(codes), -1)[some] - centres[:, None]
    sizes = _sizes(np.resize(weights, (1, 1, round_up(weights.size, 4)))).reshape(2, -1, 4).T
    return {size: float((_sums(sizes, size) > CAPACITY).any(-1).mean()) for size in (2, 4)}


def deal(weights: Array, size: int) -> Array:
    """Reorder the slots in place, so that few bins of `size` consecutive ones overflow.

    The result [slot, window] says where each came from. Each round takes a weight out of every
    window's fullest bin, and swaps it for the one that leaves the least excess.
    """
    slots, _, count = weights.shape
    order = np.repeat(np.arange(slots, dtype=np.uint8)[:, None], count, axis=1)
    sizes, windows, rng = _sizes(weights), np.arange(count), np.random.default_rng(0)
    bins = np.arange(slots)[:, None] // size
    for _ in range(_ROUNDS):
        sums = _sums(sizes, size)
        excess = _excess(sums)
        crowded = np.flatnonzero(excess.any(0))
        if len(crowded) <= _FEW * count:
            break
        sizes, sums, excess = (a.take(crowded, -1) for a in (sizes, sums, excess))
        windows, each = windows[crowded], np.arange(len(crowded))
        fullest = excess.argmax(0)
        # At random, so that a window is not caught between two orders.
        leaving = fullest * size + rng.integers(0, size, len(each))
        change = sizes - sizes[leaving, :, each].T.copy()
        after = _excess(sums[fullest, :, each].T.copy() + change)
        after += _excess(sums.repeat(size, 0) - change) - excess.repeat(size, 0)
        coming = np.where(bins == fullest, np.iinfo(np.int16).max, after).argmin(0)
        for array, columns in ((sizes, each), (weights, windows), (order, windows)):
            a, b = (leaving, ..., columns), (coming, ..., columns)
            array[a], array[b] = array[b], array[a]
    return order


def fit(weights: Array, size: int) -> Array:
    """As much of the weights as fits into bins of `size` consecutive slots."""
    sizes = _sizes(weights)
    bins = sizes.reshape(-1, size, *sizes.shape[1:])
    room = np.full_like(bins[:, 0], CAPACITY)
    for slot in bins.swapaxes(0, 1):
        np.minimum(slot, room, out=slot)
        room -= slot
    positive, negative = np.split(sizes, 2, axis=1)
    return np.asarray(positive - negative)
