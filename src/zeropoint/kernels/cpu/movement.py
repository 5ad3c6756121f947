"""Kernels for data movement. Each applies the elementwise nodes after it on the way."""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from zeropoint.arith.indexing import position
from zeropoint.ir import Node
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, unsigned
from zeropoint.ops.layout import ROW_LOADS, Shuffle, layout_of, picks_of
from zeropoint.ops.movement import Concat, Gather, Gathering, Movement, Pad
from zeropoint.quant import Shape

from .blocks import Block, Place, Stream, power_below
from .boxes import Axis, move_box, move_layout, pattern_plan
from .launch import Launch

#: The most registers in a row that `shuffle_channels` unrolls.
_ROW_REGISTERS = 16


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _carried(elements: Pointer) -> Pointer:
    """Complex numbers move as integers of their size."""
    return elements.view(unsigned(elements.dtype)) if elements.dtype.kind == "c" else elements


def _epilogue(site: Site[Movement]) -> Epilogue:
    y = Epilogue.of(site)
    return y if y.stages else replace(y, y=_carried(y.y))


def _fuses(site: Site[Movement], node: Node) -> bool:
    return site.output.dtype.kind != "c" and in_epilogue(site, node)


def _has_short_rows(site: Site[Movement]) -> bool:
    """Whether the result's rows are worth code of their own, and not too much of it."""
    if isinstance(site.op, Shuffle):
        return True
    register = site.target.vector_bytes // site.output.dtype.itemsize
    shuffle = picks_of(site.node, register * (_ROW_REGISTERS if site.specialised else 1))
    if shuffle is None or layout_of(site.node) is not None:
        return False
    return site.output.spec.size > len(shuffle.picks) and shuffle.loads(register) <= ROW_LOADS


@dataclass(frozen=True)
class ShuffleRows(CpuKernel):
    """The block moves `step` rows. If `ragged`, the last may lack some."""

    block: Block
    y: Epilogue
    step: int
    ragged: bool

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        zero = k.value(0, k.index)
        if not self.ragged:
            with k.loop(*rows, self.step) as row:
                self.block.move(k, self.y, Place(zero, zero, row))
            return
        for first, count in k.strides(*rows, self.step):
            place = Place(zero, zero, k.value(first, k.index), self.step - count)
            self.block.move(k, self.y, place)


