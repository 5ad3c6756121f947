"""LiteRT's bilinear resize. Its other arithmetic runs inside the ordinary kernels."""

from dataclasses import dataclass

from zeropoint.arith.exact import mix_corners
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value, ceil_div, i32
from zeropoint.ops.exact import ExactBilinear

from .launch import Launch


@dataclass(frozen=True)
class Neighbours:
    """For each output along an axis: two offsets into the input, and their weights."""

    offsets: Pointer
    weights: Pointer

    def at(self, output: Size) -> list[tuple[Value, Value]]:
        places = 2 * output, 2 * output + 1
        return [(self.offsets.load(place), self.weights.load(place)) for place in places]


@dataclass(frozen=True)
class Bilinear(CpuKernel):
    """A launch's rows are those of the result."""

    x: Pointer
    y: Epilogue
    down: Neighbours
    across: Neighbours
    image_size: Size
    height: Size
    width: Size
    channels: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        lanes = k.lanes(i32)
        with k.loop(*rows) as row:
            image = self.x + row // self.height * self.image_size
            lines = self.down.at(row % self.height)
            with k.loop(self.width) as column:
                sides = self.across.at(column)
                first = (row * self.width + column) * self.channels
                for channel, live in k.strides(0, self.channels, lanes):
                    corners = [
                        (image.load(line + side + channel, lanes, live), vertical, horizontal)
                        for side, horizontal in sides
                        for line, vertical in lines
                    ]
                    self.y.store(k, mix_corners(corners), Piece(first + channel, lanes, live))


@candidate(ExactBilinear, fuses=in_epilogue)
def bilinear_exact(site: Site[ExactBilinear]) -> Launch:
    """Four weighted neighbours for each pixel, summed in LiteRT's order."""
    (x,) = site.inputs
    batch, height, width, channels = site.output.shape

    def neighbours(axis: int, stride: int) -> Neighbours:
        positions, weights = site.op.taps(x.spec, axis)
        return Neighbours(site.constant(positions * stride), site.constant(weights))

    kernel = Bilinear(
        site.read(x),
        Epilogue.of(site),
        neighbours(0, x.shape[2] * channels),
        neighbours(1, channels),
        site.size(x.shape[1] * x.shape[2] * channels),
        site.size(height),
        site.size(width),
        channels,
    )
    vectors = batch * height * width * ceil_div(4 * channels, site.target.vector_bytes)
    return Launch(kernel, batch * height, cycles=12 * vectors)


CANDIDATES = (bilinear_exact,)
