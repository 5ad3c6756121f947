"""Depthwise convolution by dot products over interleaved rows.

A column is one register of consecutive elements from each input row under the window.
Interleaving it brings the rows of each element together, so that one dot product covers a
column of the window. The same registers serve two result rows, and the next results to the
right. A register may hold several pixels: a row is just elements, and the weights repeat.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product

import numpy as np

from zeropoint.arith.rescale import Rescaler
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.site import Site
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    Variable,
    ceil_div,
    u64,
)
from zeropoint.lang.cpu import interleaved_order
from zeropoint.ops.conv import Conv
from zeropoint.ops.window import Pair
from zeropoint.quant import Array
from zeropoint.target import Dot, Target

from .conv_filters import as_activations, choose_dot, has_constant_filters, prepare_filters
from .epilogue import Epilogue, Piece, in_epilogue
from .launch import Launch

#: Larger windows would unroll into too much code, and go to the matrix kernels.
_MAX_TAPS = 128
#: How many steps ahead inputs are requested.
_AHEAD = 4
#: A step may need this many registers even where there are fewer: a carried column that spills
#: still costs less than interleaving it again.
_LEAST_ROOM = 22
#: For each bundle of rows, its interleaved registers.
Column = list[list[Value]]


@dataclass(frozen=True)
class Tiling:
    """Which results one step computes, and which inputs it needs for them."""

    dot: Dot
    #: The activations in a register.
    lanes: int
    channels: int
    window: Pair
    stride: Pair
    dilation: Pair
    #: The pixels that count as one wide pixel, which is cut into chunks of one register.
    pixels: int
    #: The result rows and wide pixels of a step.
    height: int
    width: int
    #: Whether columns that the next step needs again stay in registers.
    carries: bool

    @property
    def chunks(self) -> int:
        return ceil_div(self.pixels * self.channels, self.lanes)

    @cached_property
    def spacing(self) -> Pair:
        """The distance of results that share inputs: dilation interleaves separate images."""
        down, across = (d if s == 1 else 1 for d, s in zip(self.dilation, self.stride, strict=True))
        return down, across if self.pixels == 1 else self.pixels

    def input_row(self, result: int, tap: int) -> int:
        return result * self.spacing[0] * self.stride[0] + tap * self.dilation[0]

    def input_column(self, result: int, tap: int) -> int:
        return result * self.spacing[1] * self.stride[1] + tap * self.dilation[1]

    @cached_property
    def bundles(self) -> list[list[int]]:
        """The step's input rows, as many at a time as one dot product takes."""
        pairs = product(range(self.height), range(self.window[0]))
        rows = sorted({self.input_row(*pair) for pair in pairs})
        return [rows[i : i + self.dot.depth] for i in range(0, len(rows), self.dot.depth)]

    @property
    def terms(self) -> list[tuple[int, int]]:
        """The (result row, bundle) pairs that take a dot product."""
        return [
            (result, index)
            for result in range(self.height)
            for index, bundle in enumerate(self.bundles)
            if any(self.input_row(result, tap) in bundle for tap in range(self.window[0]))
        ]

    @cached_property
    def columns(self) -> list[int]:
        pairs = product(range(self.width), range(self.window[1]))
        return sorted({self.input_column(*pair) for pair in pairs})

    @property
    def carried(self) -> list[int]:
        columns, advance = self.columns, self.input_column(self.width, 0)
        return [c for c in columns if c + advance in columns] if self.carries else []

    @property
    def registers(self) -> int:
        bundles = len(self.bundles)
        return self.dot.depth * (self.height * self.width + (len(self.carried) + 1) * bundles) + 2

    @property
    def worthwhile(self) -> bool:
        """Whether the step's results share enough inputs to repay the registers they crowd."""
        if self.pixels > 1:
            return self.width == 1 or self.window[1] > 3 or bool(self.carried)
        return self.height == 1 or self.stride[0] == 1

    def cycles(self, rows: int, width: int, registers: int) -> float:
        """An estimate for a result of this size, from the vector instructions."""
        depth, bundles = self.dot.depth, len(self.bundles)
        gathering = depth if self.pixels > 1 and self.stride[1] > 1 else 0
        column = bundles * (depth * math.log2(depth) + gathering + 1)
        products = len(self.terms) * self.window[1] * self.width * depth
        # Factors that find no registers are loaded again for each result.
        crowded = self.registers + 2 * depth > registers and (self.pixels == 1 or self.chunks < 4)
        finishing = self.height * self.width * ((3 + crowded) * depth + 1)
        step = (len(self.columns) - len(self.carried)) * column + products + finishing + 12
        step += max(self.registers - registers, 0)
        row = ceil_div(width, self.pixels * self.width) * step + len(self.carried) * column + 30
        return ceil_div(rows, self.height) * self.chunks * row / 2

    def spread(self, values: Array, target: Target) -> Array:
        """From [..., channel] to [chunk, ..., lane], lanes in the order of the sums."""
        order = interleaved_order(target, self.dot.activation, self.dot.depth)
        elements = np.arange(0, self.chunks * self.lanes, self.lanes)[:, None] + order
        return np.moveaxis(values[..., elements % self.channels], -2, 0)

    def pack(self, weights: Array, target: Target) -> Array:
        """From [row, column, channel] to [chunk, column, term, lane, row of the bundle]."""
        terms, bundles = self.terms, self.bundles
        packed = np.zeros(
            (self.window[1], len(terms), self.dot.depth, self.channels), self.dot.weight
        )
        for (term, (result, index)), tap in product(enumerate(terms), range(self.window[0])):
            if (row := self.input_row(result, tap)) in bundles[index]:
                packed[:, term, bundles[index].index(row)] = weights[tap]
        return self.spread(packed, target).swapaxes(-1, -2)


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
            for offset in t.columns:
                if offset in kept:
                    registers = [[slot.get() for slot in bundle] for bundle in kept[offset]]
                else:
                    registers = column(x, offset)
                for slots, values in zip(kept.get(offset - advance, ()), registers, strict=False):
                    for slot, value in zip(slots, values, strict=True):
                        slot.set(value)
                self._accumulate(k, totals, registers, offset, self.parts[:1], chunk)
                if self.needed:
                    with k.when(needed):
                        self._accumulate(k, totals, registers, offset, self.parts[1:], chunk)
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


