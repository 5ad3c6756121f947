"""Reductions: lay out the axes, and choose the fold and the way through the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from zeropoint.arith import folds
from zeropoint.arith.folds import Finish, Fold, span, stored_type
from zeropoint.arith.reals import Decoder
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.site import Site
from zeropoint.lang import ceil_div, f64, i32, i64
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import Spec

from .epilogue import in_epilogue
from .folding import block_lanes, elements, lanes_for, results
from .launch import Launch
from .reduce_kernels import Axes, Blocks, Columns, InOrder, Reduction, Rows, Shares

#: Code for any size is ready for this many elements a result, and for sums to match.
_ANY_COUNT = 2**23 - 1024
#: The totals of one strip, which stay in the first-level cache.
_STRIP_BYTES = 16384
#: A reduction of few results is split into parts of at least this size, for threads to share.
_PART_BYTES = 1 << 17
_MOST_PARTS = 16


@dataclass(frozen=True)
class Layout:
    """Like neighbours among the axes merged: [kept and runs, in any order][length][inner]."""

    #: (size, stride), innermost first.
    kept: list[tuple[int, int]]
    runs: list[tuple[int, int]]
    length: int
    inner: int
    #: Whether results lie side by side in the input, or else there is just one.
    by_columns: bool

    @classmethod
    def of(cls, site: Site[Reduce]) -> "Layout":
        (x,) = site.inputs
        reduced = site.op.reduced(len(x.shape))
        # Code for any size cannot rely on an axis staying at size 1.
        axes = [(n, i in reduced) for i, n in enumerate(x.shape) if n != 1 or not site.specialised]
        if x.dtype.kind == "c":
            axes.append((2, False))
        groups, stride = [], 1
        for is_reduced, group in groupby(reversed(axes), key=lambda axis: axis[1]):
            size = math.prod(n for n, _ in group)
            groups.append((size, stride, is_reduced))
            stride *= size
        keeps_innermost = bool(groups) and not groups[0][2]
        inner = groups.pop(0)[0] if keeps_innermost else 1
        length = groups.pop(0)[0] if groups else 1
        kept, runs = ([g[:2] for g in groups if g[2] == wanted] for wanted in (False, True))
        return cls(kept, runs, length, inner, keeps_innermost or not kept)

    @property
    def outer(self) -> int:
        return math.prod(size for size, _ in self.kept)


def _axes(site: Site[Reduce], axes: list[tuple[int, int]]) -> Axes:
    return Axes(tuple(site.size(n) for n, _ in axes), tuple(site.size(n) for _, n in axes))


def _is_plain_integer(spec: Spec) -> bool:
    return spec.quant is None and spec.dtype.kind in "iub"


def _needs_order(site: Site[Reduce]) -> bool:
    kind = site.op.kind
    return kind == "prod" or (kind == "sum_squares" and _is_plain_integer(site.inputs[0].spec))


def _is_foldable(site: Site[Reduce]) -> bool:
    """A key has room for 32 bits of an element and 31 of its position."""
    x = site.inputs[0].spec
    if site.op.kind in ("argmin", "argmax"):
        return x.dtype.itemsize <= 4 and site.op.count(x) < 2**31 - 1024
    return not _needs_order(site)


def _fold(site: Site[Reduce], along_rows: bool) -> Fold:
    op, x = site.op, site.inputs[0].spec
    element = stored_type(x.dtype)
    if op.kind in ("min", "max"):
        return folds.Extreme(element, op.kind == "max")
    if op.kind in ("argmin", "argmax"):
        return folds.Place(element, op.kind == "argmax", op.last_index)
    zero_point = 0 if x.quant is None else site.offset(x.zero_point, i32)
    by_dot = along_rows and element.itemsize == 1
    if op.kind == "sum_squares":
        return folds.Squares(element, zero_point, by_dot)
    if by_dot:
        return folds.SumByDot(element, zero_point, site.target.dot)
    return folds.Sum(element, zero_point)


def _finish(site: Site[Reduce], fold: Fold) -> Finish:
    op, x, out = site.op, site.inputs[0].spec, site.output.spec
    count = op.count(x)
    if isinstance(fold, folds.Place):
        return folds.Index(fold, site.size(count - 1), out.dtype)
    if isinstance(fold, folds.Extreme):
        return folds.recoding(x, out, site)
    if x.dtype.kind == "c" or (_is_plain_integer(x) and (op.kind, out.dtype) == ("sum", i64)):
        return folds.Converted(stored_type(out.dtype))
    if _is_plain_integer(x):
        return folds.Divided.of(out, site, count if op.kind == "mean" else 1)
    bound = max(count, 1) * span(x.dtype) ** (2 if op.kind == "sum_squares" else 1)
    return folds.Rescaled.of(op.rescaling(out, x), site, bound)


def _job(site: Site[Reduce], layout: Layout, fold: Fold, padded_length: int) -> Reduction:
    """`padded_length` counts a run's fillers too, since they have positions."""
    runs = math.prod(size for size, _ in layout.runs)
    count = (runs - 1) * layout.length + padded_length
    dtype = fold.dtype(count if site.specialised else max(count, _ANY_COUNT))
    kept, runs_axes = _axes(site, layout.kept), _axes(site, layout.runs)
    finish, length = _finish(site, fold), site.size(layout.length)
    return Reduction(elements(site), results(site), fold, finish, dtype, kept, runs_axes, length)


def _cycles(site: Site[Any], per_result: float = 0.5) -> float:
    return site.inputs[0].spec.nbytes / 24 + site.output.spec.size * per_result