@candidate(Movement, when=_has_short_rows, fuses=_fuses)
def shuffle_channels(site: Site[Movement]) -> Launch:
    """Every row is the same shuffle of its sources' rows, done in registers."""
    out = site.output.spec
    shuffle = picks_of(site.node, out.shape[-1])
    assert shuffle is not None
    streams = [Stream(_carried(site.read(x)), x.spec.size // shuffle.rows) for x in shuffle.sources]
    streams.append(Stream(_carried(site.constant(np.array([out.zero_point], out.dtype))), 0))
    plan = pattern_plan(site, streams, *shuffle.located(), shuffle.rows)
    y, ragged = _epilogue(site), not site.specialised or shuffle.rows % plan.step > 0
    kernel = ShuffleRows(plan.block, y, plan.step, ragged and plan.step > 1)
    return Launch(kernel, shuffle.rows, plan.cycles(out.size, y), grain=plan.step, ordered=True)


@candidate(Movement, when=lambda site: layout_of(site.node) is not None, fuses=_fuses)
def move_strided(site: Site[Movement]) -> Launch:
    """One pass, by copies, shuffles or transposed tiles as the strides suit."""
    layout = layout_of(site.node)
    assert layout is not None
    return move_layout(site, _epilogue(site), _carried(site.read(site.inputs[0])), layout)


@candidate(Concat, fuses=_fuses)
def copy_parts(site: Site[Concat]) -> list[Launch]:
    """Each input is copied to its part of the result."""
    y, launches, target = _epilogue(site), [], 0
    rows = math.prod(site.output.shape[: site.op.axis])
    for x in site.inputs:
        width = x.spec.size // rows
        if width:
            axes = Axis(rows, width, site.output.spec.size // rows), Axis(width, 1, 1)
            launches.append(move_box(site, y, _carried(site.read(x)), axes, 0, target))
        target += width
    return launches


@candidate(Pad, when=lambda site: site.op.mode == "constant", fuses=_fuses)
def pad_constant(site: Site[Pad]) -> list[Launch]:
    """The input is copied, and only the border is filled."""
    (x,), out, y = site.inputs, site.output.spec, _epilogue(site)
    fill = np.asarray(site.op.fill(out))
    fill_strides = [stride // fill.itemsize for stride in np.broadcast_to(fill, out.shape).strides]
    codes, targets, launches = _carried(site.constant(fill)), _strides(out.shape), []
    # The box shrinks to the input's, shedding the slabs before and after it on each axis.
    sizes, corner = list(out.shape), 0
    for axis, (before, after) in enumerate(site.op.widths):
        for start, count in ((0, before), (before + x.shape[axis], after)):
            sizes[axis] = count
            if math.prod(sizes):
                slab = list(map(Axis, sizes, fill_strides, targets))
                launches.append(move_box(site, y, codes, slab, 0, corner + start * targets[axis]))
        sizes[axis] = x.shape[axis]
        corner += before * targets[axis]
    if x.spec.size:
        inside = list(map(Axis, sizes, _strides(x.shape), targets))
        launches.append(move_box(site, y, _carried(site.read(x)), inside, 0, corner))
    return launches


@candidate(Pad, when=lambda site: not site.op.repeats(site.inputs[0].spec), fuses=_fuses)
def pad_from_input(site: Site[Pad]) -> list[Launch]:
    """The input and each part of the border are strided copies."""
    (x,), y, mode = site.inputs, _epilogue(site), site.op.mode
    assert mode != "constant"
    strides = zip(_strides(x.shape), _strides(site.output.shape), strict=True)
    parts_by_axis = []
    for size, widths, (source, target) in zip(x.shape, site.op.widths, strides, strict=True):
        places, parts = np.pad(np.arange(size), widths, mode).tolist(), []
        for start, count in ((0, widths[0]), (widths[0], size), (widths[0] + size, widths[1])):
            if count:
                step = places[start + 1] - places[start] if count > 1 else 0
                axis = Axis(count, step * source, target)
                parts.append((axis, places[start] * source, start * target))
        parts_by_axis.append(parts)
    boxes = (zip(*parts, strict=True) for parts in product(*parts_by_axis))
    return [
        move_box(site, y, _carried(site.read(x)), axes, sum(sources), sum(targets))
        for axes, sources, targets in boxes
    ]


@dataclass(frozen=True)
class Take(CpuKernel):
    """x is [rows, *sizes, run] and the result [rows, columns, run].

    Each `rows_per_batch` rows share indices, which are [batch, columns, len(sizes)].
    """

    x: Pointer
    indices: Pointer
    y: Epilogue
    sizes: tuple[Size, ...]
    rows_per_batch: Size
    columns: Size
    run: Size
    lanes: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        with k.loop(*rows) as row:
            first = row // self.rows_per_batch * self.columns
            with k.loop(*columns) as column:
                place = row
                for axis, size in enumerate(self.sizes):
                    index = self.indices.load((first + column) * len(self.sizes) + axis)
                    place = place * size + position(k, index, size)
                with k.loop(0, self.run, self.lanes) as start:
                    at = k.min(start, self.run - self.lanes)
                    piece = Piece((row * self.columns + column) * self.run + at, self.lanes)
                    self.y.store(k, self.x.load(place * self.run + at, self.lanes), piece)


def _indexed_axes(site: Site[Gathering]) -> tuple[int, int]:
    """The range of axes that the indices select from."""
    op = site.op
    if isinstance(op, Gather):
        return op.axis, op.axis + 1
    return op.batch_axes, op.batch_axes + site.inputs[1].shape[-1]


@candidate(Gathering, fuses=_fuses)
def gather_runs(site: Site[Gathering]) -> Launch:
    """Each index, kept inside the input, selects one contiguous run."""
    (x, indices), (first, last) = site.inputs, _indexed_axes(site)
    rows, run = math.prod(x.shape[:first]), math.prod(x.shape[last:])
    columns = site.output.spec.size // (rows * run)
    lanes = min(power_below(run), site.target.vector_bytes // x.dtype.itemsize)
    kernel = Take(
        _carried(site.read(x)),
        site.read(indices),
        _epilogue(site),
        tuple(map(site.scalar, x.shape[first:last])),
        site.scalar(math.prod(x.shape[site.op.batch_axes : first])),
        site.scalar(columns),
        site.size(run) if run > 1 else 1,
        lanes,
    )
    return Launch(kernel, rows, cycles=rows * columns * (3 + 2 * run / lanes), columns=columns)


CANDIDATES = (shuffle_channels, move_strided, copy_parts, pad_constant, pad_from_input, gather_runs)
