"""The end of every fusing kernel: apply the fused elementwise nodes, then store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zeropoint.arith.elementwise import Stage, has_stage, make_stage
from zeropoint.arith.slopes import find_slopes
from zeropoint.ir import Node, Tensor, constant
from zeropoint.kernels.site import Site
from zeropoint.lang import Builder, Pointer, Size, Value, ceil_div, i32, u8
from zeropoint.ops.movement import Reshape

#: No kernel hands the epilogue more consecutive elements at once.
MAX_LANES = 256


class Piece(NamedTuple):
    """Lanes of a vector that hold consecutive elements of the result."""

    #: The flat index of the first element.
    offset: Size
    lanes: int
    #: How many of the lanes exist, if not all. It may lie outside the lanes.
    live: Size | None = None


class Source(ABC):
    """An input of a fused node, other than the values that flow through the kernel."""

    @abstractmethod
    def load(self, piece: Piece) -> Value: ...


@dataclass(frozen=True)
class Aligned(Source):
    """A tensor of the result's shape."""

    elements: Pointer

    def load(self, piece: Piece) -> Value:
        return self.elements.load(piece.offset, piece.lanes, piece.live)


@dataclass(frozen=True)
class Single(Source):
    element: Pointer

    def load(self, piece: Piece) -> Value:
        return self.element.load().repeat(piece.lanes)


@dataclass(frozen=True)
class Periodic(Source):
    """A constant along the last axis, repeated so that a piece may run over its end."""

    elements: Pointer
    period: Size

    def load(self, piece: Piece) -> Value:
        return self.elements.load(piece.offset % self.period, piece.lanes)


@dataclass(frozen=True)
class Cyclic(Source):
    """A run-time vector along the last axis. A piece takes one load for each round of it."""

    elements: Pointer
    period: int

    def load(self, piece: Piece) -> Value:
        k, start = self.elements.k, piece.offset % self.period
        value = self.elements.load(start, piece.lanes, self.period - start)
        for _ in range(ceil_div(piece.lanes - 1, self.period)):
            start -= self.period
            later = self.elements.load(start, piece.lanes, self.period - start, skip=-start)
            value = k.select(
                k.iota(piece.lanes) >= k.value(-start, k.index).cast(i32), later, value
            )
        return value


def _source_kind(site: Site[Any], tensor: Tensor, result: Tensor) -> type[Source] | None:
    if tensor.spec.size == result.spec.size:
        return Aligned
    if tensor.spec.size == 1:
        return Single
    along_last_axis = tensor.spec.size == tensor.shape[-1] == result.shape[-1]
    if along_last_axis and tensor.data is not None:
        return Periodic
    # Bytes and short vectors are quicker to expand in a step of their own.
    worthwhile = site.specialised and tensor.dtype.itemsize == 4 and tensor.spec.size >= 64
    return Cyclic if along_last_axis and worthwhile else None


def _source(site: Site[Any], tensor: Tensor, result: Tensor) -> Source:
    kind = _source_kind(site, tensor, result)
    if kind is Periodic:
        period = tensor.spec.size
        repeated = np.resize(tensor.values, period + MAX_LANES)
        return Periodic(site.constant(repeated), site.size(period))
    if kind is Cyclic:
        return Cyclic(site.read(tensor, 2 * MAX_LANES * tensor.dtype.itemsize), tensor.spec.size)
    return (Aligned if kind is Aligned else Single)(site.read(tensor))


def _staged(site: Site[Any], node: Node) -> tuple[Stage, Sequence[Tensor]]:
    """The node's stage and its inputs. A constant for each channel may be prepared as slopes."""
    for index, tensor in enumerate(node.inputs):
        periodic = _source_kind(site, tensor, node.output) is Periodic
        if periodic and (slopes := find_slopes(node, index, site)):
            return slopes.stage, (
                slopes.x,
                *map(constant, slopes.tables[:, tensor.values.view(u8)]),
            )
    return make_stage(node, site), node.inputs


def in_epilogue(site: Site[Any], node: Node) -> bool:
    """Whether an `Epilogue` can apply the node to the site's result. A candidate's `fuses`."""
    return isinstance(node.op, Reshape) or (
        has_stage(node)
        and node.output.spec.size == site.result.spec.size
        and all(_source_kind(site, tensor, node.output) for tensor in node.inputs)
    )


@dataclass(frozen=True)
class Epilogue:
    y: Pointer
    #: Each stage with its inputs: a source, or the index of a value, 0 being the kernel's own.
    stages: tuple[tuple[Stage, tuple[Source | int, ...]], ...]

    @classmethod
    def of(cls, site: Site[Any], nodes: Sequence[Node] | None = None) -> "Epilogue":
        """The epilogue of the site's fused nodes, or of `nodes`."""
        values, stages = {site.output: 0}, []
        for node in site.fused if nodes is None else nodes:
            if not isinstance(node.op, Reshape):
                stage, tensors = _staged(site, node)
                inputs = tuple(
                    values[t] if t in values else _source(site, t, node.output) for t in tensors
                )
                stages.append((stage, inputs))
            values[node.output] = len(stages)
        return cls(site.write(site.result), tuple(stages))

    def store(self, k: Builder, value: Value | None, *pieces: Piece) -> None:
        """Finish and store the kernel's value, whose lanes are those of the pieces in a row."""
        values = [value]
        for stage, inputs in self.stages:
            operands: list[Any] = [
                values[source]
                if isinstance(source, int)
                else k.concat([source.load(piece) for piece in pieces])
                for source in inputs
            ]
            values.append(stage(k, *operands))
        result, start = values[-1], 0
        assert result is not None
        for piece in pieces:
            self.y.store(piece.offset, result[start : start + piece.lanes], piece.live)
            start += piece.lanes
