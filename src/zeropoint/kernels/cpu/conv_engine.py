"""The interface of a matrix engine: one block of pixels times one panel of filters."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from zeropoint.lang import CpuBuilder, Pointer, Size, ceil_div
from zeropoint.quant import Array, DType
from zeropoint.target import Dot

from .conv_input import Input


@dataclass(frozen=True)
class Engine(ABC):
    dot: Dot
    #: The block: pixels by filters. The width is a power of two.
    height: int
    width: int
    #: A matrix row has `runs` runs, each covered by `steps` steps of `step` elements.
    runs: int
    steps: int
    step: int

    @property
    def word(self) -> DType:
        """A type as wide as one lane's activations, or its weights."""
        return np.dtype(f"u{self.dot.depth * self.dot.weight.itemsize}")

    @property
    def panel_size(self) -> int:
        return self.runs * self.steps * self.step * self.width

    @property
    @abstractmethod
    def cycles(self) -> float:
        """An estimate of the time that one block takes."""

    def pack(self, weights: Array) -> Array:
        """From [group, filter, run, element] to panels, padded with zeros."""
        groups, filters, runs, run = weights.shape
        shape = groups, ceil_div(filters, self.width) * self.width, runs, self.steps * self.step
        if shape != weights.shape:
            padded = np.zeros(shape, weights.dtype)
            padded[:, :filters, :, :run] = weights
            weights = padded
        # One dot product's weights stay together, so they move as one wide element.
        words = np.ascontiguousarray(weights).view(self.word)
        return self.arrange(
            words.reshape(-1, self.width, runs * self.steps, words.shape[3] // self.steps)
        )

    @abstractmethod
    def arrange(self, words: Array) -> Array:
        """Order [panel, filter, step, dot product] as `multiply` reads it. A view will do."""

    def start(self, k: CpuBuilder) -> None:  # noqa: B027
        """Set up, once per call of the kernel."""

    @abstractmethod
    def multiply(
        self,
        k: CpuBuilder,
        x: Input,
        block: Pointer,
        panel: Pointer,
        bias: Pointer,
        sums: Pointer,
        meanwhile: Callable[[Size], None],
    ) -> None:
        """sums[pixel][filter] = bias[filter] + block · panel, for the rows of `x` at `block`.

        `meanwhile(i)` emits other work, which must be called for each i below `slices`.
        """

    @property
    def slices(self) -> int:
        """Into how many parts other work should be cut, to run beside the multiplications."""
        return 1
