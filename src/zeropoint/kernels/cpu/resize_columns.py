"""Fetching the inputs of a resize along one row, in vectors of consecutive output elements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, Pointer, Size, Value, ceil_div, i32, i64, u8
from zeropoint.quant import Array

from .folding import fetched, lanes_for, reading_ahead


class Fetch(NamedTuple):
    """One vector of an output row."""

    #: Its first element, counted from the start of the block.
    offset: Size
    lanes: int
    live: Size
    #: For a group of taps, the inputs and their weights. An output's taps are neighbours.
    inputs: Callable[[Size], Value]
    weights: Callable[[Size], Value]


@dataclass(frozen=True)
class Sampler(ABC):
    """Cuts an output row into blocks of `step` elements, and their taps into `groups`."""

    step: Size
    groups: Size
    #: The taps in a group.
    depth: int
    lanes: int
    #: For each block and group, where its inputs lie in the row, and its weights.
    places: Pointer
    weights: Pointer
    ahead: Size | None

    @abstractmethod
    def fetch(self, k: CpuBuilder, row: Pointer, block: Value) -> Iterator[Fetch]:
        """Emit the loop, if any, over the block's vectors."""


@dataclass(frozen=True)
class ByPixel(Sampler):
    """A block is one pixel, whose channels fill vectors."""

    def fetch(self, k: CpuBuilder, row: Pointer, block: Value) -> Iterator[Fetch]:
        for channel, live in k.strides(0, self.step, self.lanes):
            yield self._fetch(k, row, block, channel, live)

    def _fetch(self, k: CpuBuilder, row: Pointer, block: Value, channel: Size, live: Size) -> Fetch:
        lanes, depth = lanes_for(live, self.lanes), self.depth

        def inputs(group: Size) -> Value:
            places = self.places + (block * self.groups + group) * depth
            starts = (row + (places.load(tap) + channel) for tap in range(depth))
            taps = [fetched(k, start, self.ahead).load(0, lanes, live) for start in starts]
            return k.concat(taps).shuffle(
                i % depth * lanes + i // depth for i in range(depth * lanes)
            )

        def weights(group: Size) -> Value:
            # As one word, a pair of weights spreads while it loads.
            word = self.weights.view(i32).load(block * self.groups + group)
            return word.repeat(lanes).view(self.weights.dtype)

        return Fetch(channel, lanes, live, inputs, weights)


@dataclass(frozen=True)
class ByShuffle(Sampler):
    """A block is one vector of several pixels, picked from one register of the input."""

    #: For each block and group, the bytes to pick.
    picks: Pointer
    #: The elements that may be loaded: a register's worth, unless the whole row is shorter.
    window: Size

    def fetch(self, k: CpuBuilder, row: Pointer, block: Value) -> Iterator[Fetch]:
        count = self.lanes * self.depth
        size = count * row.dtype.itemsize

        def inputs(group: Size) -> Value:
            entry = block * self.groups + group
            start = fetched(k, row + self.places.load(entry), self.ahead)
            window = start.load(0, k.lanes(row.dtype), self.window)
            return k.pick(window.view(u8), self.picks.load(entry * size, size)).view(row.dtype)

        def weights(group: Size) -> Value:
            return self.weights.load((block * self.groups + group) * count, count)

        yield Fetch(0, self.lanes, self.step, inputs, weights)


def plan_sampler(
    site: Site[Any], indices: Array, weights: Array, lanes: int, groups: Size
) -> tuple[Sampler, int]:
    """The sampler and its step, for tables of [output, group, tap within the group].

    `lanes` is the outputs in one register.
    """
    x, depth = site.inputs[0].spec, indices.shape[2]
    channels, size = x.shape[3], x.dtype.itemsize
    window = site.target.vector_bytes // size
    rows_apart = max(round(x.shape[1] / site.output.shape[1]), 1)
    ahead = reading_ahead(site, rows_apart * x.shape[2] * channels)
    if channels >= lanes or depth * channels > window:
        places = site.constant((indices * channels).astype(i64))
        # Pairs are of bytes, and a whole register of those takes the fewest shuffles.
        most = 4 * lanes if depth == 2 else lanes
        return ByPixel(
            channels, groups, depth, most, places, site.constant(weights), ahead
        ), channels

    sources = indices[:, None] * channels + np.arange(channels)[:, None, None]
    sources = sources.reshape(-1, *indices.shape[1:])
    # A pixel always fits. Fewer than `lanes` elements do where the input is much the wider.
    step = next(
        step
        for step in range(lanes, 0, -1)
        if np.ptp(_in_blocks(sources, step, step), axis=2).max() < window
    )
    blocks = _in_blocks(sources, step, lanes)
    width = x.shape[2] * channels
    places = np.minimum(blocks.min(axis=2), max(width - window, 0))
    picks = (blocks - places[..., None])[..., None] * size + np.arange(size)
    sampler = ByShuffle(
        site.size(step),
        groups,
        depth,
        lanes,
        site.constant(places.astype(i64)),
        site.constant(_in_blocks(weights.repeat(channels, axis=0), step, lanes)),
        ahead,
        site.constant(picks.astype(u8)),
        site.size(min(width, window)),
    )
    return sampler, step


def _in_blocks(table: Array, step: int, lanes: int) -> Array:
    """From [element, group, tap] to [block, group, lane and tap]; spare lanes repeat the last."""
    blocks = ceil_div(len(table), step)
    elements = np.arange(blocks)[:, None] * step + np.minimum(np.arange(lanes), step - 1)
    chosen = table[np.minimum(elements, len(table) - 1)]
    return chosen.swapaxes(1, 2).reshape(blocks, table.shape[1], -1)
