"""Move a box of elements, whose axes have any strides in the source and in the result."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zeropoint.kernels.epilogue import Epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value, ceil_div, round_up
from zeropoint.ops.layout import Digit, Layout
from zeropoint.quant import Array, Shape

from .blocks import (
    GROUP_BYTES,
    Block,
    Pattern,
    Place,
    Stream,
    Tile,
    cover,
    power_above,
    power_below,
)
from .launch import Launch

#: One unit of work moves about this many bytes, which stay in the first-level cache.
_UNIT_BYTES = 8192
#: A result that is written in order comes in slabs of at least these bytes, and at most so many.
_SLAB_BYTES, _MOST_SLABS = 2048, 1 << 16
#: A pattern may span this many registers to end on a register's boundary.
_PATTERN_REGISTERS = 4


class Axis(NamedTuple):
    size: int
    #: The strides, in elements.
    source: int
    target: int


NO_AXIS = Axis(1, 0, 0)


class Sweep(NamedTuple):
    """An axis that the kernel walks in blocks of `step`, a `chunk` of it per unit of work."""

    step: int
    chunk: Value
    #: Where the last block begins, or None if there is only one.
    last: Value | None
    #: Whether the axis may be shorter than a block, and `last` negative.
    any_size: bool

    def missing(self, k: CpuBuilder) -> Size:
        return k.max(-self.last, 0) if self.any_size and self.last is not None else 0

    @contextmanager
    def loop(self, k: CpuBuilder, start: Value) -> Iterator[Value]:
        if self.last is None:
            yield k.value(0, k.index)
            return
        with k.loop(start, k.min(start + self.chunk, self.last + self.step), self.step) as at:
            yield at if self.step == 1 else k.min(at, self.last + self.missing(k))


@dataclass(frozen=True)
class Move(CpuKernel):
    """A unit of work is a rectangle of blocks: some lines, and a chunk along them.

    Sizes and strides are data, so that boxes of any rank and shape share their code.
    """

    block: Block
    y: Epilogue
    along: Sweep
    across: Sweep
    #: From one line to the next, in the source and in the result.
    strides: tuple[Value, Value]
    #: A unit's number has one digit for each row of this table, the fastest first. A row holds
    #: the digit's size, and what it adds to each of the four `origin`s.
    digits: Pointer
    rank: Value
    #: The offsets in the source and the result, and the positions along and across the lines.
    origin: tuple[Value, ...]
    units_per_row: Value

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        with k.loop(rows.start * self.units_per_row, rows.stop * self.units_per_row) as unit:
            rest, sums = k.var(unit), [k.var(start) for start in self.origin]
            with k.loop(self.rank) as row:
                size, *amounts = (self.digits.load(row * 5 + i) for i in range(5))
                digit = rest.get() % size
                rest.set(rest.get() // size)
                for total, amount in zip(sums, amounts, strict=True):
                    total.set(total.get() + digit * amount)
            origin = [total.get() for total in sums]
            missing = self.along.missing(k), self.across.missing(k)
            lacking = missing[0] + missing[1]
            with k.when(lacking <= 0):
                self._move_unit(k, origin, (0, 0))
            if isinstance(lacking, Value):
                with k.when(lacking > 0):
                    self._move_unit(k, origin, missing)

    def _move_unit(self, k: CpuBuilder, origin: list[Value], missing: tuple[Size, Size]) -> None:
        source, target, along, across = origin
        with self.across.loop(k, across) as line:
            starts = source + line * self.strides[0], target + line * self.strides[1]
            with self.along.loop(k, along) as at:
                self.block.move(k, self.y, Place(*starts, at, *missing))


class Plan(NamedTuple):
    """A block, and how it tiles a box."""

    block: Block
    #: A rough count of cycles per element.
    cost: float
    #: The size of the axis along the lines, and the block's extent on it.
    length: int
    step: int
    #: The axis across the lines, and the block's extent on it.
    across: Axis = NO_AXIS
    height: int = 1
    others: Sequence[Axis] = ()

    def cycles(self, size: int, y: Epilogue) -> float:
        return size * (self.cost + len(y.stages) / 16)


def _launch(
    site: Site[Any],
    y: Epilogue,
    plan: Plan,
    size: int,
    corner: tuple[int, int],
    slabs: Sequence[Axis],
) -> Launch:
    """Move `size` elements from these offsets on, once for each of the `slabs`.

    If there are slabs, they are the launch's rows. Otherwise each unit of work is one.
    """
    others, across = list(plan.others), plan.across
    per_step = size // (plan.length * across.size * math.prod(axis.size for axis in others))
    budget = max(_UNIT_BYTES // (per_step * site.output.dtype.itemsize), 1)
    # Lines that interleave in the source go together, while it is in the cache.
    together = 4 * plan.height if 0 < abs(across.source) < plan.length or plan.height > 1 else 1
    chunk = round_up(min(plan.length, ceil_div(budget, together)), plan.step)
    lines = round_up(ceil_div(budget, chunk), plan.height)
    # The axes with short strides go fastest, since their elements share cache lines.
    others.sort(key=lambda axis: min(abs(axis.source), axis.target))
    chunks = [
        (ceil_div(plan.length, chunk), 0, 0, chunk, 0),
        (ceil_div(across.size, lines), 0, 0, 0, lines),
    ]
    digits = [(*axis, 0, 0) for axis in others]
    near = sum(axis.target < across.target * lines for axis in others)
    digits = [row for row in (*digits[:near], *chunks, *digits[near:]) if row[0] > 1]
    units, repeats = math.prod(row[0] for row in digits), math.prod(axis.size for axis in slabs)
    digits += [(*axis, 0, 0) for axis in reversed(slabs)]

    def sweep(length: int, step: int, chunk: int, may_vanish: bool) -> Sweep:
        single = length == step and may_vanish
        last = None if single else site.scalar(length - step)
        return Sweep(step, site.scalar(chunk), last, any_size=step > 1 and not site.specialised)

    kernel = Move(
        plan.block,
        y,
        sweep(plan.length, plan.step, chunk, site.specialised),
        sweep(across.size, plan.height, lines, may_vanish=False),
        (site.scalar(across.source), site.scalar(across.target)),
        site.constant(np.array(digits, np.int64)),
        site.scalar(len(digits)),
        tuple(map(site.scalar, (*corner, 0, 0))),
        site.scalar(units if slabs else 1),
    )
    singly = isinstance(plan.block, Pattern) and plan.block.size == 1
    if singly and size * repeats > max(site.output.spec.size // 2, _UNIT_BYTES):
        site.caveats.add("the strides allow only one element at a time")
    cycles = plan.cycles(size * repeats, y)
    return Launch(kernel, repeats if slabs else units, cycles, ordered=bool(slabs))


def _assumed(site: Site[Any], size: int, channels: Shape) -> int:
    """The size to choose a block for. In a direct call, only that of the `channels` may count."""
    return size if site.specialised or (size,) == channels else _UNIT_BYTES


def pattern_plan(
    site: Site[Any], streams: Sequence[Stream], which: Array, places: Array, length: int
) -> Plan:
    """For `length` steps, whose element i is at `places[i]` of stream `which[i]`."""
    room = _assumed(site, length, site.output.shape[-1:] if len(places) == 1 else ())
    width, itemsize = len(places), site.output.dtype.itemsize
    register = site.target.vector_bytes // itemsize
    # Narrowing nodes in the epilogue are fastest on a whole register of their results.
    whole = site.target.vector_bytes // min(itemsize, site.result.dtype.itemsize)
    steps = whole // math.gcd(whole, width)
    if steps * width > _PATTERN_REGISTERS * whole or steps > room:
        steps = max(whole // width, 1)
    if steps > room:
        steps = power_below(room)
    pitches = np.array([stream.pitch for stream in streams])[which]
    every_place = (places + pitches * np.arange(steps)[:, None]).reshape(-1)
    lanes = min(register, power_above(steps * width))
    registers = cover(np.tile(which, steps).tolist(), every_place.tolist(), lanes)
    block = Pattern(
        tuple(streams),
        width,
        steps * width,
        tuple(map(tuple, registers)),
    )
    cycles = 0.5 + sum(0.5 + len(windows) for windows in registers)
    return Plan(block, cycles / block.size, length, steps)


def _with_lines(plan: Plan, axes: Sequence[Axis]) -> Plan:
    """Give the plan its other axes. The innermost that is long enough goes across the lines."""
    if not axes:
        return plan
    chosen = max(range(len(axes)), key=lambda i: (min(axes[i].size, 8), i))
    return plan._replace(across=axes[chosen], others=[*axes[:chosen], *axes[chosen + 1 :]])


def _patterns(site: Site[Any], x: Pointer, axes: list[Axis]) -> Iterator[Plan]:
    """Lines along the last axis, or along an earlier one with the axes after it as a pattern."""
    register = site.target.vector_bytes // x.dtype.itemsize
    # A pattern is part of the code, and in direct calls it must not span an image's width.
    widest = _PATTERN_REGISTERS * register if site.specialised else GROUP_BYTES
    width = 1
    for index in reversed(range(len(axes))):
        line, inner = axes[index], axes[index + 1 :]
        if line.target != width or width > widest:
            return
        if abs(line.source) <= max(8, 4 * width, min(32 // x.dtype.itemsize, 16 * (width - 1))):
            # Far-apart parts, such as the planes of an image, are streams of their own.
            near = 4 * register if site.specialised else abs(line.source)
            far = [abs(axis.source) > near for axis in inner]
            planes, places = (
                Layout.of(
                    (axis.size, axis.source if is_far == wanted else 0)
                    for axis, is_far in zip(inner, far, strict=True)
                ).places()
                for wanted in (True, False)
            )
            starts, which = np.unique(planes, return_inverse=True)
            if len(starts) > 8:
                return
            streams = [Stream(x, line.source, site.scalar(start)) for start in starts]
            plan = pattern_plan(site, streams, which, places, line.size)
            yield _with_lines(plan, axes[:index])
        width *= line.size


def _tile(site: Site[Any], x: Pointer, axes: list[Axis]) -> Iterator[Plan]:
    """A transposition, of single elements or of short runs that are contiguous on both sides."""
    cell = 1
    if axes[-1].source == 1:
        *axes, (cell, _, _) = axes
    cell_bytes = cell * x.dtype.itemsize
    across = next((axis for axis in axes[:-1] if axis.source == cell), None)
    if cell_bytes not in (1, 2, 4, 8) or across is None or axes[-1].target != cell:
        return
    line, side = axes[-1], GROUP_BYTES // cell_bytes
    rows, columns = (
        size if size < side else min(power_below(size), site.target.vector_bytes // cell_bytes)
        for size in (
            _assumed(site, line.size, site.output.shape[-1:]),
            _assumed(site, across.size, site.inputs[0].shape[-1:]),
        )
    )
    if rows >= columns:
        columns = min(columns, side)
    else:
        rows = min(rows, side)
    block = Tile(x, site.scalar(line.source), site.scalar(across.target), cell, rows, columns)
    cycles = side * (side.bit_length() - 1) + (rows + columns) / 2
    others = [axis for axis in axes[:-1] if axis is not across]
    yield Plan(block, cycles / (rows * columns * cell), line.size, rows, across, columns, others)


def _elements(site: Site[Any], x: Pointer, axes: list[Axis]) -> Plan:
    """One element at a time, which suits any strides."""
    line = axes[-1]
    stream = Stream(x, site.scalar(line.source))
    block = Pattern((stream,), 1, 1, tuple(map(tuple, cover([0], [0], 1))))
    return _with_lines(Plan(block, 1.5, line.size, 1), axes[:-1])


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """As few axes as describe the box. The last has a stride of 1 in the result."""
    merged: list[Axis] = []
    for size, source, target in axes:
        if size == 1:
            continue
        if merged and merged[-1][1:] == (size * source, size * target):
            size *= merged.pop().size
        merged.append(Axis(size, source, target))
    return merged if merged and merged[-1].target == 1 else [*merged, Axis(1, 1, 1)]


def _best_plan(site: Site[Any], x: Pointer, axes: Sequence[Axis]) -> tuple[float, Plan]:
    """Whichever block should be fastest, and its cycles per element."""
    axes, size = _merged(axes), math.prod(axis.size for axis in axes)

    def cost(plan: Plan) -> float:
        """Count the elements that are moved twice, and what it takes to start a line."""
        if not site.specialised:
            return plan.cost
        blocks = ceil_div(plan.length, plan.step)
        repeats = blocks * plan.step / plan.length
        repeats *= round_up(plan.across.size, plan.height) / plan.across.size
        per_line = size / (plan.across.size * math.prod(axis.size for axis in plan.others))
        return plan.cost * repeats + 2 / (per_line * plan.height)

    plans = *_patterns(site, x, axes), *_tile(site, x, axes), _elements(site, x, axes)
    return min(((cost(plan), plan) for plan in plans), key=lambda pair: pair[0])


def move_box(
    site: Site[Any], y: Epilogue, x: Pointer, axes: Sequence[Axis], source: int = 0, target: int = 0
) -> Launch:
    """Move the box that starts at these offsets."""
    size = math.prod(axis.size for axis in axes)
    return _launch(site, y, _best_plan(site, x, axes)[1], size, (source, target), ())


def move_layout(site: Site[Any], y: Epilogue, x: Pointer, layout: Layout) -> Launch:
    """Fill the whole result: in order, so that the step can join a chain, if that costs little."""

    def axes_of(digits: Sequence[Digit], unit: int = 1) -> list[Axis]:
        sizes = [digit.size for digit in digits]
        return [Axis(*digit, unit * math.prod(sizes[i + 1 :])) for i, digit in enumerate(digits)]

    out, corner = site.output.spec, (layout.offset, 0)
    cost, plan = _best_plan(site, x, axes_of(layout.digits))
    rows = math.prod(out.shape[:2])
    most = min(out.nbytes // _SLAB_BYTES, rows, _MOST_SLABS) if site.specialised else 0
    for count in range(most, max(most // 8, 1), -1):
        parts = None if rows % count else layout.split((count, out.size // count))
        if parts is not None:
            slab_cost, slab = _best_plan(site, x, axes_of(parts[1]))
            if slab_cost <= 1.2 * cost:
                size = out.size // count
                return _launch(site, y, slab, size, corner, axes_of(parts[0], size))
    return _launch(site, y, plan, out.size, corner, ())
