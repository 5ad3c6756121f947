"""Reductions over any axes.

Several threads of a group share each result. If that leaves cores idle, several groups do, and
a second launch merges their totals.
"""

import math
from dataclasses import dataclass, replace

from zeropoint.arith.folds import Divided, Finish, Place
from zeropoint.arith.reals import Decoder
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.cpu.folding import elements
from zeropoint.kernels.reductions import Product, finish_of, fold_of, is_foldable, needs_order
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, f64
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import Shape, Spec

from .folding import GROUPS_PER_CORE, Form, Team, Totals, form_team, split_axes
from .indexing import Digits, Extent
from .launch import Launch


@dataclass(frozen=True)
class Result:
    #: The elements behind each total.
    count: Size
    finish: Finish
    y: Epilogue


@dataclass(frozen=True)
class Reduction(GpuKernel):
    x: Pointer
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

        def add(total: Value, x: Value, position: Value) -> Value:
            return (
                totals.merge(k, total, x) if self.merges else totals.absorb(k, total, x, position)
            )

        span = chunk * self.chunk + member.part, k.min((chunk + 1) * self.chunk, team.loads)
        total = team.fold(k, totals, span, lambda i: self.x.load(place(i), team.load_lanes), add)
        with k.when(member.exists & member.part.eq(0)):
            offset = (chunk * team.vectors + member.vector) * team.lanes
            if isinstance(y, Pointer):
                y.store(offset, total)
            else:
                y.y.store(
                    k, y.finish(k, totals.close(k, total, y.count)), Piece(offset, team.lanes)
                )


def _stacked(shape: Shape, axes: tuple[int, ...], most_lanes: int) -> Shape | None:
    """Short rows stacked into whole vectors, as [outer, stack, row of the stack, channel]."""
    kept, folded = split_axes(shape, axes)
    if len(folded.digits) != 1 or len(kept.digits) > 2 or folded.size < 1024:
        return None
    ((length, channels),) = folded.digits
    rows = math.gcd(length, most_lanes // math.gcd(channels, most_lanes))
    return (
        (kept.size // channels, length // rows, rows, channels) if min(rows, channels) > 1 else None
    )


def _reduction(site: Site[Reduce]) -> list[Launch]:
    (x,), fold = site.inputs, fold_of(site)
    count, epilogue = site.op.count(x.spec), Epilogue.of(site)
    if x.dtype.kind == "c":
        epilogue = replace(epilogue, y=epilogue.y.view(fold.element))
    totals, y = Totals.of(fold, count), Result(site.size(count), finish_of(site, fold), epilogue)

    def launch(x: Pointer, merges: bool, form: Form, chunks: int, y: Result | Pointer) -> Launch:
        chunk = site.size(ceil_div(form.turns, chunks) * form.parts)
        kernel = Reduction(x, merges, form.team, Extent.of(site, chunks), chunk, totals, y)
        return Launch(kernel, form.groups * chunks, site.target.threads)

    # Real and imaginary parts are one more axis, which is kept.
    numbers, axes = x.dtype.itemsize // fold.element.itemsize, site.op.reduced(len(x.shape))
    shape, most_lanes = (*x.shape, numbers), WIDEST // fold.element.itemsize
    left: Shape = 1, 1, site.output.spec.size * numbers
    if isinstance(fold, Place):
        most_lanes = most_lanes if len(x.shape) - 1 in axes else min(most_lanes, 4)
    elif stacked := _stacked(shape, axes, most_lanes):
        shape, axes, left = stacked, (1,), (stacked[0], *stacked[2:])
    form = form_team(site, shape, axes, most_lanes)
    chunks = max(min(GROUPS_PER_CORE * site.target.cores // form.groups, form.turns // 16), 1)
    if chunks == left[1] == 1:
        return [launch(elements(site), False, form, 1, y)]
    between = Spec((chunks, *left), totals.dtype)
    partial = site.write(site.temporary(between))
    return [
        launch(elements(site), False, form, chunks, partial),
        launch(partial, True, form_team(site, between.shape, (0, 2), 1), 1, y),
    ]


@candidate(Reduce, when=lambda site: site.op.kind in ("min", "max"), fuses=in_epilogue)
def reduce_extreme(site: Site[Reduce]) -> list[Launch]:
    """The extreme code, requantized only if the quantization changes."""
    return _reduction(site)


@candidate(Reduce, when=lambda s: s.op.kind.startswith("arg") and is_foldable(s), fuses=in_epilogue)
def reduce_index(site: Site[Reduce]) -> list[Launch]:
    """The maximum of keys that hold each element above its position."""
    return _reduction(site)


@candidate(Reduce, when=is_foldable, fuses=in_epilogue)
def reduce_sum(site: Site[Reduce]) -> list[Launch]:
    """One exact sum over all axes, corrected for its zero points and rounded once."""
    return _reduction(site)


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
