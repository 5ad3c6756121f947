"""Resizing. Ratios reach the code only as tables, so one kernel serves them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.arith.folds import Finish, Rescaled, recoding, span
from zeropoint.arith.long_sum import UNROLLED, add_run, each, long_sum
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.reductions import keeps_encoding
from zeropoint.kernels.site import Site
from zeropoint.kernels.storage import elements, results
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    ceil_div,
    f32,
    i16,
    i32,
    i64,
    round_up,
    u8,
)
from zeropoint.ops.resize import Interpolation, Resize
from zeropoint.ops.sampling import RUN, Taps

from .folding import clear, lanes_for
from .launch import Launch
from .resize_columns import Fetch, Sampler, plan_sampler

#: The sums along rows that are held at a time; they stay in the first-level cache.
_HELD_SUMS = 6144


@dataclass(frozen=True)
class Planes:
    """The input and the output as lists of rows."""

    x: Pointer
    y: Epilogue
    #: The rows of one image, and the elements of one row, in the input and in the output.
    heights: tuple[Size, Size]
    widths: tuple[Size, Size]

    @classmethod
    def of(cls, site: Site[Resize]) -> "Planes":
        x, y = site.inputs[0].shape, site.output.shape
        heights = site.size(x[1]), site.size(y[1])
        widths = site.size(x[2] * x[3]), site.size(y[2] * y[3])
        return cls(elements(site), results(site), heights, widths)


@dataclass(frozen=True)
class Nearest(CpuKernel):
    """Rows are the output's, over the batch."""

    planes: Planes
    #: The input row of each output row.
    sources: Pointer
    sampler: Sampler
    finish: Finish

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        planes, step = self.planes, self.sampler.step
        height, width = planes.heights[1], planes.widths[1]
        # All but a row's last blocks store whole vectors, whose excess the next block overwrites.
        early = k.max(width - self.sampler.lanes, 0) // step
        blocks = (width + step - 1) // step
        with k.loop(*rows) as row:
            index = row // height * planes.heights[0] + self.sources.load(row % height)
            source = planes.x + index * planes.widths[0]
            for first, last, whole in ((0, early, True), (early, blocks, False)):
                with k.loop(first, last) as block:
                    for fetch in self.sampler.fetch(k, source, block):
                        offset = block * step + fetch.offset
                        piece = Piece(
                            row * width + offset, fetch.lanes, None if whole else width - offset
                        )
                        planes.y.store(k, self.finish(k, fetch.inputs(0)), piece)


@dataclass(frozen=True)
class Border:
    """`Interpolation.border_terms`, the last of them for each element of a row."""

    whole_rows: Pointer
    rows: Pointer
    columns: Pointer

    def share(self, row: Value, offset: Size, lanes: int) -> Value:
        return self.whole_rows.load(row) + self.rows.load(row) * self.columns.load(offset, lanes)


class Run(NamedTuple):
    """Taps of one output row whose input rows are held together."""

    #: The first one's place in the tables.
    entry: Value
    taps: Size
    is_last: Value | bool


