"""From a thread's number to its coordinates."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, i32, u32, u64, unsigned
from zeropoint.lang.gpu import WIDEST, GpuBuilder
from zeropoint.ops.layout import Layout
from zeropoint.quant import DType, Shape


@dataclass(frozen=True)
class Multiple:
    """A number whose power of two is part of the code, so that the builder knows its alignment."""

    rest: Size
    factor: int = 1

    @classmethod
    def of(cls, site: Site[Any], number: int, most: int = WIDEST) -> "Multiple":
        factor = math.gcd(number, most)
        return cls(site.size(number // factor), factor)

    @property
    def value(self) -> Size:
        return self.rest * self.factor


@dataclass(frozen=True)
class Extent:
    """A size to divide by. A GPU has no divider, so a run-time size brings its reciprocal."""

    size: Size
    #: (m, s) such that n // size = 2n·m >> (32 + s) for every n below 2³¹.
    reciprocal: tuple[Value, Value] | None = None
    #: A power of two that is known to divide a run-time size.
    factor: int = 1

    @classmethod
    def of(cls, site: Site[Any], size: int, unit: int = 1) -> "Extent":
        """Remainders of multiples of `unit` are known to be aligned, as far as the size allows."""
        if site.specialised:
            return cls(size)
        shift, factor = (size - 1).bit_length(), math.gcd(size, unit)
        if site.index != i32:
            return cls(site.size(size), None, factor)
        multiplier = (1 << 31 + shift) // size + 1
        return cls(site.size(size), (site.scalar(multiplier, u32), site.scalar(shift, u32)), factor)

    def split(self, number: Value) -> tuple[Value, Value]:
        """Quotient and remainder of a number that is not negative."""
        if self.reciprocal is None:
            quotient = _unsigned(number) // _unsigned(self.size)
        else:
            multiplier, shift = self.reciprocal
            doubled = (number * 2).view(u32).cast(u64)
            quotient = (doubled * multiplier.cast(u64) >> 32).cast(u32) >> shift
        whole = quotient.view(number.dtype)
        return whole, number - whole * self.aligned

    @property
    def aligned(self) -> Size:
        """The size, in a form whose factor the builder can see."""
        return self.size // self.factor * self.factor


@dataclass(frozen=True)
class Grid:
    """A box of work items in C order, one for each thread."""

    count: Size
    #: Every axis but the first.
    inner: tuple[Extent, ...]

    @classmethod
    def of(cls, site: Site[Any], shape: Sequence[int], unit: int = 1) -> "Grid":
        """`unit` is for the last axis, as in `Extent.of`."""
        units = [1] * (len(shape) - 2) + [unit]
        inner = tuple(Extent.of(site, *pair) for pair in zip(shape[1:], units, strict=False))
        return cls(site.size(math.prod(shape)), inner)

    def unravel(self, number: Value) -> list[Value]:
        coordinates = []
        for extent in reversed(self.inner):
            number, coordinate = extent.split(number)
            coordinates.append(coordinate)
        return [number, *reversed(coordinates)]

    @contextmanager
    def item(self, k: GpuBuilder) -> Iterator[list[Value]]:
        """This thread's coordinates. Threads beyond the box skip the body."""
        position = k.position()
        with k.when(position < self.count):
            yield self.unravel(position)


@dataclass(frozen=True)
class Digits:
    """A `Layout` inside a kernel."""

    grid: Grid
    strides: tuple[Multiple, ...]
    offset: Multiple

    @classmethod
    def of(cls, site: Site[Any], layout: Layout, unit: int = WIDEST) -> "Digits":
        """Alignment matters, and so shapes the code, up to `unit` elements."""
        sizes, strides = zip(*layout.digits or [(1, 0)], strict=True)
        outer = [Multiple.of(site, stride, unit) for stride in strides[:-1]]
        last = (
            Multiple(strides[-1]) if strides[-1] in (0, 1) else Multiple.of(site, strides[-1], unit)
        )
        return cls(
            Grid.of(site, sizes, unit), (*outer, last), Multiple.of(site, layout.offset, unit)
        )

    @property
    def step(self) -> Size:
        """The stride of the last digit."""
        return self.strides[-1].value

    def place(self, number: Value) -> Value:
        digits = zip(self.grid.unravel(number), self.strides, strict=True)
        terms = [digit * stride.value for digit, stride in digits]
        return sum(terms[1:], terms[0]) + self.offset.value


def broadcast_layout(shape: Shape, result: Shape) -> Layout:
    """Where each element of a broadcast result lies in an operand of this shape."""
    shape = (1,) * (len(result) - len(shape)) + shape
    strides = (math.prod(shape[i + 1 :]) * (size > 1) for i, size in enumerate(shape))
    return Layout.of(zip(result, strides, strict=True))


def vector_lanes(size: int, dtype: DType) -> int:
    """The lanes of the widest access that divides a run of `size` elements."""
    return math.gcd(size, max(WIDEST // dtype.itemsize, 1))


def within(position: Value, size: Size) -> Value:
    """0 ≤ position < size, in one comparison."""
    return position.k.binary("<", _unsigned(position), _unsigned(size))


class Bytes:
    """Loads from any offset of an array of bytes, by the aligned words that hold them."""

    def __init__(self, k: GpuBuilder, array: Pointer, size: Size) -> None:
        self._k, self._array, self._size = k, array, size
        self._whole = size >> 2
        #: The array's last word, if it is incomplete, stands in for all words outside.
        self._last = array.load(self._whole * 4, 4, size & 3).view(u32)

    def load(self, offset: Value, lanes: int) -> Value:
        """Lanes outside the array hold anything."""
        k, array, first = self._k, self._array, offset >> 2
        if array.handle.alignment < 4:
            return array.load(offset, lanes, self._size - offset, skip=-offset)
        start = array.view(u32) + first
        words = [
            k.load_if(within(first + i, self._whole), start + i, self._last)
            for i in range(lanes // 4 + 1)
        ]
        return k.skip_bytes(k.concat(words), offset & 3).view(array.dtype)


def _unsigned(number: Any) -> Any:
    return number.view(unsigned(number.dtype)) if isinstance(number, Value) else number
