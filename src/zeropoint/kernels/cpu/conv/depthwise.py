"""Depthwise convolution by dot products over interleaved rows.

A column is one register of consecutive elements from each input row under the window.
Interleaving it brings the rows of each element together, so that one dot product covers a
column of the window. The same registers serve two result rows, and the next results to the
right. A register may hold several pixels: a row is just elements, and the weights repeat.
"""

import math
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from zeropoint.arith.rescale import Rescaler
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.launch import Launch
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.filters import (
    as_activations,
    choose_dot,
    has_constant_filters,
    prepare_filters,
)
from zeropoint.kernels.site import Site
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    Variable,
    u64,
)
from zeropoint.lang.cpu import interleaved_order
from zeropoint.ops.conv import Conv
from zeropoint.quant import Array

from .tiling import Tiling, choose_tiling

#: Larger windows would unroll into too much code, and go to the matrix kernels.
_MAX_TAPS = 128
#: How many steps ahead inputs are requested.
_AHEAD = 4
#: For each bundle of rows, its interleaved registers.
Column = list[list[Value]]


@dataclass(frozen=True)
class Depthwise(CpuKernel):
    """A launch's rows are those of the result, and its columns the chunks."""

    tiling: Tiling
    x: Pointer
    #: A row of zero points, which stands in for those above and below the input.
    blank: Pointer
    #: Centred weights that do not fit the instruction's type are a sum of parts that do. Those
    #: after the first are mostly zero; `needed` says for each chunk whether they are not.
    parts: tuple[Pointer, ...]
    needed: Pointer | None
    bias: Pointer
    rescaler: Rescaler
    factors: tuple[Pointer, ...]
    y: Epilogue
    height: Size
    width: Size
    top: Size
    left: Size
    result_height: Size
    result_width: Size

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        t, spacing = self.tiling, self.tiling.spacing[0]
        with k.loop(
            rows.start // self.result_height, (rows.stop - 1) // self.result_height + 1
        ) as image:
            origin = image * self.result_height
            start, stop = (
                k.max(rows.start - origin, 0),
                k.min(rows.stop - origin, self.result_height),
            )
            with k.loop(start, stop, t.height * spacing) as first, k.loop(spacing) as phase:
                y = first + phase
                sources = [[self._row(k, image, y, i) for i in bundle] for bundle in t.bundles]
                phases = t.spacing[1] if t.pixels == 1 else 1
                with k.when(y < stop), k.loop(*columns) as chunk, k.loop(phases) as x:
                    self._sweep(k, sources, origin + y, stop - y, chunk, x)

    def _row(self, k: CpuBuilder, image: Value, y: Value, offset: int) -> Pointer:
        row = y * self.tiling.stride[0] + offset - self.top
        inside = self.x + (image * self.height + row) * (self.width * self.tiling.channels)
        return k.either((row >= 0) & (row < self.height), inside, self.blank)

    def _column(self, k: CpuBuilder, sources: list[list[Pointer]], x: Value, at: Value) -> Column:
        """The interleaved registers that start in pixel `x`, `at` elements into the rows."""
        t = self.tiling
        gathers = t.pixels > 1 and t.stride[1] > 1
        lanes = t.lanes * (t.stride[1] if gathers else 1)
        fill, end = self.blank.load(), self.width * t.channels - at
        rows = [row for bundle in sources for row in bundle]
        if self.x.padded and t.pixels == 1:
            # The lanes that reach into the next pixel give no results.
            slots = [k.var(self.blank.load(0, lanes)) for _ in rows]
            with k.when(x.view(u64) < k.value(self.width, k.index).view(u64)):
                for slot, row in zip(slots, rows, strict=True):
                    slot.set(row.load(at, lanes))
            loaded = [slot.get() for slot in slots]
        elif self.x.padded:
            slots = [k.var(row.load(at, lanes)) for row in rows]
            starts = k.value(k.max(self.width * t.channels - lanes + 1, 0), k.index)
            with k.when(at.view(u64) >= starts.view(u64)):
                inside = k.lane_mask(lanes, -at, end)
                for slot in slots:
                    slot.set(k.select(inside, slot.get(), fill))
            loaded = [slot.get() for slot in slots]
        else:
            loaded = [row.load(at, lanes, end, skip=-at, fill=fill) for row in rows]
        if gathers:
            pixel, channel = np.divmod(np.arange(t.lanes), t.channels)
            picks = (pixel * t.stride[1] * t.channels + channel) % lanes
            loaded = [value.shuffle(picks) for value in loaded]
        loaded = [as_activations(value, t.dot.activation) for value in loaded]
        # A short last bundle repeats a row, under zero weights.
        loaded += loaded[-1:] * (-len(loaded) % t.dot.depth)
        depth = t.dot.depth
        return [k.interleave(loaded[i : i + depth]) for i in range(0, len(loaded), depth)]

    def _straddling(self, k: CpuBuilder, left: Column, right: Column, shift: int) -> Column:
        """The column that starts `shift` elements into `left`, and goes on in `right`."""
        t = self.tiling
        order = np.array(interleaved_order(k.target, t.dot.activation, t.dot.depth))
        places = np.concatenate([np.argsort(order), np.argsort(order) + t.lanes])[order + shift]
        group, count = (
            np.dtype(f"u{t.dot.depth * t.dot.activation.itemsize}"),
            t.lanes // t.dot.depth,
        )

        def register(first: list[Value], second: list[Value], wanted: Array) -> Value:
            source = wanted[0] % t.lanes // count
            both = k.concat([first[source].view(group), second[source].view(group)])
            return both.shuffle(wanted // t.lanes * count + wanted % count).view(t.dot.activation)

        return [
            [register(*bundles, wanted) for wanted in places.reshape(-1, count)]
            for bundles in zip(left, right, strict=True)
        ]

    def _sweep(
        self,
        k: CpuBuilder,
        sources: list[list[Pointer]],
        row: Value,
        rows_left: Value,
        chunk: Value,
        first: Value,
    ) -> None:
        """Compute one chunk of the step's rows, from left to right."""
        t, element = self.tiling, chunk * self.tiling.lanes

        def column(x: Value, offset: int) -> Column:
            at = k.pinned(x * (t.stride[1] * t.channels) + (element - self.left * t.channels))
            if x is not first and t.channels > t.lanes:
                # The hardware does not follow these strides. Rows above are cached already.
                for source in [*chain(*sources)][-t.height * t.stride[0] :]:
                    k.prefetch(source + (at + (offset + _AHEAD * advance) * t.channels))
            return self._column(
                k, sources, x * t.stride[1] + (offset - self.left), at + offset * t.channels
            )

        kept = {c: [[k.var(v) for v in bundle] for bundle in column(first, c)] for c in t.carried}
        factors = [array.load(element, t.lanes) for array in self.factors]
        needed = self.needed.load(chunk).ne(0) if self.needed else False
        advance = t.input_column(t.width, 0)
        with k.loop(first, self.result_width, t.width * t.spacing[1]) as x:
            bias = self.bias.load(element, t.lanes).split(t.lanes // t.dot.depth)
            totals = [[[k.var(b) for b in bias] for _ in range(t.width)] for _ in range(t.height)]
            known = {c: [[slot.get() for slot in bundle] for bundle in kept[c]] for c in kept}
            for offset in t.columns:
                sides = t.sides(offset)
                known |= {side: column(x, side) for side in sides if side not in known}
                registers = known[sides[0]]
                if len(sides) > 1:
                    shift = (offset - sides[0]) * t.channels
                    registers = self._straddling(k, registers, known[sides[1]], shift)
                self._accumulate(k, totals, registers, offset, self.parts[:1], chunk)
                if self.needed:
                    with k.when(needed):
                        self._accumulate(k, totals, registers, offset, self.parts[1:], chunk)
            for offset, slots in kept.items():
                for slot, value in zip(chain(*slots), chain(*known[offset + advance]), strict=True):
                    slot.set(value)
            for i, j in product(range(t.height), range(t.width)):
                down, across = i * t.spacing[0], x + j * t.spacing[1]
                exists = (rows_left > down if i else True) & (
                    across < self.result_width if j else True
                )
                with k.when(exists):
                    sums = k.concat([total.get() for total in totals[i][j]])
                    self._finish(k, sums, factors, row + down, across, element)

    def _accumulate(
        self,
        k: CpuBuilder,
        totals: list[list[list[Variable]]],
        registers: Column,
        offset: int,
        parts: tuple[Pointer, ...],
        chunk: Value,
    ) -> None:
        """Add one column's products to every result under whose window it lies."""
        t, terms = self.tiling, self.tiling.terms
        size = len(terms) * t.dot.depth * t.lanes
        for part, j, tap in product(parts, range(t.width), range(t.window[1])):
            if t.input_column(j, tap) == offset:
                # Too many to keep in registers, so they must not be hoisted out of the loop.
                start = k.address(part + chunk * (t.window[1] * size))
                weights = k.pointer(k.pinned(start), part.dtype)
                for term, (i, bundle) in enumerate(terms):
                    for n, (total, codes) in enumerate(
                        zip(totals[i][j], registers[bundle], strict=True)
                    ):
                        at = tap * size + (term * t.dot.depth + n) * t.lanes
                        total.set(k.dot(total.get(), codes, weights.load(at, t.lanes)))
                for i in range(t.height):
                    k.settle(k.concat([total.get() for total in totals[i][j]]))

    def _finish(
        self, k: CpuBuilder, sums: Value, factors: list[Value], row: Value, x: Value, element: Value
    ) -> None:
        t = self.tiling
        order = interleaved_order(k.target, t.dot.activation, t.dot.depth)
        results = self.rescaler(k, sums, factors).shuffle(np.argsort(order))
        elements: Size = t.pixels * t.channels
        whole = isinstance(self.result_width, int) and self.result_width % t.pixels == 0
        if t.pixels > 1 and not whole:
            elements = k.min((self.result_width - x) * t.channels, elements)
        full = isinstance(elements, int) and elements % t.lanes == 0
        live = None if full else elements if t.chunks == 1 else elements - element
        offset = (row * self.result_width + x) * t.channels + element
        self.y.store(k, results, Piece(offset, t.lanes, live))


def _is_depthwise(site: Site[Conv]) -> bool:
    filters, height, width, depth = site.inputs[1].shape
    return (
        depth == 1
        and filters == site.op.groups
        and height * width <= _MAX_TAPS
        and has_constant_filters(site)
    )


@candidate(Conv, when=_is_depthwise, fuses=in_epilogue)
def depthwise_dot(site: Site[Conv]) -> Launch:
    """Dot products over interleaved rows."""
    x, target, (batch, rows, width, channels) = site.inputs[0], site.target, site.output.shape
    filters = prepare_filters(site, choose_dot(site))
    tiling = choose_tiling(site, filters.dot)
    rest = filters.centred()[..., 0].transpose(1, 2, 0)
    parts: list[Array] = []
    while not parts or (filters.dot.weight.itemsize == 1 and rest.any()):
        part = np.clip(rest, -128, 127) if filters.dot.weight.itemsize == 1 else rest
        parts.append(tiling.pack(part, target))
        rest = rest - part
    needed = site.constant(parts[1].any((1, 2, 3, 4)).astype(np.uint8)) if len(parts) > 1 else None
    overhang = tiling.loaded[-1] + tiling.input_column(tiling.width, 0) + max(site.op.padding[1])
    # A step reads the rows for all its results, wanted or not.
    step = tiling.height * tiling.spacing[0]
    overhang += tiling.input_row(tiling.height - 1, 0) * x.shape[2]
    kernel = Depthwise(
        tiling,
        site.read(x, (overhang * channels + 4 * tiling.lanes) * x.dtype.itemsize),
        site.constant(np.full(x.shape[2] * channels + tiling.lanes, x.spec.zero_point, x.dtype)),
        tuple(map(site.constant, parts)),
        needed,
        site.constant(tiling.spread(filters.bias, target)),
        filters.factors.rescaler,
        tuple(site.constant(tiling.spread(array, target)) for array in filters.factors.arrays),
        Epilogue.of(site),
        *map(site.size, (*x.shape[1:3], site.op.padding[0][0], site.op.padding[1][0], rows, width)),
    )
    return Launch(
        kernel,
        batch * rows,
        batch * tiling.cycles(rows, width, target.registers),
        grain=step if batch == 1 else math.gcd(step, rows),
        ordered=True,
        columns=tiling.chunks,
        shared_by_rows=parts[0].nbytes,
        # Columns would split each pixel, whereas the layers around tend to split by rows.
        shared_by_columns=x.spec.nbytes,
    )
