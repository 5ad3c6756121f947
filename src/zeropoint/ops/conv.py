"""Convolution, which also serves for fully connected layers."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import CODE_TYPES, Array, Rescaling, Shape, Spec
from zeropoint.quant.rescaling import Rule

from .window import NO_PADDING, Padding, Pair, extent


@dataclass(frozen=True)
class Conv(Op):
    """NHWC input, OHWI weights and an optional bias of one value per filter.

    Either all three are float32, or input and weights are quantized and the bias is a plain
    int32 or int64 at the product of their scales. Padding is real zero. A depthwise
    convolution has as many groups as input channels.
    """

    stride: Pair = (1, 1)
    padding: Padding = NO_PADDING
    dilation: Pair = (1, 1)
    groups: int = 1
    rule: Rule = "float32"

    packed_inputs = (1, 2)

    @property
    def name(self) -> str:
        return "conv2d"

    def infer(self, *inputs: Spec) -> Shape:
        x, weights, *bias = inputs
        self._check_types(x, weights, bias)
        if len(x.shape) != 4 or len(weights.shape) != 4 or 0 in weights.shape:
            self.reject(f"x {x.shape} and non-empty weights {weights.shape} must have 4 axes")
        if min(*self.stride, *self.dilation, self.groups) < 1:
            self.reject(
                f"stride={self.stride}, dilation={self.dilation} and groups={self.groups} "
                "must be positive"
            )
        if min(map(min, self.padding)) < 0:
            self.reject(f"padding={self.padding} must not be negative")
        filters, *window, depth = weights.shape
        if depth * self.groups != x.shape[3] or filters % self.groups:
            self.reject(
                f"weights {weights.shape} in groups={self.groups} do not fit "
                f"{x.shape[3]} input channels"
            )
        if bias and bias[0].shape != (filters,):
            self.reject(f"bias has shape {bias[0].shape}, but there are {filters} filters")
        room = [
            x.shape[1 + i] + sum(self.padding[i]) - extent(window[i], self.dilation[i])
            for i in range(2)
        ]
        if min(room) < 0:
            self.reject(f"the {window[0]}×{window[1]} weights do not fit the padded x {x.shape}")
        return x.shape[0], room[0] // self.stride[0] + 1, room[1] // self.stride[1] + 1, filters

    def _check_types(self, x: Spec, weights: Spec, bias: list[Spec]) -> None:
        if all(spec.dtype == np.float32 for spec in (x, weights, *bias)):
            return
        for name, spec in (("x", x), ("weights", weights)):
            if spec.dtype not in CODE_TYPES or spec.quant is None:
                self.reject(f"{name} must be quantized unless all is float32, got {spec}")
        if x.per_channel:
            self.reject(f"x must be quantized per tensor, got {x.quant}")
        if weights.quant is not None and weights.quant.axis not in (None, 0):
            self.reject(f"weights must be quantized along axis 0, got {weights.quant}")
        if bias and bias[0].dtype not in (np.int32, np.int64):
            self.reject(f"bias must be int32 or int64, got {bias[0].dtype}")

    def rescaling(self, out: Spec, x: Spec, weights: Spec) -> Rescaling:
        return Rescaling.of_product(x, weights, out, self.rule)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        x, weights, *bias = inputs
        if x.quant is None:
            sums = self._correlate(out.shape, x.real(), weights.real())
        else:
            # float64 holds these sums exactly, and multiplies matrices far faster than int64.
            operands = (tensor.centred().astype(np.float64) for tensor in (x, weights))
            sums = self._correlate(out.shape, *operands).astype(np.int64)
        if bias:
            sums += bias[0].values
        return self.rescaling(out, x.spec, weights.spec)(sums)

    def _correlate(self, shape: Shape, x: Array, weights: Array) -> Array:
        batch, height, width, filters = shape
        pixels, groups, depth = batch * height * width, self.groups, weights.shape[3]
        x = np.pad(x, ((0, 0), *self.padding, (0, 0)))
        sums = np.zeros((pixels, groups, filters // groups))
        for row, column in product(*map(range, weights.shape[1:3])):
            top, left = row * self.dilation[0], column * self.dilation[1]
            taps = x[:, top :: self.stride[0], left :: self.stride[1]][:, :height, :width]
            taps = taps.reshape(pixels, groups, depth)
            factors = weights[:, row, column].reshape(groups, -1, depth)
            if depth == 1:
                sums += taps * factors[..., 0]
            else:
                sums += (taps.transpose(1, 0, 2) @ factors.transpose(0, 2, 1)).transpose(1, 0, 2)
        return sums.reshape(shape)
