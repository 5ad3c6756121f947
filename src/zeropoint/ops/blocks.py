"""Graph builders that move blocks of pixels into the channels or the batch, and back."""

import math
from collections.abc import Sequence

from zeropoint.errors import InvalidValueError
from zeropoint.ir import Graph, Tensor

from .movement import pad, reshape, take_slices, transpose
from .window import Pair


def depth_to_space(
    graph: Graph, x: Tensor, block: Pair, depth_first: bool = False, name: str = ""
) -> Tensor:
    """Spread NHWC channels, ordered (row, column, depth), over blocks of pixels.

    With `depth_first` they are ordered (depth, row, column), which ONNX calls CRD.
    """
    if len(x.shape) != 4 or min(block) < 1 or x.shape[3] % math.prod(block):
        raise InvalidValueError(f"depth_to_space: block {block} does not fit shape {x.shape}")
    batch, height, width, channels = x.shape
    depth = channels // math.prod(block)
    x = reshape(graph, x, x.shape[:3] + ((depth, *block) if depth_first else (*block, depth)))
    x = transpose(graph, x, (0, 1, 4, 2, 5, 3) if depth_first else (0, 1, 3, 2, 4, 5))
    return reshape(graph, x, (batch, height * block[0], width * block[1], depth), name)


def space_to_depth(graph: Graph, x: Tensor, block: Pair, name: str = "") -> Tensor:
    """Collect blocks of NHWC pixels into channels ordered (row, column, depth)."""
    if len(x.shape) != 4 or min(block) < 1 or x.shape[1] % block[0] or x.shape[2] % block[1]:
        raise InvalidValueError(f"space_to_depth: block {block} does not fit shape {x.shape}")
    batch, height, width, depth = x.shape
    rows, columns = height // block[0], width // block[1]
    x = reshape(graph, x, (batch, rows, block[0], columns, block[1], depth))
    x = transpose(graph, x, (0, 1, 3, 2, 4, 5))
    return reshape(graph, x, (batch, rows, columns, depth * math.prod(block)), name)


def space_to_batch(
    graph: Graph, x: Tensor, block: Sequence[int], widths: Sequence[Pair], name: str = ""
) -> Tensor:
    """Pad the axes after the first with real zero, and make a batch of each place in a block."""
    count = len(block)
    rest = x.shape[1 + count :]
    x = pad(graph, x, [(0, 0), *widths, *[(0, 0)] * len(rest)])
    pairs = list(zip(x.shape[1:], map(int, block), strict=False))
    if len(pairs) != count or any(step < 1 or size % step for size, step in pairs):
        raise InvalidValueError(f"space_to_batch: block {block} does not fit the padded {x.shape}")
    batch, depth = x.shape[0], math.prod(rest)
    sizes = [part for size, step in pairs for part in (size // step, step)]
    x = reshape(graph, x, (batch, *sizes, depth))
    x = transpose(graph, x, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)))
    return reshape(graph, x, (batch * math.prod(block), *sizes[::2], *rest), name)


def batch_to_space(
    graph: Graph, x: Tensor, block: Sequence[int], crops: Sequence[Pair], name: str = ""
) -> Tensor:
    """The inverse of `space_to_batch`."""
    count = len(block)
    if len(x.shape) <= count or min(block, default=1) < 1 or x.shape[0] % math.prod(block):
        raise InvalidValueError(f"batch_to_space: block {block} does not fit shape {x.shape}")
    batch, sizes, rest = x.shape[0] // math.prod(block), x.shape[1:][:count], x.shape[1 + count :]
    grown = [size * int(step) for size, step in zip(sizes, block, strict=True)]
    if len(crops) != count or any(
        min(crop) < 0 or sum(crop) > size for crop, size in zip(crops, grown, strict=True)
    ):
        raise InvalidValueError(f"batch_to_space: crops {crops} do not fit sizes {grown}")
    x = reshape(graph, x, (*block, batch, *sizes, math.prod(rest)))
    interleaved = [axis for i in range(count) for axis in (count + 1 + i, i)]
    x = transpose(graph, x, (count, *interleaved, 2 * count + 1))
    x = reshape(graph, x, (batch, *grown, *rest))
    kept = [slice(before, size - after) for (before, after), size in zip(crops, grown, strict=True)]
    return take_slices(graph, x, [slice(None), *kept], name)
