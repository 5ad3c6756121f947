"""Folds that make one term of neighbouring bytes, so that no byte changes its place to widen."""

from dataclasses import dataclass

from zeropoint.lang import Builder, Size, Value, i8, i16, i32, u8, u16
from zeropoint.quant import DType
from zeropoint.target import Target
from zeropoint.target.targets import Dot

from .folds import Fold, Place, Squares, Sum, converted


def _even_and_odd(x: Value) -> tuple[Value, Value]:
    """Every other byte, as int16."""
    words = x.view(i16 if x.dtype == i8 else u16)
    return (words << 8 >> 8).view(i16), (words >> 8).view(i16)


@dataclass(frozen=True)
class SumOfQuads(Sum):
    """The dot product of the bytes with ones."""

    dot: Dot
    #: Whether the products of two pairs of bytes add up in one instruction.
    by_pairs: bool

    @property
    def run(self) -> int:
        return 2**20

    @property
    def density(self) -> int:
        return 4

    def dtype(self, count: int) -> DType:
        return max(super().dtype(count), i32)

    def term(self, k: Builder, x: Value, dtype: DType, position: Size) -> Value:
        def with_ones(total: Value, left: DType, right: DType) -> Value:
            if x.dtype == left:
                return k.dot(total, x, k.value(1, right, x.lanes))
            return k.dot(total, k.value(1, left, x.lanes), x)

        zero, dot = k.value(0, i32, x.lanes // 4), self.dot
        if dot.depth == 4 and x.dtype in (dot.activation, dot.weight):
            return with_ones(zero, dot.activation, dot.weight).cast(dtype)
        even, odd = _even_and_odd(x)
        pairs = with_ones(k.value(0, i16, even.lanes), u8, i8) if self.by_pairs else even + odd
        return k.dot(zero, pairs, k.value(1, i16, pairs.lanes)).cast(dtype)


@dataclass(frozen=True)
class SquaresOfQuads(Squares):
    @property
    def density(self) -> int:
        return 4

    def term(self, k: Builder, x: Value, dtype: DType, position: Size) -> Value:
        total = k.value(0, i32, x.lanes // 4)
        for codes in _even_and_odd(x):
            centred = codes - converted(k, self.zero_point, i16)
            total = k.dot(total, centred, centred)
        return total.cast(dtype)


@dataclass(frozen=True)
class PlaceInPairs(Place):
    """For up to 128 bytes, whose keys are int16. A term's position is that of its first byte."""

    @property
    def density(self) -> int:
        return 2

    def term(self, k: Builder, x: Value, dtype: DType, position: Size) -> Value:
        words, low = x.view(u16), self.low_bits(k, dtype, position)
        even, odd = ((moved & 255 << 7).view(i16) for moved in (words << 7, words >> 1))
        return k.max(even ^ low, odd ^ (low ^ 1))


def along_bytes(fold: Fold, target: Target) -> Fold:
    """The fold for vectors that lie along the reduced axis."""
    if fold.element.itemsize == 1 and isinstance(fold, Squares):
        return SquaresOfQuads(fold.element, fold.zero_point)
    if fold.element.itemsize == 1 and isinstance(fold, Sum):
        return SumOfQuads(fold.element, fold.zero_point, target.dot, target.vector_bytes >= 32)
    return fold
