"""Elementwise nodes that have no other kernel to fuse into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from zeropoint.arith.elementwise import Stage, has_stage, make_stage
from zeropoint.arith.slopes import find_slopes
from zeropoint.ir import Tensor
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Aligned, Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value
from zeropoint.ops.elementwise import Clamp, Elementwise, Lookup
from zeropoint.ops.movement import Reshape
from zeropoint.quant import Array, Shape

from .folding import CACHE_LINE
from .launch import Launch

#: From this many elements on, aligned stores repay a partial vector at the start.
_WORTH_ALIGNING = 2048
#: The bytes to which a broadcast operand is expanded at a time; they stay in the first cache.
_TILE_BYTES = 4096
#: A gate that serves so many rows, and so many elements, repays looking up its slopes.
_GATED_ROWS, _GATED_ELEMENTS = 16, 1024


def _sweep(
    k: CpuBuilder, y: Pointer, start: Value, stop: Value, lanes: int, emit: Callable[[Piece], None]
) -> None:
    """Cover a range of `y` with aligned vectors. One copy of the code serves both ragged ends."""
    skew = (-k.address(y + start) & (CACHE_LINE - 1)) // y.dtype.itemsize % lanes
    position = k.var(start)
    ragged = k.var(k.select(stop - start >= _WORTH_ALIGNING, skew, 0))
    with k.loop_while(lambda: position.get() < stop):
        with k.when(ragged.get() > 0):
            emit(Piece(position.get(), lanes, ragged.get()))
        first = position.get() + ragged.get()
        ragged.set((stop - first) & (lanes - 1))
        position.set(stop - ragged.get())
        with k.loop(first, position.get(), lanes) as offset:
            emit(Piece(offset, lanes))


def _pace(site: Site[Any], stages: Sequence[Stage]) -> tuple[int, float]:
    """The elements to take at a time, and the cycles that the whole step should cost."""
    nodes, register = (site.node, *site.fused), site.target.vector_bytes
    widths = [t.dtype.itemsize for node in nodes for t in (*node.inputs, node.output)]
    cost = sum(stage.cost for stage in stages)
    # A short body needs several of the narrower registers to hide the loop around it.
    lanes = (CACHE_LINE if cost <= 4 else register) // min(widths)
    traffic = (widths[0] + widths[-1]) / 32
    return lanes, site.result.spec.size * max(cost / 2 / register, traffic)


@dataclass(frozen=True)
class Map(CpuKernel):
    """Rows are elements. With no `x`, the epilogue's first stage reads all its inputs."""

    x: Aligned | None
    y: Epilogue
    lanes: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        def finish(piece: Piece) -> None:
            self.y.store(k, self.x.load(piece) if self.x else None, piece)

        _sweep(k, self.y.y, *rows, self.lanes, finish)


def _map(site: Site[Any], x: Aligned | None = None) -> Launch:
    y = Epilogue.of(site, site.fused if x else (site.node, *site.fused))
    lanes, cycles = _pace(site, [stage for stage, _ in y.stages])
    return Launch(Map(x, y, lanes), site.result.spec.size, cycles, grain=256, ordered=True)


def _is_flat(site: Site[Any]) -> bool:
    return in_epilogue(site, site.node)


@candidate(Clamp, when=_is_flat, fuses=in_epilogue)
def clamp_codes(site: Site[Clamp]) -> Launch:
    """Equal quantization: a max or a clamp on the codes, and no arithmetic."""
    return _map(site)


@candidate(Lookup, when=_is_flat, fuses=in_epilogue)
def lookup_table(site: Site[Lookup]) -> Launch:
    """A function of one code is a table with an entry for each: 256 for bytes."""
    return _map(site)


@candidate(Elementwise, when=_is_flat, fuses=in_epilogue)
def elementwise_map(site: Site[Elementwise]) -> Launch:
    """One pass over the elements."""
    return _map(site)


@candidate(Reshape)
def copy(site: Site[Reshape]) -> Launch:
    """The result needs memory of its own."""
    return _map(site, Aligned(site.read(site.inputs[0])))


