"""Data movement: each thread finds where its elements of the result come from."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.arith.indexing import position
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel, both
from zeropoint.ops.layout import Layout, Shuffle, layout_of, picks_of
from zeropoint.ops.movement import Concat, Gather, Gathering, Movement, Pad
from zeropoint.quant import Array

from .elementwise import InRuns, Strided, map_launch
from .indexing import Digits, Extent, Grid, vector_lanes
from .launch import Launch

#: OpenCL promises room for only so many pointers among a kernel's arguments.
_MOST_SOURCES = 32


@candidate(Movement, when=lambda site: layout_of(site.node) is not None, fuses=in_epilogue)
def move_strided(site: Site[Movement]) -> Launch:
    """One pass that reads through strides and writes whole vectors."""
    layout = layout_of(site.node)
    assert layout is not None
    x = Strided.of(site, site.read(site.inputs[0]), layout)
    # Where each lane is a load of its own, more threads with fewer lanes keep those coalesced.
    contiguous = x.unit > 1 and (not layout.digits or layout.digits[-1].stride in (0, 1))
    return map_launch(site, x, WIDEST if contiguous else 4)


@dataclass(frozen=True)
class Shuffled(InRuns):
    sources: tuple[tuple[Pointer, int], ...]
    width: Extent
    #: For each unit of a row: its source, and its first element there in units.
    picks: Pointer
    zero: Value
    unit: int

    def run(self, first: Value, lanes: int) -> Value:
        k = first.k
        assert isinstance(k, GpuBuilder)
        row, column = self.width.split(first)
        unit, within = Extent(self.unit).split(column)
        which, start = self.picks.load(unit * 2, 2).split(1)
        result = self.zero.repeat(lanes)
        for i, (x, width) in enumerate(self.sources):
            result = k.load_if(which.eq(i), x + (row * width + start * self.unit + within), result)
        return result


@candidate(Shuffle, when=lambda site: len(site.inputs) <= _MOST_SOURCES, fuses=in_epilogue)
def shuffle_channels(site: Site[Shuffle]) -> Launch:
    """Every row takes the same picks from its sources' rows."""
    out = site.output.spec
    picks = picks_of(site.node, out.shape[-1])
    assert picks is not None
    which, places = picks.located()
    real = which < len(picks.sources)
    breaks = np.flatnonzero((np.diff(which) != 0) | ((np.diff(places) != 1) & real[1:])) + 1
    starts = [0, *breaks]
    unit = math.gcd(WIDEST, out.shape[-1], *breaks, *places[starts] * real[starts])
    source = Shuffled(
        tuple((site.read(x), x.spec.size // picks.rows) for x in picks.sources),
        Extent(out.shape[-1]),
        site.constant(np.stack([which, places // unit], 1)[::unit].astype(site.index)),
        site.scalar(out.zero_point, out.dtype),
        unit,
    )
    return map_launch(site, source, max(unit, 4))


@dataclass(frozen=True)
class Part(GpuKernel):
    """One input of a concatenation, to its place in the result."""

    x: Pointer
    y: Epilogue
    lanes: int
    places: Digits

    def emit(self, k: GpuBuilder) -> None:
        first = k.position() * self.lanes
        with k.when(first < self.places.grid.count):
            piece = Piece(self.places.place(first), self.lanes)
            self.y.store(k, self.x.load(first, self.lanes), piece)


@candidate(Concat, fuses=in_epilogue)
def copy_parts(site: Site[Concat]) -> list[Launch]:
    """Each input is copied to its part of the result."""
    y, launches, start = Epilogue.of(site), [], 0
    rows = math.prod(site.output.shape[: site.op.axis])
    for x in site.inputs:
        width = x.spec.size // rows
        if width:
            lanes = vector_lanes(width, x.dtype)
            layout = Layout.of([(rows, site.output.spec.size // rows), (width, 1)], start)
            kernel = Part(site.read(x), y, lanes, Digits.of(site, layout, lanes))
            launches.append(Launch.over(site, kernel, x.spec.size // lanes))
        start += width
    return launches


@dataclass(frozen=True)
class Remapped(InRuns):
    """Each axis of the result has a table that names positions of the input, or -1 for `fill`."""

    x: Pointer
    #: The result's axes, and then the run that they have in common with the input.
    grid: Grid
    #: For each axis: its table, and its size in the input. An axis without a table is unchanged.
    axes: tuple[tuple[Pointer | None, Size], ...]
    fill: Strided | None
    unit: int

    @classmethod
    def of(cls, site: Site[Any], tables: list[Array | None], fill: Strided | None) -> "Remapped":
        """The tables serve the first axes."""
        x, count = site.inputs[0], len(tables)
        run = math.prod(x.shape[count:])
        axes = tuple(
            (None if table is None else site.constant(table.astype(site.index)), site.size(size))
            for table, size in zip(tables, x.shape, strict=False)
        )
        grid = Grid.of(site, (*site.output.shape[:count], run), WIDEST)
        return cls(site.read(x), grid, axes, fill, math.gcd(run, WIDEST))

    def run(self, first: Value, lanes: int) -> Value:
        k = first.k
        assert isinstance(k, GpuBuilder)
        *coordinates, within = self.grid.unravel(first)
        place: Size = 0
        inside: Value | bool = True
        for coordinate, (table, size) in zip(coordinates, self.axes, strict=True):
            source = coordinate if table is None else table.load(coordinate)
            place, inside = place * size + source, both(inside, source >= 0)
        start = self.x + (place * self.grid.inner[-1].aligned + within)
        if self.fill is None:
            return start.load(0, lanes)
        return k.load_if(inside, start, self.fill.load(Piece(first, lanes)))


@candidate(Pad, when=lambda site: bool(site.output.shape), fuses=in_epilogue)
def pad(site: Site[Pad]) -> Launch:
    """A table for each padded axis says where an element comes from."""
    op, (x,), out = site.op, site.inputs, site.output.spec
    options: Any = {"constant_values": -1} if op.mode == "constant" else {}
    count = max((i + 1 for i, widths in enumerate(op.widths) if any(widths)), default=1)
    tables = [
        np.pad(np.arange(size), widths, op.mode, **options) if any(widths) else None
        for size, widths in zip(x.shape[:count], op.widths, strict=False)
    ]
    codes = op.fill(out)
    fill = Strided.broadcast(site, site.constant(codes), codes.shape, out.shape)
    source = Remapped.of(site, tables, fill if options else None)
    return map_launch(site, source, max(source.unit, 4))


@dataclass(frozen=True)
class Taken(InRuns):
    """x is [batch, row, *sizes, run], the indices [batch, column, len(sizes)]."""

    x: Pointer
    indices: Pointer
    #: The result's [batch, row, column, run].
    grid: Grid
    sizes: tuple[Size, ...]
    unit: int

    def run(self, first: Value, lanes: int) -> Value:
        batch, row, column, within = self.grid.unravel(first)
        rows, columns, run = self.grid.inner
        indices = self.indices + (batch * columns.size + column) * len(self.sizes)
        place = batch * rows.size + row
        for axis, size in enumerate(self.sizes):
            place = place * size + position(first.k, indices.load(axis), size)
        return self.x.load(place * run.aligned + within, lanes)


@candidate(Gathering, fuses=in_epilogue)
def gather_runs(site: Site[Gathering]) -> Launch:
    """Each index, kept inside the input, selects one contiguous run."""
    op, (x, indices) = site.op, site.inputs
    first, count = (op.axis, 1) if isinstance(op, Gather) else (op.batch_axes, indices.shape[-1])
    batch, rows = math.prod(x.shape[: op.batch_axes]), math.prod(x.shape[op.batch_axes : first])
    run = math.prod(x.shape[first + count :])
    grid = Grid.of(site, (batch, rows, indices.spec.size // (batch * count), run), WIDEST)
    sizes = tuple(map(site.size, x.shape[first : first + count]))
    source = Taken(site.read(x), site.read(indices), grid, sizes, math.gcd(run, WIDEST))
    return map_launch(site, source, max(source.unit, 4))


CANDIDATES = (move_strided, shuffle_channels, copy_parts, pad, gather_runs)
