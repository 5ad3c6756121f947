"""A matrix engine for CPUs whose only product of bytes adds pairs of them in 16 bits.

That instruction takes twice the products of one on words, but saturates. So each lane shuffles 16
activations into an order of its own, in which the weights prove that no sum leaves 16 bits; see
`bins`. The filters of one lane, in all the panel's registers, share that shuffle. Often two
steps' sums fit together, and widen as one. The little that does not fit takes extra steps.

A step in memory is a register of shuffle indices, then the panel's registers of weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from zeropoint.kernels.site import Site
from zeropoint.lang import (
    CpuBuilder,
    Pointer,
    Size,
    Value,
    Variable,
    ceil_div,
    i8,
    i16,
    i64,
    round_up,
    u8,
)
from zeropoint.quant import Array
from zeropoint.target import Dot, Target

from .bins import deal, fit
from .dot import DotEngine, Rows
from .engine import Convolution

#: The weights arrive centred, as words, and may exceed a byte.
CENTRED_QUADS = Dot.of(4, "uint8", "int16", "int32")
#: The activations that one shuffle reaches.
_WINDOW = 16


@dataclass(frozen=True)
class Extras:
    """The steps for what is left over."""

    #: For each panel its first step, and at last their number.
    starts: Pointer
    #: For each step, its run and its window's first element in that.
    places: Pointer
    steps: Pointer


@dataclass(frozen=True)
class ByteEngine(DotEngine):
    """The steps of a round are added up in 16 bits."""

    #: The extra steps that are expected for each regular one, until the real ones are known.
    surplus: float
    extras: Extras | None = None

    @classmethod
    def fitting(
        cls, target: Target, crowding: Mapping[int, float], runs: int, run: int
    ) -> Iterator["ByteEngine"]:
        """The blocks that are worth trying, given `bins.crowding` of the weights."""
        lanes = target.vector_bytes // 4
        for unroll, height, vectors in product((1, 2), range(1, 7), range(1, 7)):
            # Beside the sums are the ones that widen them, and each step's operand and product.
            if height * vectors + 1 + 2 * unroll <= target.registers:
                block = height, vectors * lanes, runs, round_up(ceil_div(run, 4), unroll), 4
                # As found on trained networks.
                share = crowding[2 * unroll]
                surplus = share * vectors * unroll / 7 + 3 * share**3
                yield cls(CENTRED_QUADS, *block, lanes, unroll, False, surplus)

    @property
    def _step_size(self) -> int:
        return (self.lanes + self.width) * self.step // self.dot.weight.itemsize

    @property
    def panel_size(self) -> int:
        return self.runs * self.steps * self._step_size

    @property
    def _step_cycles(self) -> float:
        def cycles(unroll: int) -> float:
            """Halfway between cores short of multipliers, and cores short of all vector units."""
            multiplies = self._registers * (1 + 1 / unroll)
            loads = self._registers + self.height * (1 + 1 / unroll)
            others = self._registers + self.height
            return max(multiplies, 1.2 * loads) / 4 + (multiplies + others) / 8 + 0.3 / unroll

        # Weights that serve few pixels take longer to fetch than to multiply.
        fetching = (self.width // self.lanes + 1) / self.height
        return max(cycles(self.unroll), fetching) + self.surplus * cycles(1)

    def load(self, site: Site[Any], weights: Array) -> tuple["ByteEngine", Array]:
        panels, slots = len(weights), self.steps * self.step
        padded = np.zeros((*weights.shape[:3], round_up(slots, _WINDOW)), i16)
        padded[..., : weights.shape[3]] = weights
        # As [slot, register, panel, run, window, lane]. A run's last window may have fewer slots.
        shape = panels, self.width // self.lanes, self.lanes, self.runs, -1, _WINDOW
        windows = padded.reshape(shape).transpose(5, 1, 0, 3, 4, 2)
        whole, tail = divmod(slots, _WINDOW)
        regular, places, extra = [], [np.zeros((0, 3), i64)], [np.zeros((0, self._step_size), i16)]
        for first, part in ((0, windows[..., :whole, :]), (whole, windows[:tail, ..., whole:, :])):
            if part.size:
                rest = np.ascontiguousarray(part)
                flat = rest.reshape(*rest.shape[:2], -1)
                order = deal(flat, 2 * self.unroll).reshape(len(rest), *rest.shape[2:])
                regular.append(
                    self._take(order, flat, 2 * self.unroll).reshape(panels, self.runs, -1)
                )
                for place, steps in self._leftovers(order, rest):
                    places.append((place + np.array([0, 0, first])) * [1, 1, _WINDOW])
                    extra.append(steps)
        place = np.concatenate(places)
        by_panel = place[:, 0].argsort(kind="stable")
        extras = Extras(
            site.constant(np.searchsorted(place[by_panel, 0], np.arange(panels + 1)).astype(i64)),
            site.constant(place[by_panel, 1:].astype(i64)),
            site.constant(np.concatenate(extra)[by_panel]),
        )
        return replace(self, surplus=0, extras=extras), np.concatenate(regular, axis=2)

    def _take(self, order: Array, rest: Array, size: int) -> Array:
        """Subtract from `rest` what fits into bins of a size, and give each window's steps."""
        placed = fit(rest, size)
        rest -= placed
        registers = np.concatenate([order.reshape(len(order), 1, -1), placed.astype(u8)], axis=1)
        # A lane is two sums of 16 bits. Each takes its bin two slots at a time, step after step.
        slots = np.arange(len(order)).reshape(-1, 2, size // 2, 2).swapaxes(1, 2).reshape(-1, 4)
        quads = np.stack([registers[place] for place in slots.T], axis=-1)
        steps = quads.view(i16).reshape(*quads.shape[:2], -1, 2 * self.lanes).transpose(2, 0, 1, 3)
        return steps.reshape(len(steps), -1)

    def _leftovers(self, order: Array, rest: Array) -> Iterator[tuple[Array, Array]]:
        """Extra steps with their (panel, run, window). Each lane takes its four largest."""
        left = rest.any((0, 1, 5))
        place, order, rest = np.argwhere(left), order[:, left], rest[:, :, left]
        while len(place):
            largest = np.abs(rest).max(1).argsort(0, kind="stable")[[-1, -4, -2, -3]]
            taken = np.ascontiguousarray(np.take_along_axis(rest, largest[:, None], 0))
            flat = taken.reshape(*taken.shape[:2], -1)
            yield place, self._take(np.take_along_axis(order, largest, 0), flat, 2)
            np.put_along_axis(rest, largest[:, None], taken, 0)
            left = rest.any((0, 1, 3))
            place, order, rest = place[left], order[:, left], rest[:, :, left]

    def _multiply(
        self,
        k: CpuBuilder,
        conv: Convolution,
        totals: list[list[Variable]],
        pixels: Rows,
        panel: Value,
        runs: tuple[Size, Size],
        ahead: Callable[[int], None],
    ) -> None:
        super()._multiply(k, conv, totals, pixels, panel, runs, ahead)
        extras = self.extras
        assert extras is not None
        with k.loop(extras.starts.load(panel), extras.starts.load(panel + 1)) as i:
            rows = pixels(extras.places.load(2 * i), extras.places.load(2 * i + 1))
            self._round(k, totals, rows, extras.steps + i * self._step_size, 1)

    def _element(self, step: Size) -> Size:
        return step * self.step & -_WINDOW

    def _round(
        self,
        k: CpuBuilder,
        totals: list[list[Variable]],
        pixels: Sequence[Pointer],
        filters: Pointer,
        count: int,
    ) -> None:
        size = self.lanes * self.step
        for pixel, row_totals in zip(pixels, totals, strict=True):
            # There are no registers for the weights, so each row must load them for itself.
            filters = k.pointer(k.pinned(k.address(filters), each_time=True), filters.dtype)
            steps = [(filters + i * self._step_size).view(u8) for i in range(count)]
            shuffled = [k.pick(pixel.load(0, _WINDOW), step.load(0, size)) for step in steps]
            for column, total in enumerate(row_totals, 1):
                sums = k.value(0, i16, size // 2)
                for activations, step in zip(shuffled, steps, strict=True):
                    sums = k.dot(sums, activations, step.view(i8).load(column * size, size))
                total.set(k.dot(total.get(), sums, k.value(1, i16, size // 2)))
