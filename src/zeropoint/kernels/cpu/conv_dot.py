"""The matrix engine that keeps a block of sums in vector registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zeropoint.lang import CpuBuilder, Pointer, Size, ceil_div
from zeropoint.quant import Array
from zeropoint.target import Dot, Target

from .conv_engine import Engine
from .conv_input import Input


@dataclass(frozen=True)
class DotEngine(Engine):
    """Each step spreads one dot product's activations per pixel against all filters."""

    #: The filters in one register.
    lanes: int

    @classmethod
    def choices(cls, target: Target, dot: Dot, runs: int, run: int) -> Iterator["DotEngine"]:
        lanes = target.vector_bytes // dot.total.itemsize
        for vectors in (4, 2, 1):
            # Besides the sums: the weights, the activations and one product.
            tallest = min((target.registers - vectors - 2) // vectors, 16)
            for height in sorted({*range(max(tallest - 3, 1), tallest + 1), 1, 2, 4})[::-1]:
                if height <= tallest:
                    steps = ceil_div(run, dot.depth)
                    yield cls(dot, height, vectors * lanes, runs, steps, dot.depth, lanes)

    @property
    def cycles(self) -> float:
        vectors = self.width // self.lanes
        products, loads, latency = self.height * vectors / 2, (self.height + vectors) / 1.6, 4
        return self.runs * self.steps * max(products, loads, latency) + products + 10

    def arrange(self, words: Array) -> Array:
        return words.transpose(0, 2, 3, 1)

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
        meanwhile(0)
        columns, operands = range(0, self.width, self.lanes), self.lanes * self.step
        initial = [bias.load(column, self.lanes) for column in columns]
        totals = [[k.var(start) for start in initial] for _ in range(self.height)]
        with k.loop(self.runs) as run, k.loop(self.steps) as step:
            pixels = block + x.run_offset(run) + step * self.step
            filters = panel + (run * self.steps + step) * (self.step * self.width)
            weights = [filters.load(column * self.step, operands) for column in columns]
            for row, row_totals in enumerate(totals):
                word = (pixels + row * x.stride).view(self.word).load()
                spread = word.repeat(self.lanes).view(self.dot.activation)
                for total, factors in zip(row_totals, weights, strict=True):
                    total.set(k.dot(total.get(), spread, factors))
        for row, row_totals in enumerate(totals):
            for column, total in zip(columns, row_totals, strict=True):
                sums.store(row * self.width + column, total.get())
