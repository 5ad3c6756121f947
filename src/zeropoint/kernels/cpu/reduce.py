"""Reductions: lay out the axes, and choose the fold and the way through the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from zeropoint.arith import folds
from zeropoint.arith.byte_folds import PlaceInPairs, along_bytes
from zeropoint.arith.folds import Fold
from zeropoint.arith.reals import Decoder
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import in_epilogue
from zeropoint.kernels.reductions import finish_of, fold_of, is_foldable, needs_order
from zeropoint.kernels.site import Site
from zeropoint.kernels.storage import elements, results
from zeropoint.lang import ceil_div, f64, i64, round_up
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import DType, Spec, code_range

from .blocks import GROUP_BYTES, power_above, power_below
from .folding import Stack, block_lanes, either, lanes_for, reading_ahead
from .launch import Launch
from .reduce_kernels import Axes, Blocks, Columns, InOrder, Reduction, Rows, Shares
from .reduce_short import LONGEST, LONGEST_PRODUCT, RowBlocks, ShortProducts, ShortRows

#: Code for any size is ready for this many elements a result, and for sums to match.
_ANY_COUNT = 2**23 - 1024
#: The totals of one strip, which stay in the first-level cache.
_STRIP_BYTES = 16384
#: A reduction of few results is split into parts of at least this size, for threads to share.
_PART_BYTES = 1 << 17
_MOST_PARTS = 16
#: The most elements in a stack of narrow rows whose totals are better kept in registers.
_LONGEST_STACKED = 2048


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


def _total_type(site: Site[Reduce], layout: Layout, fold: Fold, padded_length: int) -> DType:
    """`padded_length` counts a run's fillers too, since they have positions."""
    runs = math.prod(size for size, _ in layout.runs)
    count = (runs - 1) * layout.length + padded_length
    return fold.dtype(count if site.specialised else max(count, _ANY_COUNT))


def _job(site: Site[Reduce], layout: Layout, fold: Fold, dtype: DType) -> Reduction:
    kept, runs_axes = _axes(site, layout.kept), _axes(site, layout.runs)
    finish, length = finish_of(site, fold), site.size(layout.length)
    return Reduction(elements(site), results(site), fold, finish, dtype, kept, runs_axes, length)


def _cycles(site: Site[Any], per_result: float = 0.5) -> float:
    return site.inputs[0].spec.nbytes / 24 + site.output.spec.size * per_result


def _has_tiny_blocks(site: Site[Reduce]) -> bool:
    layout, shape = Layout.of(site), site.inputs[0].shape
    if not is_foldable(site) or layout.runs or not layout.kept or layout.length == 0:
        return False
    if site.specialised:
        return layout.length <= 8 and layout.inner <= site.target.vector_bytes // 4
    # Of all sizes, only the channels may shape the code.
    return site.op.reduced(len(shape)) == (len(shape) - 1,) and layout.length <= 4


