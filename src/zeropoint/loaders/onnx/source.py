"""An ONNX file as a source of graphs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zeropoint.errors import ModelError, UnsupportedError
from zeropoint.ir import Tensor, constant
from zeropoint.loaders.limits import MAX_OPERANDS, check_graph, check_limit, check_shape
from zeropoint.loaders.source import Network, Source, TensorInfo
from zeropoint.quant import Array, Shape, Spec

from .builder import Builder
from .folding import fold_quantization
from .lowering import Codes
from .operators import LOWERINGS
from .parsing import NEWEST_OPSET, File, FileNode, parse
from .tensors import TYPES, Folder, type_name


def read_onnx(data: bytes, folder: Folder) -> "OnnxSource":
    """`folder` holds the model's external data; without one, such data is an error."""
    return OnnxSource(parse(data, folder))


class OnnxSource(Source):
    def __init__(self, file: File) -> None:
        if file.opset > NEWEST_OPSET:
            raise UnsupportedError(
                f"opset {file.opset} is not supported, only those up to {NEWEST_OPSET}"
            )
        operands = sum(len(node.inputs) + len(node.outputs) for node in file.nodes)
        check_limit("inputs and outputs of nodes", operands, MAX_OPERANDS)
        self.file = file
        self.inputs, self.outputs = file.inputs, file.outputs
        self.fixed_inputs = _fixed_inputs(file)
        self._trial: Network | None = None
        self._try_default_shapes()

    def _try_default_shapes(self) -> None:
        """Find what is unsupported, and what only the nodes tell about inputs and outputs."""
        free = any(None in info.shape for info in self.inputs)
        try:
            if not self.fixed_inputs:
                self._trial = self.build(self.default_shapes)
        except ModelError:
            # The model may well run at the sizes that a call brings.
            if not free and not any(map(_objections, self.file.nodes)):
                raise
        if self._trial is None:
            if reasons := [line for node in self.file.nodes for line in _objections(node)]:
                raise UnsupportedError(*reasons)
            return

        def refined(info: TensorInfo, tensor: Tensor) -> TensorInfo:
            shape: tuple[int | None, ...] = tensor.shape
            if free:
                shape = info.shape if len(info.shape) == len(shape) else (None,) * len(shape)
            return replace(info, shape=shape, dtype=tensor.dtype, quant=tensor.quant)

        self.inputs = tuple(map(refined, self.inputs, self._trial.graph.inputs))
        self.outputs = tuple(map(refined, self.outputs, self._trial.graph.outputs))

    def build(self, shapes: Sequence[Shape], values: Sequence[Array] = ()) -> Network:
        if self._trial is not None and tuple(shapes) == self.default_shapes:
            return self._trial
        graph = Builder(opset=self.file.opset, defers=True)
        known = {name: constant(data, name=name) for name, data in self.file.constants.items()}
        for info, shape in zip(self.inputs, shapes, strict=True):
            check_shape(info.name, shape)
            graph.inputs.append(Tensor(Spec(shape, info.dtype), info.name))
            known[info.name] = graph.inputs[-1]
        for position, value in zip(self.fixed_inputs, values, strict=True):
            name = self.inputs[position].name
            known[name] = constant(value, name=name)

        reasons = [line for node in self.file.nodes for line in _lower(graph, node, known)]
        for info in self.outputs:
            if info.name in known and (dtype := known[info.name].dtype) not in TYPES:
                reasons.append(f"output {info.name!r}: {type_name(dtype)} is not supported")
        if reasons:
            raise UnsupportedError(*reasons)
        graph.outputs = [known[info.name] for info in self.outputs]
        network = fold_quantization(graph, known)
        check_graph(network.graph)
        return network


def _objections(node: FileNode) -> list[str]:
    """Why a node is not supported, as far as that shows without its inputs."""
    if node.kind not in LOWERINGS:
        return [f"{node}: this operator is not supported"]
    return [f"{node}: {reason}" for reason in LOWERINGS[node.kind].objections(node)]


def _lower(graph: Builder, node: FileNode, known: dict[str, Tensor]) -> list[str]:
    """Add the node's outputs to `known`, or return why it is not supported."""
    reasons = _objections(node)
    if reasons or not all(name in known for name in node.inputs if name):
        return reasons
    graph.results = node.outputs
    try:
        with np.errstate(all="ignore"):
            results = LOWERINGS[node.kind](graph, node, known)
    except UnsupportedError as error:
        return [f"{node}: {error}"]
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        # Besides our own checks, NumPy objects to constants that do not fit together.
        raise ModelError(f"{node}: {error}") from error
    if any(node.outputs[len(results) :]):
        return [f"{node}: its output {len(results)} is not supported"]
    known.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)
    return []


def _fixed_inputs(file: File) -> tuple[int, ...]:
    """The graph inputs that reach a place where a constant is needed."""
    # For each tensor that light operators alone compute: its inputs, one bit for each.
    origins = dict.fromkeys(file.constants, 0)
    origins |= {info.name: 1 << position for position, info in enumerate(file.inputs)}
    fixed = 0
    for node in file.nodes:
        if (lowering := LOWERINGS.get(node.kind)) is None:
            continue
        inputs, traceable = 0, True
        for slot, name in lowering.input_slots(node):
            traceable &= name in origins
            inputs |= origins.get(name, 0)
            if slot.kind not in (Tensor, Codes):
                fixed |= origins.get(name, 0)
        if lowering.role == "shape":
            origins |= dict.fromkeys(node.outputs, 0)
        elif traceable and (lowering.role == "light" or not inputs):
            origins |= dict.fromkeys(node.outputs, inputs)
    return tuple(position for position in range(len(file.inputs)) if fixed >> position & 1)