@dataclass(frozen=True)
class Operand:
    """An input of `Broadcasting`, by whether it varies down a plane's rows and across them."""

    elements: Pointer
    down: bool
    across: bool
    #: Where it is expanded to a whole tile, if it varies in just one direction.
    expanded: Pointer | None
    #: What each byte of a row turns into as it is expanded, if anything.
    table: Pointer | None

    def expand(self, k: CpuBuilder, start: Value, height: Value, width: Value) -> None:
        """Both ways store whole vectors, and let later stores overwrite the excess."""
        tile, source = self.expanded, self.elements + start
        assert tile is not None
        lanes = k.lanes(tile.dtype)
        if self.across:
            # Doubling must wait for the stores before it, so short rows start with many copies.
            copies = k.select(width <= lanes, k.min(height, 32), 1)
            for column, count in k.strides(0, width, lanes):
                part = source.load(column, lanes, count)
                part = part if self.table is None else k.lookup(self.table, part)
                with k.loop(copies) as row:
                    tile.store(row * width + column, part)
            filled = k.var(copies * width)
            with k.loop_while(lambda: filled.get() < height * width):
                with k.loop(0, k.min(filled.get(), height * width - filled.get()), lanes) as i:
                    tile.store(filled.get() + i, tile.load(i, lanes))
                filled.set(filled.get() * 2)
            return
        few = 16 // tile.dtype.itemsize
        with k.when(width <= few), k.loop(height) as row:
            tile.store(row * width, source.load(row).repeat(few))
        with k.when(width > few), k.loop(height) as row:
            spread = source.load(row).repeat(lanes)
            with k.loop(0, width, lanes) as column:
                tile.store(row * width + column, spread)

    def load(self, start: Value, position: Size, piece: Piece) -> Value:
        """The elements at `position` within the tile for which the operand begins at `start`."""
        if self.expanded is not None:
            return self.expanded.load(position, piece.lanes)
        if self.across:
            return self.elements.load(start + position, piece.lanes, piece.live)
        return self.elements.load(start).repeat(piece.lanes)


