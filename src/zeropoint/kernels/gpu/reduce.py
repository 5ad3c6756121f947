"""Reductions over any axes.

Vectors always lie along the input's last axis, so loads are wide whether that axis is kept or
reduced. Several threads of a group share each result. If that leaves cores idle, several groups
do, and a second launch merges their states.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, f32, i32
from zeropoint.lang.gpu import GpuBuilder, GpuKernel
from zeropoint.ops.layout import Layout
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import DType, Shape, Spec

from .folds import Extreme, Fold, Leader, Recoding, Scaling, State, Sum, element_type
from .indexing import Digits, Extent, vector_lanes
from .launch import Launch

#: The loads that a thread has under way at once.
_UNROLL = 4
#: The groups per core that it takes to keep memory busy.
GROUPS_PER_CORE = 8


@dataclass(frozen=True)
class Team:
    """How a group's threads divide: [slot][part][neighbour], all powers of two.

    The parts of one slot and neighbour share a vector of results.
    """

    parts: Extent
    neighbours: Extent
    #: The vectors of results in all, and of one group.
    vectors: Size
    per_group: Size

    @classmethod
    def of(cls, site: Site[Any], vectors: int, parts: int, neighbours: int) -> "Team":
        sizes = site.size(vectors), site.size(site.target.threads // parts)
        return cls(Extent.of(site, parts), Extent.of(site, neighbours), *sizes)

    def member(self, k: GpuBuilder, group: Value) -> tuple[Value, Value, Value]:
        """The thread's vector, its part, and whether that vector exists; if not it has the last."""
        rest, neighbour = self.neighbours.split(k.thread())
        slot, part = self.parts.split(rest)
        vector = group * self.per_group + slot * self.neighbours.size + neighbour
        return k.min(vector, self.vectors - 1), part, vector < self.vectors

    def fold(
        self,
        k: GpuBuilder,
        fold: Fold,
        lanes: int,
        span: tuple[Size, Size],
        load: Callable[[Value], Any],
        add: Callable[[State, Any, Value], State],
    ) -> State:
        """Fold every `parts`-th item of the span, then merge the parts."""
        (start, stop), step = span, self.parts.size
        state = [k.var(value) for value in fold.start(k, lanes)]
        position = k.var(k.value(start, k.index))

        def take(count: int) -> None:
            with k.loop_while(lambda: position.get() + (count - 1) * step < stop):
                items = [position.get() + i * step for i in range(count)]
                values = [variable.get() for variable in state]
                for item, loaded in zip(items, [load(item) for item in items], strict=True):
                    values = add(values, loaded, item)
                for variable, value in zip(state, values, strict=True):
                    variable.set(value)
                position.set(items[-1] + step)

        if not fold.ordered:
            take(_UNROLL)
        take(1)
        values = [variable.get() for variable in state]
        if fold.ordered:
            return values
        return k.combine(partial(fold.merge, k), values, step, self.neighbours.size)


