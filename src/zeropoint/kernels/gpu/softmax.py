"""Softmax in three passes of one team: the maximum, the sum of the terms, and the results."""

from dataclasses import dataclass
from functools import partial

from zeropoint.arith.folds import Extreme, Sum
from zeropoint.arith.softmax import FixedPoint, Normaliser, normaliser
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Value
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.softmax import Softmax

from .folding import Team, Totals, form_team
from .launch import Launch


@dataclass(frozen=True)
class Normalising(GpuKernel):
    x: Pointer
    team: Team
    rule: Normaliser
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        team, rule, lanes = self.team, self.rule, self.team.load_lanes
        member = team.member(k, k.group())
        place, span = team.places(member), (member.part, team.loads)
        largest = Totals.of(Extreme(self.x.dtype, largest=True), 1)
        sums = Totals(Sum(rule.total, 0), rule.total)

        def load(number: Value) -> Value:
            return self.x.load(place(number), lanes)

        def add(total: Value, x: Value, position: Value) -> Value:
            return sums.absorb(k, total, rule.weigh(k, x, top)[1], position)

        top = team.fold(k, largest, span, load, partial(largest.absorb, k))
        factors = rule.factors(k, team.fold(k, sums, span, load, add, unrolled=False))
        with k.when(member.exists), k.loop(*span, team.parts.size) as number:
            kept, _ = rule.weigh(k, load(number), top)
            self.y.store(k, rule.finish(k, kept, factors), Piece(place(number), lanes))


@candidate(Softmax, fuses=in_epilogue)
def softmax(site: Site[Softmax]) -> Launch:
    """The threads of a group share each row, which the cache holds between the passes."""
    x = site.inputs[0].spec
    rule = normaliser(site.op, x, site.output.spec, site)
    axis = site.op.axis % len(x.shape)
    cheap = isinstance(rule, FixedPoint) and axis == len(x.shape) - 1
    form = form_team(site, x.shape, (axis,), WIDEST if cheap else 4)
    kernel = Normalising(site.read(site.inputs[0]), form.team, rule, Epilogue.of(site))
    return Launch(kernel, form.groups, site.target.threads)


CANDIDATES = (softmax,)
