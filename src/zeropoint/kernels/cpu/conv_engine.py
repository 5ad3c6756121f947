"""The interface of a matrix engine: one block of pixels times one panel of filters."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.lang import CpuBuilder, Pointer, Size, Value, ceil_div
from zeropoint.quant import Array, DType
from zeropoint.target import Dot

from .conv_input import Input


class Work(NamedTuple):
    """One round of the pipeline: sums[pixel][filter] = bias[filter] + block · panel."""

    #: False in a last round, which only completes the previous one.
    active: Value
    block: Pointer
    panel: Pointer
    bias: Pointer
    sums: Pointer
    #: The previous round's `sums`. An engine may put off storing them until this round.
    previous: Pointer
    #: `finish(i)` emits the use of the i-th slice of the previous sums' rows.
    finish: Callable[[Size], None]
    #: Emits a request for some of the weights to come. Call it once per step, if at all.
    look_ahead: Callable[[], None]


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

    @property
    def slices(self) -> int:
        """Into how many parts the finishing of a block is cut, to run beside the next one."""
        return 1

    def advance(self, k: CpuBuilder, x: Input, work: Work) -> None:
        """Start on one block, and see the one before it through."""
        work.finish(0)
        with k.when(work.active):
            self.multiply(k, x, work.block, work.panel, work.bias, work.sums, lambda _: None)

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
        raise NotImplementedError
