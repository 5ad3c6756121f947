"""Operators that copy the integer arithmetic of LiteRT, where it is more than a rounding rule."""

from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Shape, Spec, saturate
from zeropoint.quant.fixed_point import shift_away

from .elementwise import Elementwise, is_codes
from .fixed_formulas import ARRAYS, FORMULAS
from .window import Pair


@dataclass(frozen=True)
class FixedPoint(Elementwise):
    """A formula in `fixed_formulas.FORMULAS`, of centred codes or plain int32.

    It gives steps from the output's zero point, which saturate. Scales play no part: the
    parameters hold whatever was derived from them.
    """

    formula: str
    parameters: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"fixed_point_{self.formula}"

    def infer(self, *inputs: Spec) -> Shape:
        if self.formula not in FORMULAS:
            self.reject("there is no such formula")
        for x in inputs:
            if x.dtype.kind not in "iu" or not np.can_cast(x.dtype, np.int32) or x.per_channel:
                self.reject(f"takes codes with one scale or int32, got {x}")
        return super().infer(*inputs)

    def __call__(self, *centred: Array) -> Array:
        """The steps, before they saturate."""
        return np.asarray(FORMULAS[self.formula](ARRAYS, *centred, *self.parameters))

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return saturate(self(*(tensor.centred() for tensor in inputs)), out)


#: The fraction bits of a position in the bilinear resize of signed codes.
POSITION_BITS = 10


@dataclass(frozen=True)
class ExactBilinear(Op):
    """LiteRT's bilinear resize of raw NHWC codes.

    Signed codes have integer weights, and round with ties away from zero. Unsigned ones have
    float32 weights, and round by adding a half.
    """

    size: Pair
    align_corners: bool
    half_pixel: bool

    reads_codes = True

    @property
    def name(self) -> str:
        return "resize"

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if not is_codes(x) or len(x.shape) != 4 or min(*x.shape[1:3], *self.size) < 1:
            self.reject(f"cannot take {x} to the size {self.size}")
        return x.shape[0], *self.size, x.shape[3]

    def taps(self, x: Spec, axis: int) -> tuple[Array, Array]:
        """[output, 2]: the two neighbours along height (0) or width (1), and their weights."""
        size, outputs = x.shape[1 + axis], self.size[axis]
        spanned = self.align_corners and outputs > 1
        above, below = (size - 1, outputs - 1) if spanned else (size, outputs)
        if x.dtype.kind == "u":
            one, half = 1, np.float32(0.5 if self.half_pixel else 0)
            step = np.float32(above) / np.float32(below)
            positions: Array = (np.arange(outputs, dtype=np.float32) + half) * step - half
        else:
            one = 1 << POSITION_BITS
            whole_step = (one * above + below // 2) // below
            start = whole_step // 2 - one // 2 if self.half_pixel else 0
            positions = np.arange(outputs) * whole_step + start
        neighbours = np.clip([positions // one, -(-positions // one)], 0, size - 1)
        share = positions - neighbours[0] * one
        if x.dtype.kind == "i":
            share = np.clip(share, 0, one).astype(np.int32)
        return neighbours.T.astype(np.int64), np.stack([one - share, share], axis=1)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        (rows, down), (columns, across) = (self.taps(x.spec, axis) for axis in (0, 1))
        values = x.values.astype(np.float32 if x.dtype.kind == "u" else np.int64)
        lines = [values[:, rows[:, i]] * down[:, i, None, None] for i in (0, 1)]
        total = np.zeros(out.shape, values.dtype)
        for j in (0, 1):
            for line in lines:
                total += line[:, :, columns[:, j]] * across[:, j, None]
        if x.dtype.kind == "u":
            return (total + np.float32(0.5)).astype(np.int32).astype(out.dtype)
        return shift_away(total, 2 * POSITION_BITS).astype(out.dtype)
