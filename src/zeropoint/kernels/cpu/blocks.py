"""The blocks that data movement is made of: a few loads, shuffles and stores, with no tail.

A block touches exactly its own elements. Where a size is no multiple of the block, the last
block steps back over its neighbour and writes some elements twice. Only code that must serve
every size meets boxes smaller than its block, and masks what they lack.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.epilogue import Epilogue, Piece
from zeropoint.lang import CpuBuilder, Pointer, Size, Value, u8

#: Shuffles are cheapest within groups of this many bytes of a register.
GROUP_BYTES = 16


def power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


def power_below(size: int) -> int:
    return 1 << size.bit_length() - 1


class Place(NamedTuple):
    """A block begins `at` steps into the line at the offsets `source` and `target`."""

    source: Value
    target: Value
    at: Value
    #: How many of the block's steps along the line do not exist, and how many of its lines.
    missing_steps: Size = 0
    missing_lines: Size = 0


class Block(ABC):
    @abstractmethod
    def move(self, k: CpuBuilder, y: Epilogue, place: Place) -> None: ...


class Stream(NamedTuple):
    """A source that advances by `pitch` elements with each step along the line."""

    elements: Pointer
    pitch: Size
    start: Size = 0


class Window(NamedTuple):
    """One load from a stream, and for each lane of the result the lane it gives, or -1."""

    stream: int
    start: int
    length: int
    lanes: tuple[int, ...]


def cover(streams: Sequence[int], places: Sequence[int], lanes: int) -> list[list[Window]]:
    """For each register of a result, the loads that supply it.

    Element i is at `places[i]` of stream `streams[i]`. No load leaves the range of the places.
    """
    bounds: dict[int, tuple[int, int]] = {}
    for stream, place in zip(streams, places, strict=True):
        lowest, highest = bounds.get(stream, (place, place))
        bounds[stream] = min(lowest, place), max(highest, place)
    registers = []
    for first in range(0, len(places), lanes):
        part = slice(first, first + lanes)
        wanted = sorted(zip(streams[part], places[part], range(lanes), strict=False))
        windows = []
        while wanted:
            stream, place, lane = wanted[0]
            served = [item for item in wanted if item[0] == stream and item[1] < place + lanes]
            wanted = wanted[len(served) :]
            lowest, highest = bounds[stream]
            # A load that leaves its first element in the right lane may need no shuffle at all.
            start = max(place - lane, served[-1][1] + 1 - lanes)
            start = max(min(start, highest + 1 - lanes), lowest)
            given = {lane: place - start for _, place, lane in served}
            count = min(lanes, highest + 1 - start)
            windows.append(
                Window(stream, start, count, tuple(given.get(i, -1) for i in range(lanes)))
            )
        registers.append(windows)
    return registers


@dataclass(frozen=True)
class Pattern(Block):
    """Some steps of `width` consecutive result elements each, put together from any streams.

    This is also the plain copy, the reversal, the fill and the move of a single element.
    """

    streams: tuple[Stream, ...]
    width: int
    #: The elements that the block writes.
    size: int
    registers: tuple[tuple[Window, ...], ...]

    def move(self, k: CpuBuilder, y: Epilogue, place: Place) -> None:
        source, target, at, missing, _ = place
        starts = [x + start + source + at * pitch for x, pitch, start in self.streams]
        values = [
            _assemble(k, windows, [self._load(starts[w.stream], w, missing) for w in windows])
            for windows in self.registers
        ]
        size = self.size - missing * self.width
        lanes = values[0].lanes
        group = _group(k, y, lanes)
        for first in range(0, len(values), group):
            value = k.concat(values[first : first + group])
            offset = k.min(first * lanes, size)
            y.store(k, value, Piece(target + at * self.width + offset, value.lanes, size - offset))

    def _load(self, stream: Pointer, w: Window, missing: Size) -> Value:
        """Missing steps shorten a stream at its end, or at its start if it runs backwards."""
        pitch = self.streams[w.stream].pitch
        # LLVM takes a shuffle of several narrow loads apart into single elements.
        lanes = len(w.lanes) if stream.padded and pitch != 0 else power_above(w.length)
        if isinstance(missing, int) or not isinstance(pitch, int) or pitch == 0:
            return stream.load(w.start, lanes, w.length).repeat(len(w.lanes))
        alike = [v for windows in self.registers for v in windows if v.stream == w.stream]
        skip: Size = 0
        count: Size = w.length
        if pitch < 0:
            skip = min(v.start for v in alike) - w.start - missing * pitch
        else:
            end = max(v.start + v.length for v in alike)
            count = stream.k.min(end - w.start - missing * pitch, count)
        # The missing steps may reach beyond a padded array's margin.
        return stream.load(w.start, lanes, count, skip=skip, fill=0).repeat(len(w.lanes))


def _assemble(k: CpuBuilder, windows: Sequence[Window], loads: list[Value]) -> Value:
    """One register. Each shuffle takes the lanes gathered so far and one more load."""
    value, lanes = loads[0], np.array(windows[0].lanes)
    unmoved = np.arange(len(lanes))
    lanes = np.where(lanes < 0, unmoved, lanes)
    for window, loaded in zip(windows[1:], loads[1:], strict=True):
        given = np.array(window.lanes)
        value = k.concat([value, loaded]).shuffle(np.where(given < 0, lanes, len(lanes) + given))
        lanes = unmoved
    return value.shuffle(lanes)


def _group(k: CpuBuilder, y: Epilogue, lanes: int) -> int:
    """How many values of `lanes` lanes to finish at once: packs want whole registers of bytes."""
    return max(k.lanes(u8) // lanes, 1) if y.stages else 1


@dataclass(frozen=True)
class Tile(Block):
    """Transpose `rows` × `columns` cells of `cell` elements each. Lines run down the source.

    The shuffles transpose squares of 16 bytes a side, one in each group of a register. These
    squares lie below one another if there are rows enough, and otherwise side by side.
    """

    x: Pointer
    #: The elements from one row of the source to the next, and likewise of the result.
    source_pitch: Value
    target_pitch: Value
    cell: int
    rows: int
    columns: int

    def move(self, k: CpuBuilder, y: Epilogue, place: Place) -> None:
        source, target, at, *_ = place
        last_row, columns = self.rows - 1 - place.missing_steps, self.columns - place.missing_lines
        cell_bytes = self.cell * self.x.dtype.itemsize
        side, cell = GROUP_BYTES // cell_bytes, self.cell
        corner, width = self.x + source + at * self.source_pitch, max(self.columns, side) * cell
        rows = [
            corner.load(self.source_pitch * k.min(row, last_row), width, columns * cell)
            for row in range(self.rows)
        ]
        registers = [k.concat(rows[i % self.rows :: side]) for i in range(side)]
        for stage in range(side.bit_length() - 1):
            # Each round joins runs of cells into runs of twice the length.
            span, run = 1 << stage, np.dtype(f"u{cell_bytes << stage}")
            registers = [
                half.view(self.x.dtype)
                for first in range(0, side, 2 * span)
                for i in range(first, first + span)
                for half in k.interleave([registers[i].view(run), registers[i + span].view(run)])
            ]
        registers, height = registers[: self.columns], max(self.rows, side) * cell
        group, start = _group(k, y, registers[0].lanes), target + at * cell
        # Missing columns store nothing.
        lengths = [
            k.min((last_row + 1) * cell, (columns - i) * height) for i in range(self.columns)
        ]
        for first in range(0, len(registers), group):
            chosen = range(len(registers))[first : first + group]
            pieces = [
                Piece(
                    start + self.target_pitch * k.min(column, columns - 1), height, lengths[column]
                )
                for i in chosen
                for column in range(i, self.columns, side)
            ]
            y.store(k, k.concat([registers[i] for i in chosen]), *pieces)
