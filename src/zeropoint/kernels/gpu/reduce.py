"""Reductions over any axes.

Several threads of a group share each result. If that leaves cores idle, several groups do, and
a second launch merges their totals.
"""

from dataclasses import dataclass, replace

from zeropoint.arith.folds import Divided, Finish, Place
from zeropoint.arith.reals import Decoder
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.cpu.folding import elements
from zeropoint.kernels.cpu.reduce import _finish, _fold, _is_foldable, _needs_order
from zeropoint.kernels.cpu.reduce_kernels import _two_to
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, f64, i64
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import Spec

from .folding import GROUPS_PER_CORE, UNROLL, Form, Team, Totals, form_team, split_axes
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


def _reduction(site: Site[Reduce]) -> list[Launch]:
    (x,) = site.inputs
    count, fold = site.op.count(x.spec), _fold(site, along_rows=False)
    epilogue = Epilogue.of(site)
    if x.dtype.kind == "c":
        epilogue = replace(epilogue, y=epilogue.y.view(fold.element))
    totals, y = Totals.of(fold, count), Result(site.size(count), _finish(site, fold), epilogue)

    def launch(x: Pointer, merges: bool, form: Form, chunks: int, y: Result | Pointer) -> Launch:
        chunk = site.size(ceil_div(form.turns, chunks) * form.parts)
        kernel = Reduction(x, merges, form.team, Extent.of(site, chunks), chunk, totals, y)
        return Launch(kernel, form.groups * chunks, site.target.threads)

    # Real and imaginary parts are one more axis, which is kept.
    numbers, axes = x.dtype.itemsize // fold.element.itemsize, site.op.reduced(len(x.shape))
    most_lanes = 4 if isinstance(fold, Place) and len(x.shape) - 1 not in axes else WIDEST
    form = form_team(
        site, (*x.shape, numbers), axes, min(most_lanes, WIDEST // fold.element.itemsize)
    )
    chunks = min(GROUPS_PER_CORE * site.target.cores // form.groups, form.turns // (4 * UNROLL))
    if chunks <= 1:
        return [launch(elements(site), False, form, 1, y)]
    between = Spec((chunks, site.output.spec.size * numbers), totals.dtype)
    partial = site.write(site.temporary(between))
    return [
        launch(elements(site), False, form, chunks, partial),
        launch(partial, True, form_team(site, between.shape, (0,), 1), 1, y),
    ]


@candidate(Reduce, when=lambda site: site.op.kind in ("min", "max"), fuses=in_epilogue)
def reduce_extreme(site: Site[Reduce]) -> list[Launch]:
    """The extreme code, requantized only if the quantization changes."""
    return _reduction(site)


@candidate(
    Reduce, when=lambda s: s.op.kind.startswith("arg") and _is_foldable(s), fuses=in_epilogue
)
def reduce_index(site: Site[Reduce]) -> list[Launch]:
    """The maximum of keys that hold each element above its position."""
    return _reduction(site)


@candidate(Reduce, when=_is_foldable, fuses=in_epilogue)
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
            total, exponent = k.var(k.value(int(self.multiplies), f64)), k.var(k.value(0, i64))
            with k.loop(self.count) as i:
                real = self.decode(x.load(self.folded.place(i)), f64)
                total.set(total.get() * real if self.multiplies else total.get() + real * real)
                if self.multiplies:
                    power = k.min((total.get().view(i64) >> 52) & 0x7FF, 2045) - 1023
                    total.set(total.get() * _two_to(-power))
                    exponent.set(exponent.get() + power)
            real = total.get() * _two_to(k.clamp(exponent.get(), -1000, 1000))
            self.y.store(k, self.finish(k, real), Piece(result, 1))


@candidate(Reduce, when=_needs_order, fuses=in_epilogue)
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
