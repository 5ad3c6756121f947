"""Transposed convolution."""

from dataclasses import dataclass

import numpy as np

from zeropoint.errors import InvalidValueError
from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Shape, Spec
from zeropoint.quant.rescaling import Rule

from .conv import Conv
from .window import NO_PADDING, Padding, Pair, extent


@dataclass(frozen=True)
class ConvTranspose(Op):
    """Inputs as for `Conv`: weights are [filters, height, width, input channels of a group].

    Along each axis, input position i adds its product with tap t to result position
    `i * stride + t * dilation - padding before`. So `padding` crops the result, or extends it
    if negative, and `output_padding` extends its end.
    """

    stride: Pair = (1, 1)
    padding: Padding = NO_PADDING
    dilation: Pair = (1, 1)
    groups: int = 1
    output_padding: Pair = (0, 0)
    rule: Rule = "float32"

    packed_inputs = (1, 2)

    @property
    def name(self) -> str:
        return "conv_transpose2d"

    def infer(self, *inputs: Spec) -> Shape:
        x, weights, *_ = inputs
        # This convolution accepts the same types, channels and attributes, at any image size.
        reach = 2**31, 2**31
        try:
            Conv(self.stride, (reach, reach), self.dilation, self.groups).infer(*inputs)
        except InvalidValueError as error:
            self.reject(str(error).partition(": ")[2])
        if min(self.output_padding) < 0:
            self.reject(f"output_padding={self.output_padding} must not be negative")
        height, width = (
            (x.shape[1 + i] - 1) * self.stride[i]
            + extent(weights.shape[1 + i], self.dilation[i])
            + self.output_padding[i]
            - sum(self.padding[i])
            for i in range(2)
        )
        if min(height, width, *x.shape[1:3]) < 1:
            self.reject(f"padding={self.padding} leaves no result for x {x.shape}")
        return x.shape[0], height, width, weights.shape[0]

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        """Spread the input out among zeros, and convolve it with the mirrored weights."""
        x, weights, *bias = inputs
        sizes, sources, targets = [], [], []
        for i in range(2):
            reach = extent(weights.shape[1 + i], self.dilation[i]) - 1
            sizes.append(out.shape[1 + i] + reach)
            places = np.arange(x.shape[1 + i]) * self.stride[i] + reach - self.padding[i][0]
            sources.append(np.flatnonzero((places >= 0) & (places < sizes[i])))
            targets.append(places[sources[i]])
        spread = np.full((x.shape[0], *sizes, x.shape[3]), x.spec.zero_point, x.dtype)
        spread[:, targets[0][:, None], targets[1]] = x.values[:, sources[0][:, None], sources[1]]
        return Conv(dilation=self.dilation, groups=self.groups, rule=self.rule).reference(
            out,
            Tensor(x.spec.with_shape(spread.shape), data=spread),
            Tensor(weights.spec, data=weights.values[:, ::-1, ::-1]),
            *bias,
        )