@dataclass(frozen=True)
class Broadcasting(CpuKernel):
    """The result is a stack of planes, and the launch's rows are its elements.

    They are taken in tiles of several whole rows of a plane, or of part of one. So a tile is
    contiguous, and vectors run across the ends of its rows however short they are.
    """

    operands: tuple[Operand, ...]
    stage: Stage
    y: Epilogue
    lanes: int
    #: (height, width) of a plane, and of the largest tile.
    plane: tuple[Value, Value]
    tile: tuple[Value, Value]
    #: For each axis of the stack, innermost first: its size, then each operand's stride.
    stack: Pointer
    stack_rank: Value

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        position = k.var(rows.start)
        # For each operand, the start and the size of the tile that it was last expanded to.
        held = [[k.var(k.constant(0, k.index)) for _ in range(2)] for _ in self.operands]
        with k.loop_while(lambda: position.get() < rows.stop):
            first, room = position.get(), rows.stop - position.get()
            row, left = first // self.plane[1], first % self.plane[1]
            plane, top = row // self.plane[0], row % self.plane[0]
            width = k.min(k.min(self.tile[1], self.plane[1] - left), room)
            height = k.min(k.min(self.tile[0], self.plane[0] - top), room // width)
            height = k.select(width.eq(self.plane[1]), height, 1)
            starts = self._plane_starts(k, plane)
            for i, (operand, (start, size)) in enumerate(zip(self.operands, held, strict=True)):
                if operand.down:
                    starts[i] += top * self.plane[1] if operand.across else top
                if operand.across:
                    starts[i] += left
                if operand.expanded is not None:
                    with k.when(start.get().ne(starts[i]) | (size.get() < height * width)):
                        operand.expand(k, starts[i], height, width)
                        start.set(starts[i])
                        size.set(height * width)
            self._compute(k, starts, first, height * width)
            position.set(first + height * width)

    def _plane_starts(self, k: CpuBuilder, plane: Value) -> list[Value]:
        rest = k.var(plane)
        starts = [k.var(k.constant(0, k.index)) for _ in self.operands]
        with k.loop(self.stack_rank) as axis:
            record = self.stack + axis * (1 + len(starts))
            for i, start in enumerate(starts):
                start.set(start.get() + rest.get() % record.load() * record.load(1 + i))
            rest.set(rest.get() // record.load())
        return [start.get() for start in starts]

    def _compute(self, k: CpuBuilder, starts: list[Value], first: Value, count: Value) -> None:
        def finish(piece: Piece) -> None:
            pairs = zip(self.operands, starts, strict=True)
            inputs = (operand.load(start, piece.offset - first, piece) for operand, start in pairs)
            self.y.store(k, self.stage(k, *inputs), piece)

        _sweep(k, self.y.y, first, first + count, self.lanes, finish)


def _merged_axes(shape: Shape, inputs: Sequence[Tensor]) -> list[tuple[int, tuple[bool, ...]]]:
    """Two or more (size, whether each input varies along it), with like neighbours merged."""
    padded = [(1,) * (len(shape) - len(tensor.shape)) + tensor.shape for tensor in inputs]
    axes = [(size, tuple(s[i] > 1 for s in padded)) for i, size in enumerate(shape) if size > 1]
    merged = [
        (math.prod(size for size, _ in group), varies)
        for varies, group in groupby(axes, key=lambda axis: axis[1])
    ]
    return [(1, (True,) * len(inputs))] * (2 - len(merged)) + merged


class Repeated(NamedTuple):
    """An input of `Patterned`."""

    elements: Pointer
    #: Its elements from one block to the next, and the one that each lane takes.
    pitch: int
    picks: tuple[int, ...]

    def load(self, block: Size, blocks: Size, whole: int) -> Value:
        """For a vector that has room for `whole` blocks, but holds only so many."""
        size = max(self.picks) + 1
        live = size - (whole - blocks) * self.pitch if self.pitch else size
        return self.elements.load(block * self.pitch, len(self.picks), live).shuffle(self.picks)


@dataclass(frozen=True)
class Patterned(CpuKernel):
    """Rows are blocks of `size` results, which all broadcast alike. A vector holds several."""

    operands: tuple[Repeated, ...]
    stage: Stage
    y: Epilogue
    size: int
    lanes: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        whole = self.lanes // self.size
        for block, blocks in k.strides(*rows, whole):
            inputs = (operand.load(block, blocks, whole) for operand in self.operands)
            piece = Piece(block * self.size, self.lanes, blocks * self.size)
            self.y.store(k, self.stage(k, *inputs), piece)


def _has_tiny_blocks(site: Site[Elementwise]) -> bool:
    """Whether tiles would be tiny, or their operands slow to expand."""
    if not (site.specialised and has_stage(site.node)):
        return False
    _, *inner = _merged_axes(site.output.shape, site.inputs)
    lanes = site.target.vector_bytes // min(tensor.dtype.itemsize for tensor in site.inputs)
    is_row = len(inner) == 1 and all(inner[0][1])
    return not is_row and math.prod(size for size, _ in inner) <= lanes // 2


@candidate(Elementwise, when=_has_tiny_blocks, fuses=in_epilogue)
def elementwise_pattern(site: Site[Elementwise]) -> Launch:
    """The broadcast repeats every few elements, so one shuffle lays out each operand."""
    (count, advances), *inner = _merged_axes(site.output.shape, site.inputs)
    stage, y = make_stage(site.node, site), Epilogue.of(site)
    _, cycles = _pace(site, [stage, *(later for later, _ in y.stages)])
    lanes = site.target.vector_bytes // min(tensor.dtype.itemsize for tensor in site.inputs)
    shape = [size for size, _ in inner]
    whole, operands = lanes // math.prod(shape), []
    for i, tensor in enumerate(site.inputs):
        own = [whole if advances[i] else 1, *(size if varies[i] else 1 for size, varies in inner)]
        places = np.broadcast_to(np.arange(math.prod(own)).reshape(own), (whole, *shape))
        picks = tuple(np.resize(places, lanes).tolist())
        operands.append(Repeated(site.read(tensor), math.prod(own[1:]) * advances[i], picks))
    kernel = Patterned(tuple(operands), stage, y, math.prod(shape), lanes)
    return Launch(kernel, count, cycles, grain=whole, ordered=True)


def _prepared(site: Site[Elementwise]) -> tuple[Stage, list[tuple[Tensor, Array | None]]]:
    """The node's stage, and each of its inputs as a tensor with any table to look it up in."""
    *_, (height, down), (width, across) = _merged_axes(site.output.shape, site.inputs)
    repays = height >= _GATED_ROWS and height * width >= _GATED_ELEMENTS
    for index, tensor in enumerate(site.inputs):
        is_gate = across[index] and not down[index]
        if is_gate and repays and (slopes := find_slopes(site.node, index, site)):
            return slopes.stage, [(slopes.x, None), *((tensor, table) for table in slopes.tables)]
    return make_stage(site.node, site), [(tensor, None) for tensor in site.inputs]


@candidate(Elementwise, when=lambda site: has_stage(site.node), fuses=in_epilogue)
def elementwise_broadcast(site: Site[Elementwise]) -> Launch:
    """Broadcast operands are expanded a tile at a time, so that every vector is full."""
    (stage, inputs), y = _prepared(site), Epilogue.of(site)
    tensors = [tensor for tensor, _ in inputs]
    *outer, (height, down), (width, across) = _merged_axes(site.output.shape, tensors)
    lanes, cycles = _pace(site, [stage, *(later for later, _ in y.stages)])

    types = [(tensor if table is None else table).dtype for tensor, table in inputs]
    room = max(_TILE_BYTES // max(dtype.itemsize for dtype in types), 2048)
    tile_width = min(width, room)
    # If possible, take just so many rows that the tile is a whole number of vectors.
    fitting, multiple = room // tile_width, lanes // math.gcd(lanes, width)
    tile_height = min(height, fitting // multiple * multiple or fitting)
    operands = tuple(
        Operand(
            site.read(tensor),
            d,
            a,
            site.scratch(room + lanes + 64, dtype) if d != a else None,
            None if table is None else site.constant(table),
        )
        for (tensor, table), dtype, d, a in zip(inputs, types, down, across, strict=True)
    )

    stack, strides = [], np.where(down, height, 1) * np.where(across, width, 1)
    for size, varies in reversed(outer):
        stack += [size, *(strides * varies)]
        strides *= np.where(varies, size, 1)
    kernel = Broadcasting(
        operands,
        stage,
        y,
        lanes,
        (site.scalar(height), site.scalar(width)),
        (site.scalar(tile_height), site.scalar(tile_width)),
        site.constant(np.array(stack, site.index)),
        site.scalar(len(outer)),
    )
    size = site.result.spec.size
    return Launch(kernel, size, cycles + 100 * size / (tile_height * tile_width), 256, ordered=True)


CANDIDATES = (
    clamp_codes,
    lookup_table,
    elementwise_map,
    elementwise_pattern,
    elementwise_broadcast,
    copy,
)
