"""From a thread's number to its coordinates."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from zeropoint.kernels.site import Site
from zeropoint.lang import Size, Value, i32, u32, u64, unsigned
from zeropoint.lang.gpu import WIDEST, GpuBuilder
from zeropoint.quant import DType


@dataclass(frozen=True)
class Extent:
    """A size to divide by. A GPU has no divider, so a run-time size brings its reciprocal."""

    size: Size
    #: (m, s) such that n // size = 2n·m >> (32 + s) for every n below 2³¹.
    reciprocal: tuple[Value, Value] | None = None

    @classmethod
    def of(cls, site: Site[Any], size: int) -> "Extent":
        if site.specialised or site.index != i32:
            return cls(site.size(size))
        shift = (size - 1).bit_length()
        multiplier = (1 << 31 + shift) // size + 1
        return cls(site.size(size), (site.scalar(multiplier, u32), site.scalar(shift, u32)))

    def split(self, number: Value) -> tuple[Value, Value]:
        """Quotient and remainder of a number that is not negative."""
        plain = number.view(unsigned(number.dtype))
        if self.reciprocal is not None:
            multiplier, shift = self.reciprocal
            quotient = ((plain * 2).cast(u64) * multiplier.cast(u64) >> 32).cast(u32) >> shift
        else:
            quotient = plain // (self.size if isinstance(self.size, int) else self.size.view(plain.dtype))
        whole = quotient.view(number.dtype)
        return whole, number - whole * self.size


@dataclass(frozen=True)
class Grid:
    """A box of work items in C order, one for each thread."""

    count: Size
    #: Every axis but the first.
    inner: tuple[Extent, ...]

    @classmethod
    def of(cls, site: Site[Any], shape: Sequence[int]) -> "Grid":
        return cls(site.size(math.prod(shape)), tuple(Extent.of(site, n) for n in shape[1:]))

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
class Multiple:
    """A size as a number of vectors, so that the builder knows how its multiples are aligned."""

    vectors: Size
    lanes: int

    @classmethod
    def of(cls, site: Site[Any], size: int, lanes: int) -> "Multiple":
        lanes = math.gcd(size, lanes)
        return cls(site.size(size // lanes), lanes)

    @property
    def size(self) -> Size:
        return self.vectors * self.lanes


def vector_lanes(size: int, dtype: DType) -> int:
    """The lanes of the widest access that divides a run of `size` elements."""
    return math.gcd(size, max(WIDEST // dtype.itemsize, 1))


def within(position: Value, size: Size) -> Value:
    """0 ≤ position < size, in one comparison."""
    kind = unsigned(position.dtype)
    return position.view(kind) < (size if isinstance(size, int) else size.view(kind))
