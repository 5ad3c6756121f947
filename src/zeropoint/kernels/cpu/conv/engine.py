"""The convolution kernel, and the interface of the matrix engines that do its work."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value, u8
from zeropoint.quant import Array, DType
from zeropoint.target import Dot

from .inputs import Band, Geometry, Input
from .results import Results

#: Bytes of one operand that can share the first-level cache with the other, and of activations
#: and results that can share the second-level cache with everything else.
NEAR, FAR = 16 << 10, 256 << 10


@dataclass(frozen=True)
class Engine(ABC):
    """Multiplies blocks of pixels by panels of filters."""

    dot: Dot
    #: The block: pixels by filters.
    height: int
    width: int
    #: A matrix row has `runs` runs, each covered by `steps` steps of `step` elements.
    runs: int
    steps: int
    step: int

    @property
    def word(self) -> DType:
        """A type as wide as one filter's weights for one dot product."""
        size = self.dot.depth * self.dot.weight.itemsize
        return np.dtype(f"{'u' if size <= 8 else 'V'}{size}")

    @property
    def panel_size(self) -> int:
        return self.runs * self.steps * self.step * self.width

    @property
    def together(self) -> int:
        """Rows of the matrix, and threads' shares of it, should start at multiples of this."""
        return 1

    @abstractmethod
    def cycles(self, g: Geometry, panels: int) -> float:
        """An estimate of the time for one image."""

    @abstractmethod
    def is_ragged(self, g: Geometry) -> bool:
        """Whether a row of results ends with pixels that take a path of their own."""

    def grain(self, g: Geometry) -> int:
        """The multiples of pixels at which threads may split a pointwise convolution."""
        return math.gcd(self.together, g.y[2])

    def load(self, site: Site[Any], weights: Array) -> tuple["Engine", Array]:
        """The engine with any constants of its own for these weights, and what `pack` gives."""
        return self, self.pack(weights)

    def pack(self, weights: Array) -> Array:
        """From [panel, filter, run, element] to the order in which they are read."""
        if weights.shape[3] != self.steps * self.step:
            padded = np.zeros((*weights.shape[:3], self.steps * self.step), weights.dtype)
            padded[..., : weights.shape[3]] = weights
            weights = padded
        # One dot product's weights stay together, so they move as one wide element.
        words = np.ascontiguousarray(weights).view(self.word)
        return self.arrange(words.reshape(*weights.shape[:2], self.runs * self.steps, -1))

    @abstractmethod
    def arrange(self, words: Array) -> Array:
        """Order [panel, filter, step, dot product] as `sweep` reads it. A view will do."""

    def start(self, k: CpuBuilder) -> None:  # noqa: B027
        """Set up, once per call of the kernel."""

    @abstractmethod
    def sweep(self, k: CpuBuilder, conv: "Convolution", band: Band, panels: Span) -> None:
        """Compute and store the results of a band and some panels."""


@dataclass(frozen=True)
class Convolution(CpuKernel):
    """A launch's columns are panels of filters; its rows are as the input says."""

    x: Input
    engine: Engine
    #: Both by panel.
    weights: Pointer
    bias: Pointer
    results: Results
    #: Room for two blocks of sums.
    buffers: Pointer
    #: The input channels of a group.
    channels: int
    #: Bytes of the next panel to request with each step; 0 if the weights stay in cache.
    lookahead: int
    #: Whether a block of pixels meets every panel in turn, or a panel every block of the band.
    panels_inside: bool
    ragged: bool
    #: How many panels meet all the bands before the next ones do, if not all.
    resident: Value | None = None

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        self.engine.start(k)
        if self.resident is None:
            self._cover(k, rows, columns)
            return
        with k.loop(*columns, self.resident) as first:
            self._cover(k, rows, Span(first, k.min(first + self.resident, columns.stop)))

    def _cover(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        panels, remainders = self.results.panels, self.results.remainders
        for band in self.x.bands(k, rows):
            if remainders is None:
                self.engine.sweep(k, self, band, columns)
                continue
            first, last = panels.group(columns.start), panels.group(columns.stop - 1)
            with k.loop(first, last + 1) as group:
                remainders.add_up(k, self.x, band, group * self.channels)
                start = k.max(columns.start, group * panels.per_group)
                stop = k.min(columns.stop, (group + 1) * panels.per_group)
                self.engine.sweep(k, self, band, Span(start, stop))

    def looking_ahead(self, k: CpuBuilder, panels: Span) -> Callable[[int], None]:
        """A function that requests the weights to come, for a number of steps."""
        size = self.engine.panel_size * self.weights.dtype.itemsize
        ahead = k.var((panels.start + 1) * size)

        def request(count: int) -> None:
            for offset in range(0, count * self.lookahead, 64):
                k.prefetch(self.weights.view(u8) + (ahead.get() + offset), level=2)
            ahead.set(ahead.get() + count * self.lookahead)

        return request

    def block(self, band: Band, row: Size, panel: Value) -> Pointer:
        """The activations that a panel needs from one row of the matrix on."""
        group = self.results.panels.group(panel)
        return band.elements + (row * self.x.stride + group * self.channels)