@dataclass(frozen=True)
class Interpolating(CpuKernel):
    """Sum along each input row once, hold those sums, and mix them for every output row.

    Rows are the output's, over the batch. Columns are strips of `strip` of the sampler's blocks.
    """

    planes: Planes
    sampler: Sampler
    #: Subtracted from each input; or, if the sampler takes pairs, from the sum of their products.
    centre: Value | int
    taps: Size
    #: For each output row and tap: the input row, its place among the held ones, its weight.
    sources: Pointer
    slots: Pointer
    weights: Pointer
    #: Whether no product or sum rounds, so that they may fuse.
    exact: bool
    border: Border | None
    finish: Finish
    strip: Size
    held: Pointer
    pitch: Size
    #: The input row that each slot holds.
    tags: Pointer
    #: If there may be several runs of taps: a line of their totals, and one of what those lost.
    carried: Pointer | None

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        planes, strip = self.planes, self.strip * self.sampler.step
        height, width = planes.heights[1], planes.widths[1]
        whole = isinstance(strip, int) and isinstance(width, int) and strip >= width
        with k.loop(*columns) as column:
            index: Size = 0 if whole else column
            left = index * strip
            count = k.min(strip, width - left)
            blocks = (count + self.sampler.step - 1) // self.sampler.step
            clear(k, self.tags, k.min(self.taps, RUN), -1)
            with k.loop(*rows) as row:
                image, plane_row = row // height, row % height
                for run in self._runs(k, plane_row * self.taps):
                    with k.loop(run.entry, run.entry + run.taps) as tap:
                        source = image * planes.heights[0] + self.sources.load(tap)
                        slot = self.slots.load(tap)
                        with k.when(self.tags.load(slot).ne(source)):
                            self.tags.store(slot, source)
                            self._sum_along(k, source, slot, index * self.strip, blocks)
                    for offset, total, live in self._mix(k, run, count):
                        if self.border:
                            total += self.border.share(plane_row, left + offset, total.lanes)
                        piece = Piece(row * width + left + offset, total.lanes, live)
                        planes.y.store(k, self.finish(k, total), piece)

    def _runs(self, k: CpuBuilder, entry: Value) -> Iterator[Run]:
        """Emit the loop, if any, over the runs of an output row's taps."""
        if self.carried is None:
            yield Run(entry, self.taps, True)
            return
        with k.when(self.taps > RUN):
            clear(k, self.carried, 2 * self.pitch, -0.0)
        with k.loop(0, self.taps, RUN) as first:
            yield Run(entry + first, k.min(self.taps - first, RUN), first + RUN >= self.taps)

    def _sum_along(
        self, k: CpuBuilder, source: Value, slot: Value, first: Size, blocks: Size
    ) -> None:
        row, line = self.planes.x + source * self.planes.widths[0], self.held + slot * self.pitch
        with k.loop(blocks) as block:
            for fetch in self.sampler.fetch(k, row, first + block):
                line.store(block * self.sampler.step + fetch.offset, self._sums(k, fetch))

    def _sums(self, k: CpuBuilder, fetch: Fetch) -> Value:
        groups = self.sampler.groups

        def product(tap: Size) -> Value:
            inputs = fetch.inputs(tap)
            centred = inputs if inputs.dtype.kind == "f" else inputs.cast(i32) - self.centre
            return centred.cast(f32) * fetch.weights(tap)

        if self.sampler.depth == 1:
            return long_sum(k, groups, fetch.lanes, product)
        total = k.var(k.value(-self.centre, i32, fetch.lanes))
        for group in each(k, groups):
            total.set(k.dot(total.get(), fetch.inputs(group).cast(i16), fetch.weights(group)))
        return total.get().cast(f32)

    def _mix(self, k: CpuBuilder, run: Run, count: Size) -> Iterator[tuple[Size, Value, Size]]:
        """Add up a run of held rows. After the last, give each (offset, sums, live lanes)."""

        def source(tap: Size) -> tuple[Pointer, Value]:
            entry = run.entry + tap
            return self.held + self.slots.load(entry) * self.pitch, self.weights.load(entry)

        few = run.taps if isinstance(run.taps, int) and run.taps <= UNROLLED else 1
        first, *others = map(source, range(few))
        for offset, live in k.strides(0, count, k.lanes(u8)):
            lanes = lanes_for(live, k.lanes(u8))
            total = k.var(first[0].load(offset, lanes) * first[1])
            if self.carried is not None:
                with k.when(self.taps > RUN):
                    total.set(total.get() + self.carried.load(self.pitch + offset, lanes))
            for line, weight in others:
                total.set(self._add(k, total.get(), line.load(offset, lanes), weight))
            for tap in each(k, run.taps, few):
                line, weight = source(tap)
                total.set(self._add(k, total.get(), line.load(offset, lanes), weight))
            if self.carried is not None:
                with k.when(self.taps > RUN):
                    rounded, lost = add_run(k, self.carried.load(offset, lanes), total.get())
                    self.carried.store(offset, rounded)
                    self.carried.store(self.pitch + offset, lost)
                    total.set(rounded)
            with k.when(run.is_last):
                yield offset, total.get(), live

    def _add(self, k: CpuBuilder, total: Value, sums: Value, weight: Value) -> Value:
        return (
            k.dot(total, sums, weight.repeat(sums.lanes)) if self.exact else total + sums * weight
        )


def _picks(site: Site[Resize]) -> bool:
    return site.op.picks(site.inputs[0].spec)


def _nearest(site: Site[Resize]) -> Launch:
    x, out = site.inputs[0].spec, site.output.spec
    rows, columns = (site.op.taps(x, axis).indices for axis in (0, 1))
    lanes = site.target.vector_bytes // x.dtype.itemsize
    sampler, _ = plan_sampler(site, columns[..., None], np.ones((len(columns), 1, 1), u8), lanes, 1)
    kernel = Nearest(Planes.of(site), site.constant(rows), sampler, recoding(x, out, site))
    count = out.shape[0] * out.shape[1]
    return Launch(kernel, count, out.nbytes / 16 + 10 * count, ordered=True)


