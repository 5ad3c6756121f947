"""The three fixed-point forms of the logistic function and of tanh, and 16-bit interpolation."""

from collections.abc import Callable

import numpy as np

from zeropoint.ops import portable
from zeropoint.quant import Array
from zeropoint.quant.fixed_point import exp_of_negative, reciprocal_of_one_plus
from zeropoint.quant.rescaling import round_away


def series_sigmoid(x: Array, fraction_bits: int, width: int) -> Array:
    """The result has `width` fraction bits."""
    one = 1 << width
    upper = reciprocal_of_one_plus(exp_of_negative(-np.abs(x), fraction_bits, width), width)
    return np.select([x > 0, x < 0], [upper, one - 1 - upper], one // 2)


def series_tanh(x: Array, fraction_bits: int, width: int) -> Array:
    """From tanh x = 2 · sigmoid 2x − 1. The result has `width` fraction bits."""
    one, upper = 1 << width, series_sigmoid(np.abs(x), fraction_bits - 1, width)
    return np.asarray(np.sign(x) * np.where(upper == one - 1, upper, 2 * upper - one))


#: What the peers' table adds to each ⌊65536 · sigmoid(i/24)⌋, to suit linear interpolation.
_CORRECTIONS = (
    "0110101011111111111111111111221112121111111211111111111111111111"
    "1011101011111111111110111100011001111101000110111011101100010011"
    "0101001100011010111110111100110010000001010001000110101001110000"
    "0111001101101010101001011011001100110001100001110000011111000001"
)


def _interpolate(size: Array, bits: int, beyond: int) -> Array:
    """sigmoid(size / 2^bits / 24), with 16 + `bits` fraction bits."""
    table = (65536 / (1 + portable.exp(np.arange(256) / -24))).astype(np.int64)
    table += np.array(list(_CORRECTIONS), np.int64)
    index, rest = np.minimum(size >> bits, 254), size % (1 << bits)
    inside = (table[index] << bits) + rest * (table[index + 1] - table[index])
    return np.where(size >> bits < 255, inside, beyond << bits)


def table_sigmoid(x: Array) -> Array:
    """From steps of 1/(3 · 4096) to 15 fraction bits."""
    upper = (_interpolate(np.abs(x), 9, 65534) + 512) >> 10
    return np.asarray(np.where(x < 0, 32768 - upper, upper))


def table_tanh(x: Array) -> Array:
    """From steps of 1/(3 · 4096) to 15 fraction bits."""
    upper = (_interpolate(np.abs(x), 8, 65535) - 2**23 + 128) >> 8
    return np.asarray(np.sign(x) * upper)


def interpolated(
    function: Callable[[Array], Array], ends: Array, steps_per_unit: float, x: Array
) -> Array:
    """A function at int16 codes that span `ends`, from 513 samples taken in their type.

    Each sample takes on half of the error at the middle of its interval.
    """
    first, last = ends
    step = (last - first) / 512
    points = first + np.arange(513, dtype=ends.dtype) * step
    samples, middles = (
        function(p) * ends.dtype.type(steps_per_unit) for p in (points, points + step / 2)
    )
    error = round_away((samples[1:] + round_away(samples[:-1])) / 2) - round_away(middles[:-1])
    table = round_away(samples) - np.append(round_away(error / 2), 0)
    table = np.clip(np.nan_to_num(table), -32768, 32767).astype(np.int64)
    index = 256 + (x >> 7)
    return np.asarray(table[index] + (((table[index + 1] - table[index]) * (x & 127) + 64) >> 7))