def _choose_tiling(site: Site[Conv], dot: Dot) -> Tiling:
    op, (channels, *window, _) = site.op, site.inputs[1].shape
    lanes = site.target.vector_bytes // dot.activation.itemsize
    # A strided wide pixel is gathered by one shuffle, so it must fit one register.
    most = 64 if op.stride[1] == 1 else lanes // channels if op.stride[1] == 2 else 1
    counts = {1, max(lanes // channels, 1), 2, 4, lanes // math.gcd(lanes, channels)}
    steps = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))
    choices = [
        Tiling(
            dot,
            lanes,
            channels,
            (window[0], window[1]),
            op.stride,
            op.dilation,
            pixels,
            step[0],
            step[1],
            carries,
        )
        for pixels, step, carries in product(sorted(counts), steps, (False, True))
        if pixels == 1 or (pixels <= most and pixels * channels <= 16 * lanes)
    ]
    choices = [t for t in choices if t.worthwhile]
    room = max(site.target.registers, _LEAST_ROOM)
    fitting = [t for t in choices if t.registers <= room] or choices[:1]
    rows, width = site.output.shape[1:3] if site.specialised else (28, 28)
    # Larger steps must earn their longer code.
    return min(
        fitting,
        key=lambda t: (
            t.cycles(rows, width, site.target.registers) * (1 + 0.03 * t.height * t.width)
        ),
    )


@candidate(Conv, when=_is_depthwise, fuses=in_epilogue)
def depthwise_dot(site: Site[Conv]) -> Launch:
    """Dot products over interleaved rows."""
    x, target, (batch, rows, width, channels) = site.inputs[0], site.target, site.output.shape
    filters = prepare_filters(site, choose_dot(site))
    tiling = _choose_tiling(site, filters.dot)
    rest = filters.centred()[..., 0].transpose(1, 2, 0)
    parts: list[Array] = []
    while not parts or (filters.dot.weight.itemsize == 1 and rest.any()):
        part = np.clip(rest, -128, 127) if filters.dot.weight.itemsize == 1 else rest
        parts.append(tiling.pack(part, target))
        rest = rest - part
    needed = site.constant(parts[1].any((1, 2, 3, 4)).astype(np.uint8)) if len(parts) > 1 else None
    overhang = tiling.columns[-1] + tiling.input_column(tiling.width, 0) + max(site.op.padding[1])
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


CANDIDATES = (depthwise_dot,)
