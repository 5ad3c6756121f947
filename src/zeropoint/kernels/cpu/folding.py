"""Vector patterns that the pooling, reduction and softmax kernels share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value
from zeropoint.quant import DType

from .blocks import power_above, power_below
from .launch import Launch

CACHE_LINE = 64
_NEAR_BYTES = 4 << 20


@dataclass(frozen=True)
class Either(CpuKernel):
    takes_first: Value
    first: CpuKernel
    second: CpuKernel

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        with k.when(self.takes_first.ne(0)):
            self.first.emit(k, rows, columns)
        with k.when(self.takes_first.eq(0)):
            self.second.emit(k, rows, columns)


def either(site: Site[Any], takes_first: bool, first: Launch, second: Launch) -> Launch:
    """One of two launches, with the code of both: a size that suits the other compiles nothing."""
    kernel = Either(site.scalar(takes_first), first.kernel, second.kernel)
    return replace(first if takes_first else second, kernel=kernel)


def reading_ahead(site: Site[Any], distance: int) -> Size | None:
    """How many elements ahead to request the input, unless it is known to be in a near cache.

    The processor foresees only one plain run through memory, not several rows side by side.
    """
    is_near = site.specialised and site.inputs[0].spec.nbytes < _NEAR_BYTES
    return None if is_near else site.size(distance)


def fetched(k: CpuBuilder, source: Pointer, ahead: Size | None) -> Pointer:
    """The pointer, once the elements `ahead` of it are on their way."""
    if ahead is not None:
        k.prefetch(source + ahead)
    return source


def lanes_for(count: Size, most: int) -> int:
    """The narrowest vector worth having for `count` elements, up to `most` lanes."""
    if isinstance(count, Value):
        return most
    return min(most, max(power_above(count), most // 4))


def clear(k: CpuBuilder, buffer: Pointer, count: Size, value: float) -> None:
    """Set `count` elements, and whatever else their last vector covers."""
    lanes = k.lanes(buffer.dtype)
    with k.loop(0, count, lanes) as offset:
        buffer.store(offset, k.value(value, buffer.dtype, lanes))


def to_register(k: CpuBuilder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a vector's halves until one register holds it."""
    while value.lanes > k.lanes(value.dtype):
        value = combine(*value.split(value.lanes // 2))
    return value


def across_rows(
    k: CpuBuilder, buffer: Pointer, rows: int, width: int, combine: Callable[[Value, Value], Value]
) -> Value:
    """Combine each row of a [rows, width] buffer into one lane. Both are powers of two.

    Every round halves the rows of two registers into one, so no operation has an idle lane.
    """

    def shortened(first: int, count: int, length: int) -> Value:
        if length == width:
            return buffer.load(first * width, count * width)
        if count > 1 and count * length > k.lanes(buffer.dtype):
            half = count // 2
            return k.concat([shortened(start, half, length) for start in (first, first + half)])
        longer = shortened(first, count, 2 * length)
        front = [2 * length * row + i for row in range(count) for i in range(length)]
        return combine(longer.shuffle(front), longer.shuffle(lane + length for lane in front))

    return shortened(0, rows, 1)


class Stack(NamedTuple):
    """A vector of `lanes` that begins with a power of two of `rows`, each of `inner` elements."""

    rows: int
    inner: int
    lanes: int

    @classmethod
    def of(cls, inner: int, lanes: int) -> "Stack | None":
        """As many rows as fit, if that is several."""
        return cls(power_below(lanes // inner), inner, lanes) if 0 < 2 * inner <= lanes else None

    @property
    def size(self) -> int:
        return self.rows * self.inner

    def fold(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the rows into the first. Any lanes after it repeat its elements."""
        size = self.size
        while size > self.inner:
            size //= 2
            front = [lane % size for lane in range(power_above(size))]
            value = combine(value.shuffle(front), value.shuffle(lane + size for lane in front))
        return value

    def spread(self, row: Value) -> Value:
        """The first row in the place of every row."""
        return row.shuffle(lane % self.inner for lane in range(self.lanes))

    def transposed(self, value: Value) -> Value:
        """Column by column, so that each column's `rows` elements are neighbours."""
        return value.shuffle(
            lane % self.rows * self.inner + lane // self.rows % self.inner
            for lane in range(power_above(self.size))
        )


def block_lanes(site: Site[Any], dtype: DType) -> int:
    """The elements to work on at a time: a register of bytes, but at most four of `dtype`."""
    register: int = site.target.vector_bytes
    return min(register, 4 * register // dtype.itemsize)
