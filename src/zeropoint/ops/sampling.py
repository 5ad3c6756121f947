"""Where a resize samples one axis, and with what weights. Positions are exact rationals."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from zeropoint.quant import Array

HALF = Fraction(1, 2)
#: The taps that are added plainly. Two axes of so many roundings cost 16-bit codes 0.27 steps.
RUN = 32


def long_sum(count: int, term: Callable[[int], Array]) -> Array:
    """Σ term(i) in float32, with an error that does not grow with `count`.

    Terms are added one by one in runs of `RUN`, and the runs by Kahan's rule: each starts from
    what was lost when the one before joined the total. An infinite total has lost nothing.
    """
    total = lost = np.array(-0.0, np.float32)
    with np.errstate(invalid="ignore"):
        for first in range(0, count, RUN):
            run = functools.reduce(np.add, map(term, range(first, min(first + RUN, count))), lost)
            before, total = total, total + run
            lost = np.nan_to_num(run - (total - before), posinf=0, neginf=0)
    return total


def intended(number: float) -> Fraction:
    """A simple fraction that rounds to the same float32, such as 3/5 for 0.6."""
    exact = Fraction(float(np.float32(number)))
    guesses = (exact.limit_denominator(1 << bits) for bits in range(0, 24, 2))
    return next((guess for guess in guesses if np.float32(float(guess)) == exact), exact)


@dataclass(frozen=True, eq=False)
class Taps:
    """Output j is Σ weights[j, t] · input[indices[j, t]] / denominator, plus the border's share.

    Every index lies in the input. Where the weights add up to less than the denominator,
    `outside` is the rest.
    """

    indices: Array
    #: float64; whole numbers, except for cubic and antialiasing filters.
    weights: Array
    denominator: float
    outside: Array

    @classmethod
    def of(cls, indices: Array, weights: Array, denominator: float, lost: Array) -> "Taps":
        """Taps whose weight goes to the border wherever `lost` holds."""
        weights = weights.astype(np.float64)
        return cls(indices, weights * ~lost, denominator, (weights * lost).sum(axis=1))


@dataclass(frozen=True)
class Line:
    """The positions `start + j · step` of `outputs` samples among `size` inputs."""

    start: Fraction
    step: Fraction
    outputs: int
    size: int

    def numerators(self, shift: Fraction = Fraction(0)) -> tuple[Array, int]:
        """The positions plus `shift`, over their common denominator."""
        start = self.start + shift
        denominator = math.lcm(start.denominator, self.step.denominator)
        first, step = int(start * denominator), int(self.step * denominator)
        fits = abs(first) + abs(step) * self.outputs + denominator * self.size < 2**62
        return first + step * np.arange(
            self.outputs, dtype=np.int64 if fits else object
        ), denominator

    def beyond(self) -> Array:
        """[output, 1]: whether the position lies before the first input or after the last."""
        positions, denominator = self.numerators()
        return np.asarray((positions < 0) | (positions > (self.size - 1) * denominator))[:, None]

    def nearest(self, rounding: str) -> tuple[Array, Array, int]:
        """Indices, weights and denominator, as the other filters give them too."""
        shift = {"round_prefer_ceil": HALF, "round_prefer_floor": -HALF}.get(rounding, Fraction(0))
        positions, denominator = self.numerators(shift)
        upward = rounding in ("ceil", "round_prefer_floor")
        indices = -(-positions // denominator) if upward else positions // denominator
        return indices[:, None], np.ones((self.outputs, 1)), 1

    def linear(self) -> tuple[Array, Array, int]:
        positions, denominator = self.numerators()
        left, fraction = positions // denominator, positions % denominator
        indices = np.stack([left, left + (fraction > 0)], axis=1)
        return indices, np.stack([denominator - fraction, fraction], axis=1), denominator

    def area(self) -> tuple[Array, Array, int]:
        """Weigh each input by its overlap with the span from one position to the next."""
        starts, unit = self.numerators()
        length = int(self.step * unit)
        taps = int(((starts + length - 1) // unit - starts // unit).max()) + 1
        starts = starts[:, None]
        indices = starts // unit + np.arange(taps)
        overlap = np.minimum((indices + 1) * unit, starts + length) - np.maximum(
            indices * unit, starts
        )
        return indices, np.maximum(overlap, 0), length

    def filtered(
        self, shape: Callable[[Array], Array], radius: int, stretch: float, inside_only: bool
    ) -> tuple[Array, Array, int]:
        """Weigh the inputs by `shape` of their distance over `stretch`, normalised."""
        positions, denominator = self.numerators()
        reach = math.ceil(radius * stretch)
        offsets = np.arange(1 - reach, reach + 1)
        indices = (positions // denominator)[:, None] + offsets
        fractions = np.asarray(positions % denominator / denominator, np.float64)
        weights = shape(np.abs(offsets - fractions[:, None]) / stretch)
        if inside_only:
            weights = weights * ((indices >= 0) & (indices < self.size))
        totals = np.add.accumulate(weights, axis=1)[:, -1:]
        return indices, weights / np.where(totals == 0, 1, totals), 1


def triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - distance, 0))


def cubic(a: float, distance: Array) -> Array:
    """Keys' interpolating cubic, whose slope at distance 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
