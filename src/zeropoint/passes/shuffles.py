"""Treat each chain of channel joins, splits, shuffles and gathers as one map of channels.

The map goes into the weights of the convolution before or after it where it can. Otherwise it
is one `Shuffle`, which reads the chain's sources and skips all that lies between.
"""

import math
from collections.abc import Sequence

import numpy as np

from zeropoint.ir import Graph, Node, Tensor, constant
from zeropoint.ops.conv import Conv
from zeropoint.ops.layout import ROW_LOADS, ZERO, Picks, Shuffle, picks_of
from zeropoint.ops.movement import reshape
from zeropoint.quant import Quantization

from .chains import Chain, Chains

#: Wide enough for a flattened feature map, and narrow enough to cost no time here.
_WIDEST = 1 << 16
#: Every source of a `Shuffle` is one more stream through the cache.
_MOST_SOURCES = 4
#: The products per pixel that cost about as much as shuffling the pixel would.
_SPARE_PRODUCTS = 1024


def merge_shuffles(graph: Graph) -> Graph:
    readers, chains = graph.readers(), Chains(graph)
    maps = {node.output: picks for node in graph.nodes if (picks := picks_of(node, _WIDEST))}
    #: The maps that need no tensor of their own, because every reader can take them over.
    open_maps: dict[Tensor, Picks] = {}

    def takes_over(reader: Node, x: Tensor, picks: Picks) -> bool:
        later = maps.get(reader.output)
        return later.rows == picks.rows if later else _can_absorb(reader, x, picks)

    def merge(new: Graph, node: Node) -> Tensor | None:
        out, x = node.output, node.inputs[0]
        if x in open_maps and isinstance(node.op, Conv):
            node = _absorbed(new, node, open_maps[x])
        chains.see(node)
        direct = picks_of(node, _WIDEST) if out in maps else None
        if direct is None:
            new.nodes.append(node)
            return out
        picks = _composed(direct, open_maps)
        if picks is direct and (result := _from_filters(new, picks, out, chains)):
            return result
        if picks is not direct and _is_identity(picks):
            return reshape(new, picks.sources[0], out.shape)
        if picks is not direct:
            sources = (_as_rows(new, source, out) for source in picks.sources)
            node = Node(Shuffle(tuple(picks.picks.tolist())), tuple(sources), out)
        if out not in graph.outputs and all(takes_over(r, out, picks) for r in readers[out]):
            open_maps[out] = picks
        new.nodes.append(node)
        return out

    return graph.rewrite(merge)


def _as_rows(graph: Graph, x: Tensor, like: Tensor) -> Tensor:
    """`x` with the leading axes of `like`."""
    shape = *like.shape[:-1], x.spec.size // math.prod(like.shape[:-1])
    return x if x.shape == shape else reshape(graph, x, shape)


def _is_identity(picks: Picks) -> bool:
    width = picks.sources[0].spec.size // picks.rows
    return len(picks.sources) == 1 and np.array_equal(picks.picks, np.arange(width))