def choose_team(site: Site[Any], vectors: int, items: int, adjacent: int) -> tuple[int, int]:
    """Parts and neighbours for `vectors` of `items` each, `adjacent` of them side by side."""
    threads = site.target.threads
    neighbours = min(1 << (adjacent - 1).bit_length(), 8, threads)
    # Eight threads in a row read whole cache lines; more only pay while cores are idle.
    wanted = max(8 // neighbours, ceil_div(GROUPS_PER_CORE * site.target.cores * threads, vectors))
    parts = min(wanted, max(items // (2 if adjacent > 1 else 1), 1), threads // neighbours)
    return 1 << parts.bit_length() - 1, neighbours


class Finish(ABC):
    @abstractmethod
    def __call__(self, k: GpuBuilder, state: State) -> Value: ...


@dataclass(frozen=True)
class Scaled(Finish):
    #: What the zero points add to a sum of raw codes.
    excess: Value | int
    scaling: Scaling

    def __call__(self, k: GpuBuilder, state: State) -> Value:
        return self.scaling(k, state[0] - self.excess)


@dataclass(frozen=True)
class Chosen(Finish):
    """One member of the state, recoded or converted."""

    member: int
    recoding: Recoding | None
    dtype: DType

    def __call__(self, k: GpuBuilder, state: State) -> Value:
        value = state[self.member]
        return self.recoding(k, value) if self.recoding else value.cast(self.dtype)


@dataclass(frozen=True)
class Result:
    finish: Finish
    y: Epilogue

    def store(self, k: GpuBuilder, state: State, piece: Piece) -> None:
        self.y.store(k, self.finish(k, state), piece)


@dataclass(frozen=True)
class Partials:
    """States between the two launches, as [chunk][result] for each member."""

    members: tuple[Pointer, ...]

    def store(self, k: GpuBuilder, state: State, piece: Piece) -> None:
        for member, value in zip(self.members, state, strict=True):
            member.store(piece.offset, value)


@dataclass(frozen=True)
class Reduction(GpuKernel):
    x: Pointer | Partials
    #: Where each result's first element lies, and each of its elements from there.
    kept: Digits
    reduced: Digits
    #: The lanes of a load, and of a vector of results: as many, or one.
    load_lanes: int
    lanes: int
    #: The loads behind a vector of results, and of those the share of one chunk.
    items: Size
    chunk: Size
    chunks: Extent
    team: Team
    fold: Fold
    y: Result | Partials

    def emit(self, k: GpuBuilder) -> None:
        group, chunk = self.chunks.split(k.group())
        vector, part, exists = self.team.member(k, group)
        first, per_item = self.kept.place(vector * self.lanes), self.load_lanes // self.lanes

        def load(item: Value) -> State:
            place = first + self.reduced.place(item * per_item)
            sources = self.x.members if isinstance(self.x, Partials) else (self.x,)
            return [source.load(place, self.load_lanes) for source in sources]

        def add(state: State, loaded: State, item: Value) -> State:
            if isinstance(self.x, Partials):
                return self.fold.merge(k, state, loaded)
            if per_item > 1:
                return self.fold.merge(k, state, self.fold.collapse(k, loaded[0], item * per_item))
            return self.fold.add(k, state, loaded[0], item)

        span = chunk * self.chunk + part, k.min((chunk + 1) * self.chunk, self.items)
        state = self.team.fold(k, self.fold, self.lanes, span, load, add)
        with k.when(exists & part.eq(0)):
            offset = (chunk * self.team.vectors + vector) * self.lanes
            self.y.store(k, state, Piece(offset, self.lanes))


def plan(
    site: Site[Any],
    x: Pointer | Partials,
    shape: Shape,
    axes: tuple[int, ...],
    fold: Fold,
    y: Result,
) -> list[Launch]:
    digits = [(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape)]
    kept = Layout.of(digit for i, digit in enumerate(digits) if i not in axes)
    reduced = Layout.of(digits[i] for i in axes if 0 not in shape)
    count, results = math.prod(shape[i] for i in axes), math.prod(d.size for d in kept.digits)
    along = next((d for d in (*kept.digits, *reduced.digits) if d.stride == 1), None)
    across_results = along is None or along in kept.digits[-1:]
    dtype = x.dtype if isinstance(x, Pointer) else i32
    load_lanes = vector_lanes(along.size, dtype) if along and not fold.ordered else 1
    if isinstance(fold, Leader) and across_results:
        load_lanes = min(load_lanes, 4)
    if isinstance(x, Partials):
        load_lanes = 1
    lanes = load_lanes if across_results else 1
    vectors, items = results // lanes, count * lanes // load_lanes
    adjacent = along.size // lanes if along and across_results else 1
    parts, neighbours = (1, 1) if fold.ordered else choose_team(site, vectors, items, adjacent)
    groups, chunks = ceil_div(vectors * parts, site.target.threads), 1
    if isinstance(x, Pointer) and not fold.ordered:
        chunks = min(GROUPS_PER_CORE * site.target.cores // groups, items // (parts * 4 * _UNROLL))
    chunks = max(chunks, 1)
    kernel = Reduction(
        x,
        Digits.of(site, kept, load_lanes),
        Digits.of(site, reduced, load_lanes),
        load_lanes,
        lanes,
        site.size(items),
        site.size(ceil_div(items, chunks * parts) * parts),
        Extent.of(site, chunks),
        Team.of(site, vectors, parts, neighbours),
        fold,
        y,
    )
    if chunks == 1:
        return [Launch(kernel, groups, site.target.threads)]
    specs = (Spec((chunks, results), dtype) for dtype in fold.types(site.index))
    partials = Partials(tuple(site.write(site.temporary(spec)) for spec in specs))
    first = Launch(replace(kernel, y=partials), groups * chunks, site.target.threads)
    return [first, *plan(site, partials, (chunks, results), (0,), fold, y)]


def reduction(site: Site[Reduce], fold: Fold, finish: Finish) -> list[Launch]:
    (x,) = site.inputs
    axes = site.op.reduced(len(x.shape))
    return plan(site, site.read(x), x.shape, axes, fold, Result(finish, Epilogue.of(site)))


def _sums_reals(site: Site[Reduce]) -> bool:
    x = site.inputs[0]
    real = x.quant is not None or x.dtype.kind == "f"
    return real and site.op.kind in ("sum", "mean", "sum_squares")


@candidate(Reduce, when=_sums_reals, fuses=in_epilogue)
def reduce_sum(site: Site[Reduce]) -> list[Launch]:
    """One exact sum over all axes, corrected for its zero points and rounded once."""
    op, x, out = site.op, site.inputs[0].spec, site.output.spec
    count, squares = op.count(x), op.kind == "sum_squares"
    fold = Sum.of(site, count, squares=squares)
    excess = site.offset(0 if squares else x.zero_point * count, fold.dtype)
    if out.quant is None and out.dtype.kind != "f":
        return reduction(site, fold, Centred(excess, out.dtype))
    return reduction(site, fold, Scaled(excess, Scaling.of(site, op.rescaling(out, x))))


@dataclass(frozen=True)
class Centred(Finish):
    excess: Value | int
    dtype: DType

    def __call__(self, k: GpuBuilder, state: State) -> Value:
        return (state[0] - self.excess).cast(self.dtype)


@candidate(Reduce, when=lambda site: site.inputs[0].dtype == np.complex64)
def reduce_complex(site: Site[Reduce]) -> list[Launch]:
    """Real and imaginary parts are one more axis, which is kept."""
    (x,), y = site.inputs, Epilogue(site.write(site.result).view(f32), ())
    axes, result = site.op.reduced(len(x.shape)), Result(Chosen(0, None, f32), y)
    return plan(site, site.read(x).view(f32), (*x.shape, 2), axes, Sum(f32), result)


@candidate(Reduce, when=lambda site: site.op.kind in ("min", "max"), fuses=in_epilogue)
def reduce_extreme(site: Site[Reduce]) -> list[Launch]:
    """The extreme code, requantized only if the quantization changes."""
    fold = Extreme(site.op.kind, element_type(site.inputs[0].spec))
    return reduction(site, fold, Chosen(0, Recoding.of(site), fold.dtype))


@candidate(Reduce, when=lambda site: site.op.kind in ("argmin", "argmax"), fuses=in_epilogue)
def reduce_index(site: Site[Reduce]) -> list[Launch]:
    """Codes are compared as they are, each beside its index."""
    fold = Leader(site.op.kind[3:], element_type(site.inputs[0].spec), site.op.last_index)
    return reduction(site, fold, Chosen(1, None, site.output.dtype))


CANDIDATES = (reduce_sum, reduce_complex, reduce_extreme, reduce_index)