@candidate(Reduce, when=_has_tiny_blocks, fuses=in_epilogue)
def reduce_blocks(site: Site[Reduce]) -> Launch:
    """Whole totals, rounded and saturated once; shuffles take their few elements apart."""
    layout, fold = Layout.of(site), fold_of(site)
    job = _job(site, layout, fold, fold.dtype(layout.length))
    lanes = max(site.target.vector_bytes // job.x.dtype.itemsize, site.target.vector_bytes // 4)
    kernel = Blocks(job, lanes, layout.length, layout.inner)
    return Launch(kernel, layout.outer, _cycles(site), grain=lanes // layout.inner, ordered=True)


def _suits_short_rows(layout: Layout, longest: int = LONGEST) -> bool:
    return 0 < layout.length <= longest and layout.outer >= 8


def _short_fold(site: Site[Reduce]) -> Fold | None:
    """The fold with which `ShortRows` could serve, if the sizes suit it."""
    layout, fold = Layout.of(site), along_bytes(fold_of(site), site.target)
    if isinstance(fold, folds.Place) and fold.element.itemsize == 1:
        fold = PlaceInPairs(fold.element, fold.largest, fold.last)
    fits = fold.dtype(LONGEST).itemsize == fold.element.itemsize * fold.density
    return fold if fits and not layout.by_columns and not layout.runs else None


def _has_short_rows(site: Site[Reduce]) -> bool:
    layout = Layout.of(site)
    if not (site.specialised and is_foldable(site) and _suits_short_rows(layout)):
        return False
    ragged = layout.length * site.inputs[0].dtype.itemsize % site.target.vector_bytes > 0
    return ragged and _short_fold(site) is not None


def _short_rows(site: Site[Reduce]) -> Launch:
    layout, fold = Layout.of(site), _short_fold(site)
    assert fold is not None
    job = _job(site, layout, fold, fold.dtype(LONGEST))
    blocks = RowBlocks.of(site, layout.length, GROUP_BYTES // job.dtype.itemsize)
    grain = blocks.rows(site.target.vector_bytes)
    return Launch(ShortRows(job, blocks), layout.outer, _cycles(site, 1), grain, ordered=True)


@candidate(Reduce, when=_has_short_rows, fuses=in_epilogue)
def reduce_short_rows(site: Site[Reduce]) -> Launch:
    """Whole totals, rounded and saturated once; several short rows share each register."""
    return _short_rows(site)


def _rows(site: Site[Reduce], fold: Fold, stack: Stack) -> Launch:
    layout = Layout.of(site)
    padded_length = round_up(layout.length, stack.rows)
    job = _job(site, layout, fold, _total_type(site, layout, fold, padded_length))
    group = min(max(site.target.vector_bytes // job.dtype.itemsize, 8), 32)
    group = max(group, power_above(stack.inner))
    grain = group // stack.inner if layout.length < 1024 else 1
    return Launch(Rows(job, stack, group), layout.outer, _cycles(site, 4), grain, ordered=True)


@candidate(
    Reduce,
    when=lambda site: is_foldable(site) and not Layout.of(site).by_columns,
    fuses=in_epilogue,
)
def reduce_rows(site: Site[Reduce]) -> Launch:
    """Whole totals, rounded and saturated once; each runs along a row, and many share a tree."""
    layout, fold = Layout.of(site), along_bytes(fold_of(site), site.target)
    lanes = block_lanes(site, fold.dtype(fold.run))
    lanes = max(lanes_for(site.size(layout.length), lanes), fold.density)
    launch = _rows(site, fold, Stack(lanes, 1, lanes))
    if site.specialised or _short_fold(site) is None:
        return launch
    return either(site, _suits_short_rows(layout), _short_rows(site), launch)


def _stack(site: Site[Reduce]) -> Stack | None:
    """The stack with which `Rows` could serve a kept innermost axis, if the sizes suit it."""
    layout, fold, shape = Layout.of(site), fold_of(site), site.inputs[0].shape
    # Of all sizes, only the channels may shape code for any size.
    is_known = site.specialised or len(shape) - 2 in site.op.reduced(len(shape))
    if not (is_known and layout.by_columns and layout.kept):
        return None
    return Stack.of(layout.inner, block_lanes(site, fold.dtype(fold.run)))


def _suits_stacks(layout: Layout) -> bool:
    return layout.outer >= 8 and layout.length * layout.inner <= _LONGEST_STACKED


def _has_stacks(site: Site[Reduce]) -> bool:
    suits = site.specialised and is_foldable(site) and _suits_stacks(Layout.of(site))
    return suits and _stack(site) is not None


@candidate(Reduce, when=_has_stacks, fuses=in_epilogue)
def reduce_stacks(site: Site[Reduce]) -> Launch:
    """Whole totals, rounded and saturated once; many short stacks of narrow rows share a tree."""
    stack = _stack(site)
    assert stack is not None
    return _rows(site, fold_of(site), stack)


def _stacked(layout: Layout, lanes: int) -> int:
    """The rows that make a line of whole vectors, or one so long that its last hardly counts."""
    stacked = 1
    while stacked * layout.inner % lanes and stacked * layout.inner < 8 * lanes:
        # Each doubling costs a round at the end, which only enough lines repay.
        if layout.length < (2 if stacked * layout.inner <= lanes // 2 else 32) * stacked:
            break
        stacked *= 2
    return stacked


@candidate(Reduce, when=is_foldable, fuses=in_epilogue)
def reduce_columns(site: Site[Reduce]) -> Sequence[Launch]:
    """Whole totals, rounded and saturated once; vectors of them run down the input."""
    layout, fold, x = Layout.of(site), fold_of(site), site.inputs[0].spec
    lanes = block_lanes(site, fold.dtype(fold.run))
    stacked = _stacked(layout, lanes)
    padded_length = layout.length + (2 * stacked if stacked > 1 else 0)
    job = _job(site, layout, fold, _total_type(site, layout, fold, padded_length))
    strip = layout.inner if stacked > 1 else min(layout.inner, _STRIP_BYTES // job.dtype.itemsize)
    strips, lines = ceil_div(layout.inner, strip), layout.length // stacked
    band = min(max(_STRIP_BYTES // (strip * stacked * x.dtype.itemsize), 16), fold.run)

    units = layout.outer * strips
    parts = min(_MOST_PARTS // units, x.nbytes // units // _PART_BYTES, lines // 64)
    parts = power_below(max(parts, 1))
    totals = site.temporary(Spec([parts * layout.outer * layout.inner * (parts > 1)], job.dtype))
    shares = Shares(site.write(totals), *map(site.size, (parts, ceil_div(lines, parts), 0)))
    buffer = site.scratch(strip * stacked + 2 * lanes, job.dtype)
    size, ahead = site.size, reading_ahead(site, band * stacked * layout.inner)
    kernel = Columns(
        job,
        lanes,
        size(layout.inner),
        size(strip),
        size(stacked),
        size(band),
        shares,
        buffer,
        ahead,
    )
    launches = [
        Launch(kernel, layout.outer * parts, _cycles(site), columns=strips, ordered=parts == 1)
    ]
    if parts > 1:
        joining = Shares(shares.totals, *map(site.size, (1, 0, parts)))
        second = replace(kernel, stacked=site.size(1), shares=joining)
        launches.append(Launch(second, layout.outer, totals.spec.nbytes / 32, columns=strips))
    if site.specialised or (stack := _stack(site)) is None:
        return launches
    stacks, suits = _rows(site, fold, stack), parts == 1 and _suits_stacks(layout)
    return [either(site, suits, stacks, launch) for launch in launches]


def _multiplies_rows_of_bytes(site: Site[Reduce]) -> bool:
    layout, x = Layout.of(site), site.inputs[0]
    in_rows = not layout.by_columns and not layout.runs
    return site.op.kind == "prod" and x.quant is not None and x.dtype.itemsize == 1 and in_rows


def _has_short_products(site: Site[Reduce]) -> bool:
    short = site.specialised and _suits_short_rows(Layout.of(site), LONGEST_PRODUCT)
    return short and _multiplies_rows_of_bytes(site)


def _short_products(site: Site[Reduce]) -> Launch:
    layout, x = Layout.of(site), site.inputs[0].spec
    mantissa, exponent = math.frexp(x.scale)
    kernel = ShortProducts(
        RowBlocks.of(site, layout.length, 8),
        results(site),
        folds.Divided.of(site.output.spec, site),
        site.scalar(mantissa, f64),
        site.scalar((code_range(x.dtype)[0] - x.zero_point - 256) * mantissa, f64),
        site.scalar(exponent * layout.length, i64),
    )
    grain = kernel.blocks.rows(site.target.vector_bytes)
    return Launch(kernel, layout.outer, x.size / 4 + 2 * layout.outer, grain, ordered=True)


@candidate(Reduce, when=_has_short_products, fuses=in_epilogue)
def reduce_short_products(site: Site[Reduce]) -> Launch:
    """Real values in float64, first to last, saturated once; short rows share each register."""
    return _short_products(site)


@candidate(Reduce, when=needs_order, fuses=in_epilogue)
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
    launch = Launch(kernel, rows, x.size / (3 if side_by_side else 1))
    if site.specialised or not _multiplies_rows_of_bytes(site):
        return launch
    return either(site, _suits_short_rows(layout, LONGEST_PRODUCT), _short_products(site), launch)


CANDIDATES = (
    reduce_blocks,
    reduce_short_rows,
    reduce_rows,
    reduce_stacks,
    reduce_columns,
    reduce_short_products,
    reduce_in_order,
)
