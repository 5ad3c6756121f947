"""Compare a model's tensors, layer by layer, with those of another implementation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from zeropoint.api.model import Model
from zeropoint.errors import InvalidValueError
from zeropoint.ir import Graph, Node, Tensor
from zeropoint.ops.movement import Reshape, Transpose
from zeropoint.quant import CODE_TYPES, Array, Spec, code_range

#: Floats count as equal within this share of their tensor's largest magnitude, since the order
#: of a sum changes its rounding.
FLOAT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    #: In steps for integers, and in the values' own unit for floats.
    largest: float
    #: The share of the elements that differ.
    differing: float
    #: The share of our codes at an end of their range, where that end does not stand for zero.
    saturated: float
    #: Where the difference is largest, with our value and theirs; None if they are equal.
    example: tuple[tuple[int, ...], float, float] | None = None

    @classmethod
    def between(cls, ours: Array, theirs: Array, spec: Spec) -> "Difference":
        if spec.size == 0:
            return cls(0, 0, 0)
        same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.where(same, 0, np.abs(ours.astype(np.float64) - theirs))
        gaps = np.nan_to_num(gaps, nan=np.finfo(np.float64).max)
        if spec.dtype.kind == "f":
            same |= gaps <= FLOAT_TOLERANCE * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        saturated = 0.0
        if spec.quant is not None and spec.dtype in CODE_TYPES:
            at_end = np.isin(ours, code_range(spec.dtype))
            saturated = float(np.mean(at_end & (ours != spec.quant.broadcast(ours.ndim)[1])))
        place = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
        example = None if same.all() else (place, ours[place].item(), theirs[place].item())
        return cls(float(gaps.max()), float(np.mean(~same)), saturated, example)


@dataclass(frozen=True)
class Layer:
    name: str
    operator: str
    spec: Spec
    #: With both sides running from the model's inputs, so that earlier differences carry on.
    accumulated: Difference
    #: With this layer fed the other side's tensors, so that only its own difference shows.
    isolated: Difference

    @property
    def label(self) -> str:
        """Converters join the names of all that they fuse with ";". The first is the layer's."""
        first, _, rest = self.name.partition(";")
        return f"{first};…" if len(rest) > 20 else self.name

    def differs(self, steps: int) -> bool:
        """Whether the layer itself is off by more than this many steps, or beyond rounding."""
        exact = self.spec.dtype.kind != "f"
        return self.isolated.differing > 0 and (not exact or self.isolated.largest > steps)


@dataclass(frozen=True)
class Comparison:
    layers: list[Layer]
    #: The other side's tensors that the model has no name for.
    unmatched: list[str]
    #: The steps by which a layer may differ.
    tolerance: int

    @property
    def first(self) -> int | None:
        """The position of the first layer that differs."""
        return next((i for i, x in enumerate(self.layers) if x.differs(self.tolerance)), None)

    @property
    def verdict(self) -> str:
        if self.first is None:
            exact = not any(layer.accumulated.differing for layer in self.layers)
            how = "are equal" if exact else f"agree, each within {self.tolerance} step(s)"
            return f"All {len(self.layers)} tensors {how}."
        layer = self.layers[self.first]
        unit = "" if layer.spec.dtype.kind == "f" else " step(s)"
        assert layer.isolated.example is not None
        place, ours, theirs = layer.isolated.example
        count = round(layer.isolated.differing * layer.spec.size)
        return (
            f"The first layer that differs is #{self.first}, {layer.operator} {layer.label!r}: "
            f"{count:,} of {layer.spec.size:,} values, by up to {layer.isolated.largest:.3g}{unit}."
            f" At {list(place)} zeropoint has {ours:.9g} and the other side {theirs:.9g}."
        )