def _has_tiny_blocks(site: Site[Reduce]) -> bool:
    layout, shape = Layout.of(site), site.inputs[0].shape
    if not _is_foldable(site) or layout.runs or not layout.kept or layout.length == 0:
        return False
    if site.specialised:
        return layout.length <= 8 and layout.inner <= site.target.vector_bytes // 4
    # Of all sizes, only the channels may shape the code.
    return site.op.reduced(len(shape)) == (len(shape) - 1,) and layout.length <= 4


@candidate(Reduce, when=_has_tiny_blocks, fuses=in_epilogue)
def reduce_blocks(site: Site[Reduce]) -> Launch:
    """Whole totals, rounded and saturated once; shuffles take their few elements apart."""
    layout = Layout.of(site)
    job = _job(site, layout, _fold(site, along_rows=False), layout.length)
    lanes = max(site.target.vector_bytes // job.x.dtype.itemsize, site.target.vector_bytes // 4)
    kernel = Blocks(job, lanes, layout.length, layout.inner)
    return Launch(kernel, layout.outer, _cycles(site), grain=lanes // layout.inner, ordered=True)


@candidate(
    Reduce,
    when=lambda site: _is_foldable(site) and not Layout.of(site).by_columns,
    fuses=in_epilogue,
)
def reduce_rows(site: Site[Reduce]) -> Launch:
    """Whole totals, rounded and saturated once; each runs along a row, and many share a tree."""
    layout, fold = Layout.of(site), _fold(site, along_rows=True)
    lanes = block_lanes(site, fold.dtype(fold.run))
    lanes = max(lanes_for(site.size(layout.length), lanes), fold.density)
    job = _job(site, layout, fold, ceil_div(layout.length, lanes) * lanes)
    group = min(max(site.target.vector_bytes // job.dtype.itemsize, 8), 32)
    grain = group if layout.length < 1024 else 1
    return Launch(Rows(job, lanes, group), layout.outer, _cycles(site, 4), grain, ordered=True)


def _stacked(layout: Layout, lanes: int) -> int:
    """The rows that make a line of whole vectors, or one so long that its last hardly counts."""
    stacked = 1
    while stacked * layout.inner % lanes and stacked * layout.inner < 8 * lanes:
        # Each doubling costs a round at the end, which only enough lines repay.
        if layout.length < (2 if stacked * layout.inner <= lanes // 2 else 32) * stacked:
            break
        stacked *= 2
    return stacked


@candidate(Reduce, when=_is_foldable, fuses=in_epilogue)
def reduce_columns(site: Site[Reduce]) -> Launch | Sequence[Launch]:
    """Whole totals, rounded and saturated once; vectors of them run down the input."""
    layout, fold, x = Layout.of(site), _fold(site, along_rows=False), site.inputs[0].spec
    lanes = block_lanes(site, fold.dtype(fold.run))
    stacked = _stacked(layout, lanes)
    job = _job(site, layout, fold, layout.length + (2 * stacked if stacked > 1 else 0))
    strip = layout.inner if stacked > 1 else min(layout.inner, _STRIP_BYTES // job.dtype.itemsize)
    strips, lines = ceil_div(layout.inner, strip), layout.length // stacked
    band = min(max(_STRIP_BYTES // (strip * stacked * x.dtype.itemsize), 16), fold.run)

    units = layout.outer * strips
    parts = min(_MOST_PARTS // units, x.nbytes // units // _PART_BYTES, lines // 64)
    parts = 1 << max(parts.bit_length() - 1, 0)
    totals = site.temporary(Spec([parts * layout.outer * layout.inner * (parts > 1)], job.dtype))
    shares = Shares(site.write(totals), *map(site.size, (parts, ceil_div(lines, parts), 0)))
    buffer = site.scratch(strip * stacked + 2 * lanes, job.dtype)
    size = site.size
    kernel = Columns(
        job, lanes, size(layout.inner), size(strip), size(stacked), size(band), shares, buffer
    )
    first = Launch(kernel, layout.outer * parts, _cycles(site), columns=strips, ordered=parts == 1)
    if parts == 1:
        return first
    joining = Shares(shares.totals, *map(site.size, (1, 0, parts)))
    second = replace(kernel, stacked=site.size(1), shares=joining)
    return [first, Launch(second, layout.outer, totals.spec.nbytes / 32, columns=strips)]


@candidate(Reduce, when=_needs_order, fuses=in_epilogue)
def reduce_in_order(site: Site[Reduce]) -> Launch:
    """Real values in float64, first to last, saturated once; each lane holds a result."""
    layout, x = Layout.of(site), site.inputs[0].spec
    side_by_side = layout.by_columns and (layout.inner >= 8 or not site.specialised)
    if side_by_side:
        kept, lanes = layout.kept, lanes_for(site.size(layout.inner), block_lanes(site, f64))
        rows = layout.outer * ceil_div(layout.inner, lanes)
    else:
        kept = [(layout.inner, 1), *layout.kept] if layout.by_columns else layout.kept
        lanes = lanes_for(site.size(site.output.spec.size), 8)
        rows = ceil_div(site.output.spec.size, lanes)
    # No factor changes the exponent by more than this.
    bits = 150 if x.dtype.kind == "f" else abs(math.log2(x.scale)) + 8 * x.dtype.itemsize + 1
    kernel = InOrder(
        elements(site),
        results(site),
        Decoder.of(x, f64, site),
        folds.Divided.of(site.output.spec, site),
        site.op.kind == "prod",
        lanes,
        _axes(site, kept),
        site.size(layout.inner) if side_by_side else None,
        _axes(site, layout.runs),
        site.size(layout.length),
        site.size(layout.inner),
        site.scalar(1000 // bits),
    )
    return Launch(kernel, rows, x.size / (3 if side_by_side else 1))


CANDIDATES = (reduce_blocks, reduce_rows, reduce_columns, reduce_in_order)
