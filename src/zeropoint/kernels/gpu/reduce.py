"""Reductions over any axes.

Several threads of a group share each result. If that leaves cores idle, several groups do, and
a second launch merges their totals.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from zeropoint.arith.folds import Divided, Finish, Fold, Place
from zeropoint.arith.reals import Decoder
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.reductions import Product, finish_of, fold_of, is_foldable, needs_order
from zeropoint.kernels.site import Site
from zeropoint.kernels.storage import elements
from zeropoint.lang import Pointer, Size, Value, ceil_div, f64, round_up, u32, u64
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import Shape, Spec

from .folding import GROUPS_PER_CORE, Form, Team, Totals, form_team, split_axes
from .indexing import Bytes, Digits, Extent
from .launch import Launch


@dataclass(frozen=True)
class Result:
    #: The elements behind each total.
    count: Size
    finish: Finish
    y: Epilogue


@dataclass(frozen=True)
class Runs:
    """An array of bytes, read as if each run were padded with elements that change no total."""

    x: Pointer
    size: Size
    run: Size
    padded: Extent

    def loader(self, k: GpuBuilder, fold: Fold) -> Callable[[Value, int], Value]:
        array = Bytes(k, self.x, self.size)

        def load(offset: Value, lanes: int) -> Value:
            number, start = self.padded.split(offset)
            words = array.load(number * self.run + start, lanes).view(u32)
            fill = k.value(fold.filler, self.x.dtype, lanes).view(u32)
            counts = k.clamp(self.run - start - k.constant(range(0, lanes, 4), k.index), 0, 4)
            mask = ((1 << (counts * 8).cast(u64)) - 1).cast(u32)
            return (fill ^ ((words ^ fill) & mask)).view(self.x.dtype)

        return load


@dataclass(frozen=True)
class Reduction(GpuKernel):
    x: Pointer | Runs
    #: Whether `x` holds the totals of an earlier launch.
    merges: bool
    team: Team
    #: The groups that share a result, and the loads of each.
    chunks: Extent
    chunk: Size
    totals: Totals
    #: A pointer takes the totals, as [chunk][result].
    y: Result | Pointer

    def emit(self, k: GpuBuilder) -> None:
        team, totals, y = self.team, self.totals, self.y
        group, chunk = self.chunks.split(k.group())
        member = team.member(k, group)
        place = team.places(member)
        load = self.x.load if isinstance(self.x, Pointer) else self.x.loader(k, totals.fold)

        def add(total: Value, x: Value, position: Value) -> Value:
            return (
                totals.merge(k, total, x) if self.merges else totals.absorb(k, total, x, position)
            )

        span = chunk * self.chunk + member.part, k.min((chunk + 1) * self.chunk, team.loads)
        total = team.fold(k, totals, span, lambda i: load(place(i), team.load_lanes), add)
        with k.when(member.exists & member.part.eq(0)):
            offset = (chunk * team.vectors + member.vector) * team.lanes
            if isinstance(y, Pointer):
                y.store(offset, total)
            else:
                y.y.store(
                    k, y.finish(k, totals.close(k, total, y.count)), Piece(offset, team.lanes)
                )


class View(NamedTuple):
    """The input as the first launch sees it."""

    x: Pointer | Runs
    shape: Shape
    axes: tuple[int, ...]
    #: Its totals, as [outer, stacked, inner]. A second launch merges the stacked ones.
    totals: Shape


def _view(site: Site[Reduce], fold: Fold, most_lanes: int) -> View:
    """Short rows are stacked into whole vectors, and odd runs of bytes are padded to them."""
    (x,), pointer = site.inputs, elements(site)
    # Real and imaginary parts are one more axis, which is kept.
    shape = *x.shape, x.dtype.itemsize // fold.element.itemsize
    axes = site.op.reduced(len(x.shape))
    kept, folded = split_axes(shape, axes)
    plain = View(pointer, shape, axes, (1, 1, kept.size))
    if len(folded.digits) != 1:
        return plain
    ((length, inner),) = folded.digits
    outer, rows = kept.size // inner, most_lanes // math.gcd(inner, most_lanes)
    bytewise = fold.element.itemsize == 1

    def runs(padded: int) -> Runs:
        sizes = site.size(x.spec.size), site.size(length * inner)
        return Runs(pointer, *sizes, Extent.of(site, padded * inner))

    if inner == 1 and bytewise and length % 4 and length > 8:
        padded = round_up(length, rows)
        return View(runs(padded), (outer, padded), (1,), plain.totals)
    rows = rows if bytewise else math.gcd(rows, length)
    if min(inner, rows) == 1 or length < 1024 or inner > 64 or isinstance(fold, Place):
        return plain
    stacks = ceil_div(length, rows)
    source = runs(stacks * rows) if length % rows else pointer
    return View(source, (outer, stacks, rows * inner), (1,), (outer, rows, inner))


def reduction(site: Site[Reduce]) -> list[Launch]:
    (x,), fold = site.inputs, fold_of(site)
    count, epilogue = site.op.count(x.spec), Epilogue.of(site)
    if x.dtype.kind == "c":
        epilogue = replace(epilogue, y=epilogue.y.view(fold.element))
    totals, y = (
        Totals.of(fold, count + WIDEST),
        Result(site.size(count), finish_of(site, fold), epilogue),
    )

    def launch(
        x: Pointer | Runs, merges: bool, form: Form, chunks: int, y: Result | Pointer
    ) -> Launch:
        chunk = site.size(ceil_div(form.turns, chunks) * form.parts)
        kernel = Reduction(x, merges, form.team, Extent.of(site, chunks), chunk, totals, y)
        return Launch(kernel, form.groups * chunks, site.target.threads)

    most_lanes = WIDEST // fold.element.itemsize
    if isinstance(fold, Place) and len(x.shape) - 1 not in site.op.reduced(len(x.shape)):
        most_lanes = min(most_lanes, 4)
    view = _view(site, fold, most_lanes)
    form = form_team(site, view.shape, view.axes, most_lanes)
    chunks = max(min(GROUPS_PER_CORE * site.target.cores // form.groups, form.turns // 16), 1)
    if chunks == view.totals[1] == 1:
        return [launch(view.x, False, form, 1, y)]
    between = Spec((chunks, *view.totals), totals.dtype)
    partial = site.write(site.temporary(between))
    return [
        launch(view.x, False, form, chunks, partial),
        launch(partial, True, form_team(site, between.shape, (0, 2), 1), 1, y),
    ]


@candidate(Reduce, when=lambda site: site.op.kind in ("min", "max"), fuses=in_epilogue)
def reduce_extreme(site: Site[Reduce]) -> list[Launch]:
    """The extreme code, requantized only if the quantization changes."""
    return reduction(site)


@candidate(Reduce, when=lambda s: s.op.kind.startswith("arg") and is_foldable(s), fuses=in_epilogue)
def reduce_index(site: Site[Reduce]) -> list[Launch]:
    """The maximum of keys that hold each element above its position."""
    return reduction(site)


@candidate(Reduce, when=is_foldable, fuses=in_epilogue)
def reduce_sum(site: Site[Reduce]) -> list[Launch]:
    """One exact sum over all axes, corrected for its zero points and rounded once."""
    return reduction(site)


@dataclass(frozen=True)
class InOrder(GpuKernel):
    """A product, or a sum of squares, in float64 from the first element to the last."""

    x: Pointer
    kept: Digits
    folded: Digits
    count: Size
    decode: Decoder
    multiplies: bool
    finish: Finish
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        result = k.position()
        with k.when(result < self.kept.grid.count):
            x = self.x + self.kept.place(result)
            product, squares = Product(k, 1), k.var(k.value(0, f64))
            with k.loop(self.count) as i:
                real = self.decode(x.load(self.folded.place(i)), f64)
                if self.multiplies:
                    product.multiply(real)
                    product.set_exponent_aside()
                else:
                    squares.set(squares.get() + real * real)
            real = product.result() if self.multiplies else squares.get()
            self.y.store(k, self.finish(k, real), Piece(result, 1))


@candidate(Reduce, when=needs_order, fuses=in_epilogue)
def reduce_in_order(site: Site[Reduce]) -> Launch:
    """Real values in float64, first to last, with one result for each thread."""
    x, out = site.inputs[0].spec, site.output.spec
    kept, folded = split_axes(x.shape, site.op.reduced(len(x.shape)))
    kernel = InOrder(
        elements(site),
        Digits.of(site, kept, 1),
        Digits.of(site, folded, 1),
        site.size(site.op.count(x)),
        Decoder.of(x, f64, site),
        site.op.kind == "prod",
        Divided.of(out, site),
        Epilogue.of(site),
    )
    return Launch.over(site, kernel, out.size)


CANDIDATES = (reduce_extreme, reduce_index, reduce_sum, reduce_in_order)