def compare_layers(
    model: Model, inputs: Sequence[Array], theirs: Mapping[str, Array], tolerance: int = 0
) -> Comparison:
    """`theirs` holds the other side's tensors by name; it need not have them all."""
    network = model.versions.network([array.shape for array in inputs], inputs)
    graph, prepare = network.graph, model.versions.recipe.options.prepare
    named = {n: t for n, t in network.tensors.items() if n in theirs and t.data is None}
    arrays = {name: _conformed(name, theirs[name], tensor.spec) for name, tensor in named.items()}
    given = {tensor: arrays[name] for name, tensor in named.items()}
    starts = dict(zip(graph.inputs, [*inputs, *network.states], strict=True))
    computed = [tensor for tensor in given if tensor not in starts]
    if not computed:
        known = [name for name, tensor in network.tensors.items() if tensor.data is None]
        raise InvalidValueError(
            f"no layer to compare: the model has tensors such as {known[-2:]}, "
            f"and the other side has {list(theirs)[-2:]}"
        )
    graph = graph.computing(computed)
    cut, fed = _cut(graph, given)
    accumulated = starts | dict(zip(computed, prepare(graph)(*starts.values()), strict=True))
    isolated = starts | dict(zip(computed, prepare(cut)(*starts.values(), *fed), strict=True))
    producers = graph.producers()
    layers = [
        Layer(
            name,
            network.operators.get(name) or _operator(tensor, producers, given),
            tensor.spec,
            Difference.between(accumulated[tensor], arrays[name], tensor.spec),
            Difference.between(isolated[tensor], arrays[name], tensor.spec),
        )
        for name, tensor in named.items()
    ]
    return Comparison(layers, [name for name in theirs if name not in network.tensors], tolerance)


def _conformed(name: str, array: Array, spec: Spec) -> Array:
    """Dumps often come flat, without their batch axis, or parsed into a wider type."""
    squeezed = tuple(size for size in spec.shape if size != 1)
    if array.squeeze().shape not in (squeezed, (spec.size,)):
        raise InvalidValueError(f"tensor {name!r} has shape {spec.shape}, not {array.shape}")
    if array.dtype != spec.dtype:
        both_floats = array.dtype.kind == spec.dtype.kind == "f"
        wider = array.dtype.kind in "iu" and array.itemsize > spec.dtype.itemsize
        if not (both_floats or (wider and np.array_equal(array, array.astype(spec.dtype)))):
            raise InvalidValueError(f"tensor {name!r} holds {spec.dtype}, not {array.dtype}")
    return array.astype(spec.dtype, copy=False).reshape(spec.shape)


def _rearrangements(
    tensor: Tensor, producers: Mapping[Tensor, Node], named: Mapping[Tensor, Array]
) -> list[Node]:
    """The nodes, last first, that only put a layer's result into the file's layout."""
    chain = []
    while (node := producers.get(tensor)) and isinstance(node.op, Reshape | Transpose):
        tensor = node.inputs[0]
        if tensor in named or tensor not in producers:
            break
        chain.append(node)
    return chain


def _operator(
    tensor: Tensor, producers: Mapping[Tensor, Node], named: Mapping[Tensor, Array]
) -> str:
    chain = _rearrangements(tensor, producers, named)
    node = producers.get(chain[-1].inputs[0] if chain else tensor)
    return "input" if node is None else node.op.name


def _cut(graph: Graph, given: Mapping[Tensor, Array]) -> tuple[Graph, list[Array]]:
    """A graph whose layers read the given values in place of each other's results.

    The values follow the graph's own inputs, and are returned in that order.
    """
    producers, values, kept = graph.producers(), dict(given), set()
    for tensor, array in given.items():
        # The next layer may read the result in its inner layout, which has no name.
        for node in _rearrangements(tensor, producers, given):
            source = node.inputs[0]
            if isinstance(node.op, Transpose):
                array = array.transpose(np.argsort(node.op.axes))
            values[source] = array = array.reshape(source.shape)
            kept.add(node)
    stand_ins: dict[Tensor, Tensor] = {}

    def read(tensor: Tensor) -> Tensor:
        if tensor not in values:
            return tensor
        return stand_ins.setdefault(tensor, Tensor(tensor.spec, tensor.name))

    nodes = [n if n in kept else replace(n, inputs=tuple(map(read, n.inputs))) for n in graph.nodes]
    cut = Graph([*graph.inputs, *stand_ins.values()], graph.outputs, nodes)
    return cut.computing(graph.outputs), [values[tensor] for tensor in stand_ins]