@candidate(Resize, when=lambda site: _picks(site) and keeps_encoding(site), fuses=in_epilogue)
def resize_nearest_codes(site: Site[Resize]) -> Launch:
    """Equal quantization: the codes are copied as they are."""
    return _nearest(site)


@candidate(Resize, when=_picks, fuses=in_epilogue)
def resize_nearest_requantize(site: Site[Resize]) -> Launch:
    """The quantization differs: copy the codes, then requantize them."""
    return _nearest(site)


def _is_whole(taps: Taps) -> bool:
    return bool(np.all((taps.weights == np.rint(taps.weights)) & (taps.weights >= 0)))


def _tap_count(site: Site[Resize], count: int) -> Size:
    """Only an area and an antialiasing filter grow with the ratio."""
    return site.size(count) if site.op.mode == "area" or site.op.antialias else count


def _columns(site: Site[Resize], numbers: Interpolation) -> tuple[Sampler, int, Value | int]:
    """The sampler, its step, and the centre in the form that it needs."""
    op, taps = site.op, numbers.columns
    indices, weights, centre = taps.indices, taps.weights.astype(f32), numbers.centre
    # Bytes times such weights are exact in float32, so integers give the same sums, two at once.
    paired = (
        site.inputs[0].dtype.itemsize == 1
        and op.mode != "cubic"
        and not op.antialias
        and numbers.border is None
        and taps.denominator < 2**15
        and _is_whole(taps)
    )
    if paired:
        odd = ((0, 0), (0, indices.shape[1] % 2))
        indices, weights = np.pad(indices, odd, "edge"), np.pad(weights, odd).astype(i16)
        centre *= int(taps.denominator)
    shape = len(indices), -1, 2 if paired else 1
    indices, weights = indices.reshape(shape), weights.reshape(shape)
    lanes, groups = site.target.vector_bytes // 4, _tap_count(site, indices.shape[1])
    return *plan_sampler(site, indices, weights, lanes, groups), site.offset(centre, i32)


def _interpolating(site: Site[Resize]) -> Launch:
    x, out, lanes = site.inputs[0].spec, site.output.spec, site.target.vector_bytes
    numbers = site.op.interpolation(out, x)
    rows, columns = numbers.rows, numbers.columns
    sampler, step, centre = _columns(site, numbers)
    taps, width = rows.indices.shape[1], out.shape[2] * out.shape[3]
    held, tap_count = min(taps, RUN), _tap_count(site, taps)

    blocks = ceil_div(width, step)
    strip = ceil_div(blocks, ceil_div(blocks, max(_HELD_SUMS // held // step, lanes // step, 1)))
    pitch = round_up(strip * step, lanes) + lanes
    gains = (np.abs(axis.weights).sum(axis=1).max() for axis in (rows, columns))
    bound = span(x.dtype) * max(float(np.prod(list(gains))), 1)
    exact = site.specialised and bound < 2**24 and _is_whole(rows) and _is_whole(columns)
    border = None
    if numbers.border is not None:
        whole_rows, by_row, by_column = numbers.border_terms()
        border = Border(*map(site.constant, (whole_rows, by_row, by_column.repeat(out.shape[3]))))
        bound += abs(float(numbers.border)) * rows.denominator * columns.denominator * 2

    kernel = Interpolating(
        Planes.of(site),
        sampler,
        centre,
        tap_count,
        site.constant(rows.indices),
        site.constant(rows.indices % held),
        site.constant(rows.weights.astype(f32)),
        bool(exact),
        border,
        Rescaled.of(numbers.rescaling, site, bound),
        site.size(strip),
        site.scratch(held * pitch, f32),
        site.size(pitch),
        site.scratch(held + lanes, i64),
        site.scratch(2 * pitch, f32) if taps > RUN or isinstance(tap_count, Value) else None,
    )
    along = min(x.shape[1], taps * out.shape[1]) * out.shape[0] * width * columns.indices.shape[1]
    cycles = out.size * (taps + 3) / 32 + along / 12 + 20 * out.shape[0] * out.shape[1]
    return Launch(
        kernel, out.shape[0] * out.shape[1], cycles, columns=ceil_div(blocks, strip), ordered=True
    )


@candidate(Resize, when=keeps_encoding, fuses=in_epilogue)
def resize_codes(site: Site[Resize]) -> Launch:
    """Equal quantization: scale and zero point cancel, so the codes are interpolated."""
    return _interpolating(site)


@candidate(Resize, fuses=in_epilogue)
def resize_requantize(site: Site[Resize]) -> Launch:
    """The quantization differs: interpolate the centred codes, and requantize as they round."""
    return _interpolating(site)


CANDIDATES = (resize_nearest_codes, resize_nearest_requantize, resize_codes, resize_requantize)
