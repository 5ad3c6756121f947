"""The arithmetic of LiteRT's reference kernels and of TFLite Micro, as nodes of the graph.

A converter says what a layer means, as an ordinary operator. In a bit-exact mode `compute`
replaces that by nodes which round as the other runtime does, or refuses the layer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.elementwise import Binary, Unary
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.pool import Pool
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.resize import Resize
from zeropoint.ops.softmax import Softmax

from ..layer import Layer
from . import pairs, spatial, tables

_RULES: dict[type[Op], Callable[..., Tensor]] = {
    Unary: tables.unary,
    Binary: pairs.binary,
    Conv: pairs.product,
    ConvTranspose: pairs.product,
    MatMul: pairs.product,
    Pool: spatial.pool,
    Reduce: spatial.reduce,
    Resize: spatial.resize,
    Softmax: spatial.softmax,
}


def compute(layer: Layer, op: Any, *inputs: Tensor) -> Tensor:
    """Add the nodes that give the layer's output, in the layer's arithmetic."""
    if not layer.exact:
        return layer.add(op, *inputs)
    op.infer(*(tensor.spec for tensor in inputs))
    if layer.micro and layer.out.dtype == np.uint8 and layer.operator.name != "QUANTIZE":
        layer.no_rule()
    with np.errstate(all="ignore"):
        return _RULES[type(op)](layer, op, *inputs)
