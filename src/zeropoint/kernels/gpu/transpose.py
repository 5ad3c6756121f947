"""Movement that exchanges the innermost axis for another, by blocks that turn in registers."""

import math
from dataclasses import dataclass

import numpy as np

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.layout import Layout, layout_of
from zeropoint.ops.movement import Movement

from .indexing import Digits, Multiple
from .launch import Launch

#: Up to so many neighbouring threads follow the input's rows, before they follow the result's.
_NEIGHBOURS = 8


@dataclass(frozen=True)
class Side:
    """The blocks of the input or of the result."""

    corners: Digits
    rows: int
    lanes: int
    #: The distance between a block's rows, unless they touch.
    pitch: Multiple | None

    def pieces(self, k: GpuBuilder) -> list[Piece]:
        corner = self.corners.place(k.position())
        if self.pitch is None:
            return [Piece(corner, self.rows * self.lanes)]
        return [Piece(corner + i * self.pitch.value, self.lanes) for i in range(self.rows)]


@dataclass(frozen=True)
class Turning(GpuKernel):
    x: Pointer
    source: Side
    result: Side
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        source = self.source
        with k.when(k.position() < source.corners.grid.count):
            block = k.concat([self.x.load(*piece) for piece in source.pieces(k)])
            order = np.arange(block.lanes).reshape(source.rows, source.lanes).T
            self.y.store(k, block.shuffle(order.ravel()), *self.result.pieces(k))


def _block(site: Site[Movement]) -> tuple[Layout, int, int, int] | None:
    """The layout, its digit along the input, and a block's sizes along input and result."""
    layout = layout_of(site.node)
    along = [i for i, digit in enumerate(layout.digits[:-1] if layout else ()) if digit.stride == 1]
    if layout is None or not along or layout.digits[-1].stride <= 1:
        return None
    sizes = layout.digits[along[0]].size, layout.digits[-1].size
    most = WIDEST // site.output.dtype.itemsize
    # A few channels are taken whole, and then the other side has the wide accesses.
    across = sizes[0] if sizes[0] < 4 else math.gcd(sizes[0], max(most, 4) if sizes[1] <= 4 else 4)
    down = sizes[1] if sizes[1] < 4 else math.gcd(sizes[1], most)
    return (layout, along[0], across, down) if across * down >= 4 else None


@candidate(Movement, when=lambda site: _block(site) is not None, fuses=in_epilogue)
def transpose_blocks(site: Site[Movement]) -> Launch:
    """Blocks turn in registers, so that loads and stores are both wide."""
    block = _block(site)
    assert block is not None
    layout, along, across, down = block
    sizes = [digit.size for digit in layout.digits]
    neighbours = math.gcd(sizes[along] // across, _NEIGHBOURS)

    def side(strides: list[int], offset: int, rows: int, lanes: int, pitch: int) -> Side:
        digits = list(zip(sizes, strides, strict=True))
        step = strides[along] * across
        digits[along] = sizes[along] // (across * neighbours), step * neighbours
        digits[-1:] = (sizes[-1] // down, strides[-1] * down), (neighbours, step)
        apart = None if pitch == lanes else Multiple.of(site, pitch)
        return Side(Digits.of(site, Layout.of(digits, offset)), rows, lanes, apart)

    strides = [digit.stride for digit in layout.digits]
    dense = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    kernel = Turning(
        site.read(site.inputs[0]),
        side(strides, layout.offset, down, across, strides[-1]),
        side(dense, 0, across, down, dense[along]),
        Epilogue.of(site),
    )
    return Launch.over(site, kernel, layout.size // (across * down))


CANDIDATES = (transpose_blocks,)
