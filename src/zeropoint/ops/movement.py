"""Operators that move elements without changing them.

The output has the input's type and quantization; a change of either is a node of its own.
"""

import math
from dataclasses import dataclass

from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Shape, Spec


@dataclass(frozen=True)
class Reshape(Op):
    """The same bytes under another shape."""

    shape: Shape

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if math.prod(self.shape) != x.size or any(size < 0 for size in self.shape):
            self.reject(f"cannot turn shape {x.shape} into {self.shape}")
        return self.shape

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return inputs[0].values.reshape(self.shape)