def _composed(outer: Picks, inner: dict[Tensor, Picks]) -> Picks:
    """`outer` on the sources of its sources, unless that makes too long a `Shuffle`."""
    if not any(x in inner for x in outer.sources):
        return outer
    sources: dict[Tensor, int] = {}
    owners, places = [], []
    for x in outer.sources:
        part = inner.get(x) or Picks((x,), outer.rows, np.arange(x.spec.size // outer.rows))
        which, place = part.located()
        numbers = [sources.setdefault(source, len(sources)) for source in part.sources]
        owners.append(np.array([*numbers, ZERO])[which])
        places.append(place)
    owner, place = (np.concatenate([*parts, [ZERO]])[outer.picks] for parts in (owners, places))
    used = {x: number for x, number in sources.items() if (owner == number).any()}
    picks, start = np.full(len(owner), ZERO), 0
    for x, number in used.items():
        picks = np.where(owner == number, start + place, picks)
        start += x.spec.size // outer.rows
    result = Picks(tuple(used), outer.rows, picks)
    if not 0 < len(used) <= max(_MOST_SOURCES, len(outer.sources)):
        return outer
    lanes = 64 // outer.sources[0].dtype.itemsize
    return result if _is_identity(result) or result.loads(lanes) <= ROW_LOADS // 2 else outer


def _has_plain_filters(node: Node) -> bool:
    """Exact sums may be reordered and padded with zeros; float ones may not."""
    quantized = isinstance(node.op, Conv) and node.op.groups == 1 and node.inputs[0].quant
    return bool(quantized) and all(x.data is not None for x in node.inputs[1:])


def _can_absorb(node: Node, x: Tensor, picks: Picks) -> bool:
    if len(picks.sources) != 1 or not _has_plain_filters(node) or node.inputs[0] is not x:
        return False
    taken, weights = picks.picks[picks.picks != ZERO], node.inputs[1]
    unused = picks.sources[0].spec.size // picks.rows - x.shape[-1]
    # A part of a single row is free as it is, and the unused weights would only be more to read.
    spare = _SPARE_PRODUCTS if picks.rows > 1 else 0
    return len(np.unique(taken)) == len(taken) and unused * weights.spec.size <= spare * x.shape[-1]


def _absorbed(graph: Graph, node: Node, picks: Picks) -> Node:
    """The convolution on the map's source, with zero weights for the channels left out."""
    (x, weights, *bias), live = node.inputs, picks.picks != ZERO
    source = _as_rows(graph, picks.sources[0], x)
    zero_points = np.reshape(weights.spec.zero_point, (-1, 1, 1, 1))
    spread = np.full((*weights.shape[:3], source.shape[-1]), zero_points, weights.dtype)
    spread[..., picks.picks[live]] = weights.values[..., live]
    return Node(node.op, (source, constant(spread, weights.quant), *bias), node.output)


def _from_filters(graph: Graph, picks: Picks, out: Tensor, chains: Chains) -> Tensor | None:
    """One convolution with the picked filters, if the sources convolve one input alike."""
    found = [chain for x in picks.sources if (chain := chains.behind(x))]
    if len(found) < len(picks.sources) or not all(_has_plain_filters(c.conv) for c in found):
        return None
    first, filters = found[0], sum(x.shape[-1] for x in picks.sources)
    if len(set(map(_signature, found))) > 1 or first.conv.output.shape[:3] != out.shape[:-1]:
        return None
    if len(picks.picks) > filters or ZERO in picks.picks:
        return None
    assert isinstance(first.conv.op, Conv)
    parameters = zip(*(chain.conv.inputs[1:] for chain in found), strict=True)
    picked = (_picked(parts, picks) for parts in parameters)
    return first.rebuilt(graph, first.conv.op, first.conv.inputs[0], *picked)


def _signature(chain: Chain) -> object:
    """All that chains must share for one to stand in for them, but the values of the filters."""
    x, *parameters = chain.conv.inputs
    steps = tuple(
        (node.op, node.output.dtype, node.output.quant) for node in (chain.conv, *chain.functions)
    )
    scalars = tuple(
        None if t.data is None else (t.spec, t.data.tobytes())
        for node in chain.functions
        for t in node.inputs
    )
    return x, tuple((t.dtype, t.shape[1:]) for t in parameters), steps, scalars


def _picked(parts: Sequence[Tensor], picks: Picks) -> Tensor:
    """Weights or biases, joined and picked along their first axis."""
    values = np.concatenate([part.values for part in parts])[picks.picks]
    if all(part.quant == parts[0].quant and not part.spec.per_channel for part in parts):
        return constant(values, parts[0].quant)
    scales, zero_points = (
        np.concatenate([np.broadcast_to(getattr(t.spec, field), t.shape[0]) for t in parts])
        for field in ("scale", "zero_point")
    )
    return constant(values, Quantization(scales[picks.picks], zero_points[picks.picks], axis=0))
