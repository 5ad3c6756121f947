"""A window that slides over NHWC images, for convolution and pooling."""

from dataclasses import dataclass
from typing import Any

from zeropoint.kernels.site import Site
from zeropoint.lang import Size, Value
from zeropoint.ops.window import Pair, extent

from .indexing import within


@dataclass(frozen=True)
class Axis:
    """The height or the width."""

    inputs: Size
    outputs: Size
    taps: int
    stride: int
    dilation: int
    padding: Size
    #: Whether any tap of any result lies outside the input.
    overhangs: bool

    @classmethod
    def of(cls, site: Site[Any], axis: int, taps: int) -> "Axis":
        op, inputs = site.op, site.inputs[0].shape[1 + axis]
        outputs, before = site.output.shape[1 + axis], op.padding[axis][0]
        end = (outputs - 1) * op.stride[axis] + extent(taps, op.dilation[axis]) - before
        overhangs = before > 0 or end > inputs or (taps > 1 and not site.specialised)
        sizes = site.size(inputs), site.size(outputs)
        return cls(*sizes, taps, op.stride[axis], op.dilation[axis], site.size(before), overhangs)

    def start(self, output: Value) -> Value:
        """Where the first tap of a result lies in the input."""
        return output * self.stride - self.padding

    def holds(self, position: Value) -> Value | bool:
        """Whether the tap of some result at this position lies in the input."""
        return within(position, self.inputs) if self.overhangs else True

    def reach(self, results: int) -> list[int]:
        """The positions, counted from `start`, that so many neighbouring results read."""
        return sorted({p for result in range(results) for p in self.positions(result)})

    def positions(self, result: int) -> range:
        first = result * self.stride
        return range(first, first + self.taps * self.dilation, self.dilation)


def axes_of(site: Site[Any], window: Pair) -> tuple[Axis, Axis]:
    return Axis.of(site, 0, window[0]), Axis.of(site, 1, window[1])
