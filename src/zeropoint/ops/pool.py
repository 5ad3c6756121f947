"""Pooling over the height and width of NHWC arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Rescaling, Shape, Spec

from .reduce import averaging, check_operand, recode, summands
from .window import NO_PADDING, Padding, Pair, extent


@dataclass(frozen=True, kw_only=True)
class Windowed(Op):
    """The geometry of pooling. In the methods, axis 0 is the height and axis 1 the width."""

    window: Pair
    stride: Pair
    padding: Padding = NO_PADDING
    dilation: Pair = (1, 1)
    #: Whether a last window may hang over the padded input, provided that it starts inside.
    ceil_mode: bool = False

    def outputs(self, x: Spec, axis: int) -> int:
        size, stride, padding = x.shape[1 + axis], self.stride[axis], self.padding[axis]
        room = size + sum(padding) - extent(self.window[axis], self.dilation[axis])
        if not self.ceil_mode:
            return room // stride + 1
        last = -(-room // stride)
        return last if last * stride - padding[0] >= size else last + 1

    def positions(self, x: Spec, axis: int) -> Array:
        """[output, tap]: where each tap lies in the input, or beyond its edges."""
        starts = np.arange(self.outputs(x, axis)) * self.stride[axis] - self.padding[axis][0]
        return starts[:, None] + np.arange(self.window[axis]) * self.dilation[axis]

    def inside(self, x: Spec, axis: int) -> Array:
        """[output, tap]: whether the tap lies in the input."""
        positions = self.positions(x, axis)
        return (positions >= 0) & (positions < x.shape[1 + axis])

    def nearest_inside(self, x: Spec, axis: int) -> Array:
        """`positions`, a tap outside the input giving way to the nearest tap inside."""
        positions, inside = self.positions(x, axis), self.inside(x, axis)
        first = positions[:, :1] + inside.argmax(axis=1, keepdims=True) * self.dilation[axis]
        last = first + (inside.sum(axis=1, keepdims=True) - 1) * self.dilation[axis]
        return np.asarray(np.clip(positions, first, last))

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if len(x.shape) != 4:
            self.reject(f"x must have 4 axes, got shape {x.shape}")
        for name in ("window", "stride", "dilation"):
            if min(getattr(self, name)) < 1:
                self.reject(f"{name}={getattr(self, name)} must be positive")
        for axis, padding in enumerate(self.padding):
            if min(padding) < 0 or max(padding) >= extent(self.window[axis], self.dilation[axis]):
                self.reject(
                    f"padding={self.padding} must be at least 0 and less than window={self.window}"
                )
            if self.outputs(x, axis) < 1 or not self.inside(x, axis).any(axis=1).all():
                self.reject(
                    f"window={self.window} does not fit the {x.shape[1]}×{x.shape[2]} input "
                    f"with padding={self.padding}"
                )
        return x.shape[0], self.outputs(x, 0), self.outputs(x, 1), x.shape[3]


@dataclass(frozen=True)
class Pool(Windowed):
    """The maximum, the average or the root of the mean square of each window.

    Padding never wins a maximum and NaN always does. Padding that counts is real zero.
    """

    kind: Literal["max", "avg", "l2"]
    count_include_pad: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}_pool2d"

    def infer(self, *inputs: Spec) -> Shape:
        if self.kind not in ("max", "avg", "l2"):
            self.reject("the kind of pooling must be 'max', 'avg' or 'l2'")
        check_operand(self, inputs[0], integers=self.kind == "max")
        return super().infer(*inputs)

    def counts(self, x: Spec, axis: int) -> Array:
        """Each output's taps that count. A window's divisor is the product over both axes."""
        if not self.count_include_pad:
            return np.asarray(self.inside(x, axis).sum(axis=1))
        end = x.shape[1 + axis] + self.padding[axis][1]
        return np.asarray((self.positions(x, axis) < end).sum(axis=1))

    def rescaling(self, out: Spec, x: Spec, counts: Array) -> Rescaling:
        """For an average's sums of centred codes, given each one's divisor."""
        return averaging(x, out, counts)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        if self.kind == "max":
            best = x.values
            for axis in (0, 1):
                best = best.take(self.nearest_inside(x.spec, axis), 1 + axis).max(axis=2 + axis)
            return recode(best, x.spec, out)
        sums = summands(x) ** (2 if self.kind == "l2" else 1)
        for axis in (0, 1):
            # A tap outside reads a zero that is appended to the axis.
            taps = np.where(self.inside(x.spec, axis), self.positions(x.spec, axis), -1)
            padded = np.insert(sums, sums.shape[1 + axis], 0, axis=1 + axis)
            sums = padded.take(taps, 1 + axis).sum(axis=2 + axis)
        counts = np.outer(self.counts(x.spec, 0), self.counts(x.spec, 1))[..., None]
        if self.kind == "avg":
            return self.rescaling(out, x.spec, counts)(sums)
        return averaging(x.spec, out)(np.sqrt(sums.astype(np.float32) / counts.astype(np.float32)))


@dataclass(frozen=True, kw_only=True)
class PoolIndices(Windowed):
    """Where each window's first maximum lies, as `row · width + column`, in int64 or int32."""

    @property
    def name(self) -> str:
        return "max_pool2d_indices"

    def infer(self, *inputs: Spec) -> Shape:
        check_operand(self, inputs[0], integers=True)
        return super().infer(*inputs)

    def _places(self, x: Spec) -> Iterator[Array]:
        for rows, columns in product(self.nearest_inside(x, 0).T, self.nearest_inside(x, 1).T):
            yield rows[:, None] * x.shape[2] + columns

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        batch, height, width, channels = x.shape
        planes = x.values.reshape(batch, height * width, channels)
        places = np.stack(list(self._places(x.spec)))
        taps = planes[:, places].argmax(axis=1)
        rows, columns = np.indices(out.shape[1:3])[..., None]
        return np.asarray(places[taps, rows, columns], out.dtype)
