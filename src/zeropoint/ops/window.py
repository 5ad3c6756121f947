"""The geometry of a sliding window, shared by convolution and pooling."""

from typing import TypeAlias

Pair: TypeAlias = tuple[int, int]
#: ((top, bottom), (left, right))
Padding: TypeAlias = tuple[Pair, Pair]

NO_PADDING: Padding = ((0, 0), (0, 0))


def extent(window: int, dilation: int) -> int:
    """The input positions from a window's first tap to its last."""
    return (window - 1) * dilation + 1


def same_padding(size: Pair, window: Pair, stride: Pair, dilation: Pair = (1, 1)) -> Padding:
    """The padding that gives ceil(size / stride) outputs, with an odd element at the end."""

    def axis(i: int) -> Pair:
        outputs = -(-size[i] // stride[i])
        total = max((outputs - 1) * stride[i] + extent(window[i], dilation[i]) - size[i], 0)
        return total // 2, total - total // 2

    return axis(0), axis(1)
