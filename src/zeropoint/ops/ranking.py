"""The largest elements of each row."""

from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Shape, Spec


@dataclass(frozen=True)
class TopK(Op):
    """The int32 positions of the `count` largest elements along the last axis, largest first.

    Equal elements keep their order, and NaN ranks above every number.
    """

    count: int

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if x.per_channel or not (x.dtype == np.float32 or np.can_cast(x.dtype, np.int32)):
            self.reject(f"takes float32, int32 or codes with one scale, got {x}")
        if not x.shape or not 0 <= self.count <= x.shape[-1]:
            self.reject(f"cannot take {self.count} elements from the rows of shape {x.shape}")
        return *x.shape[:-1], self.count

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        x = inputs[0].values
        rising = np.argsort(x[..., ::-1], kind="stable")
        return np.asarray(x.shape[-1] - 1 - rising[..., ::-1][..., : self.count], np.int32)
