"""One pass over a result's elements, for elementwise nodes and whatever else can be a `Source`."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from zeropoint.arith.elementwise import Stage, has_stage, make_stage
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Aligned, Epilogue, Piece, Source, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.elementwise import Clamp, Elementwise, Lookup
from zeropoint.ops.layout import Layout
from zeropoint.ops.movement import Reshape
from zeropoint.quant import Shape

from .indexing import Digits, broadcast_layout
from .launch import Launch


@dataclass(frozen=True)
class Map(GpuKernel):
    """With no `x`, the epilogue's first stage reads all its inputs."""

    x: Source | None
    y: Epilogue
    lanes: int
    #: The vectors of each thread, whose loads are all under way at once.
    unroll: int
    vectors: Size
    #: The elements after the last whole vector, each for one of the first threads.
    rest: Size

    def emit(self, k: GpuBuilder) -> None:
        first = k.group() * (k.threads * self.unroll) + k.thread()
        with k.when(first < self.vectors):
            # Past the end a thread does its first vector again, which needs no branch.
            later = (first + i * k.threads for i in range(1, self.unroll))
            numbers = [first, *(k.select(number < self.vectors, number, first) for number in later)]
            self._finish(k, [Piece(number * self.lanes, self.lanes) for number in numbers])
        if isinstance(self.rest, Value) or self.rest:
            with k.when(first < self.rest):
                self._finish(k, [Piece(self.vectors * self.lanes + first, 1)])

    def _finish(self, k: GpuBuilder, pieces: list[Piece]) -> None:
        x = k.concat([self.x.load(piece) for piece in pieces]) if self.x else None
        self.y.store(k, x, *pieces)


def map_launch(site: Site[Any], x: Source | None, most_lanes: int = WIDEST) -> Launch:
    """Compute the site's result from `x`, or else from the stage of its own node."""
    nodes, size = (site.node, *site.fused), site.result.spec.size
    y = Epilogue.of(site, site.fused if x else nodes)
    tensors = [site.output] if x else [*site.inputs, site.output]
    widths = [t.dtype.itemsize for t in (*tensors, *(node.output for node in site.fused))]
    lanes = min(max(WIDEST // max(widths), 1), most_lanes)
    vectors, rest = divmod(size, lanes)
    crowded = not site.specialised or vectors > 4096 * site.target.cores
    unroll = 2 if crowded and sum(stage.cost for stage, _ in y.stages) < 100 else 1
    kernel = Map(x, y, lanes, unroll, site.size(vectors), site.size(rest))
    return Launch.over(site, kernel, max(ceil_div(vectors, unroll), 1))


class InRuns(Source):
    """A source whose elements come in aligned runs, each found by a computation of its own."""

    #: A power of two that divides every run.
    unit: int

    @abstractmethod
    def run(self, first: Value, lanes: int) -> Value:
        """The elements from `first` on, which lie in one run."""

    def load(self, piece: Piece) -> Value:
        assert isinstance(piece.offset, Value)
        unit = min(self.unit, piece.lanes)
        runs = [self.run(piece.offset + start, unit) for start in range(0, piece.lanes, unit)]
        return piece.offset.k.concat(runs)


@dataclass(frozen=True)
class Strided(InRuns):
    """The elements that a layout names."""

    x: Pointer
    digits: Digits
    unit: int

    @classmethod
    def of(cls, site: Site[Any], x: Pointer, layout: Layout) -> "Strided":
        size = layout.digits[-1].size if layout.digits else 0
        return cls(x, Digits.of(site, layout), math.gcd(size, WIDEST))

    @classmethod
    def broadcast(cls, site: Site[Any], x: Pointer, shape: Shape, result: Shape) -> "Strided":
        return cls.of(site, x, broadcast_layout(shape, result))

    def run(self, first: Value, lanes: int) -> Value:
        start, step = self.x + self.digits.place(first), self.digits.step
        if isinstance(step, int) and step in (0, 1):
            return start.load(0, lanes) if step else start.load().repeat(lanes)
        return first.k.concat([start.load(i * step) for i in range(lanes)])


@dataclass(frozen=True)
class Staged(Source):
    """An elementwise node of other sources."""

    stage: Stage
    inputs: tuple[Source, ...]

    def load(self, piece: Piece) -> Value:
        values = [source.load(piece) for source in self.inputs]
        return self.stage(values[0].k, *values)


def _is_flat(site: Site[Any]) -> bool:
    return in_epilogue(site, site.node)


@candidate(Clamp, when=_is_flat, fuses=in_epilogue)
def clamp_codes(site: Site[Clamp]) -> Launch:
    """Equal quantization: a max or a clamp on the codes, and no arithmetic."""
    return map_launch(site, None)


@candidate(Lookup, when=_is_flat, fuses=in_epilogue)
def lookup_table(site: Site[Lookup]) -> Launch:
    """A function of one code is a table, which stays in the nearest cache."""
    return map_launch(site, None)


@candidate(Elementwise, when=_is_flat, fuses=in_epilogue)
def elementwise_map(site: Site[Elementwise]) -> Launch:
    """One pass over the elements."""
    return map_launch(site, None)


@candidate(Elementwise, when=lambda site: has_stage(site.node), fuses=in_epilogue)
def elementwise_broadcast(site: Site[Elementwise]) -> Launch:
    """One pass, in which each operand is read through its own strides."""
    shape = site.output.shape
    inputs = tuple(Strided.broadcast(site, site.read(x), x.shape, shape) for x in site.inputs)
    return map_launch(site, Staged(make_stage(site.node, site), inputs))


@candidate(Reshape, fuses=in_epilogue)
def copy(site: Site[Reshape]) -> Launch:
    """The result needs memory of its own."""
    return map_launch(site, Aligned(site.read(site.inputs[0])))


CANDIDATES = (clamp_codes, lookup_table, elementwise_map, elementwise_broadcast, copy)
