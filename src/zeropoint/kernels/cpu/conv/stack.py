"""Stack a window's rows pixel by pixel, so that a thin input's windows are single runs.

Three channels make runs of 9 or 21 bytes, and each is padded to whole steps. Stacked, a window
of 27 or 147 bytes is padded once.
"""

from dataclasses import dataclass

import numpy as np

from zeropoint.kernels.filters import as_activations
from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, Pointer, Value
from zeropoint.ops.conv import Conv


@dataclass(frozen=True)
class Stack:
    """Makes the rows of an input whose pixels have `rows` times the channels."""

    #: A row of zero points, which stands in for those above and below the input.
    blank: Pointer
    rows: int
    stride: int
    dilation: int
    top: int
    #: Of the input as it is.
    height: int
    width: int
    channels: int

    @classmethod
    def of(cls, site: Site[Conv]) -> "Stack":
        op, (x, weights) = site.op, site.inputs[:2]
        blank = site.constant(np.full(x.shape[2:], x.spec.zero_point, x.dtype))
        window = weights.shape[1], op.stride[0], op.dilation[0], op.padding[0][0]
        return cls(blank, *window, *x.shape[1:])

    def copy(
        self, k: CpuBuilder, x: Pointer, image: Value, y: Value, copy: Pointer, count: int
    ) -> None:
        """Write `count` elements for result row `y`, and up to a register beyond them."""
        depth, lanes = self.rows * self.channels, k.lanes(x.dtype)
        pixels = lanes // depth
        piece = 1 << (pixels * self.channels - 1).bit_length()
        pixel, row, channel = np.unravel_index(
            np.arange(lanes) % (pixels * depth), (pixels, self.rows, self.channels)
        )
        sources = []
        for offset in range(0, self.rows * self.dilation, self.dilation):
            at = y * self.stride + (offset - self.top)
            inside = x + (image * self.height + at) * (self.width * self.channels)
            sources.append(k.either((at >= 0) & (at < self.height), inside, self.blank))
        # Most pieces lie so far from the row's end that they can be read whole.
        whole = max(min(self.width - piece // self.channels, count // depth), 0) // pixels * pixels
        for start, stop in ((0, whole), (whole, count // depth)):
            with k.loop(start, stop, pixels) as first:
                live = (self.width - first) * self.channels if start == whole else None
                pieces = [source.load(first * self.channels, piece, live) for source in sources]
                stacked = k.concat(pieces).shuffle(row * piece + pixel * self.channels + channel)
                copy.store(first * depth, as_activations(stacked, copy.dtype))
