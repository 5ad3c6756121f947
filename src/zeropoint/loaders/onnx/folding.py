"""Fold QuantizeLinear and DequantizeLinear into the operators between them.

As lowered, a quantized layer is a float operator after dequantizing nodes and before a
quantizing one. A sweep backwards finds the encoding in which each float tensor ends up, looking
through the operators that commute with rounding. A sweep forwards then lets each operator read
the codes behind its inputs and write that encoding itself. Floats remain only where the file
really uses them.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from zeropoint.errors import InvalidValueError
from zeropoint.ir import Graph, Node, Op, Tensor, constant
from zeropoint.loaders.source import Network
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.elementwise import Binary, Cast, Unary, is_codes
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.movement import Concat, Movement, Pad, move, reshape
from zeropoint.ops.pool import Pool
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.resize import Resize
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import Array, DType, Quantization, dequantize, quantize

from .builder import REQUANTIZE, Builder

#: Rounding a float bias to an integer may move a result by this share of a step.
_BIAS_ERROR = 0.01


class Encoding(NamedTuple):
    dtype: DType
    quant: Quantization | None

    @classmethod
    def of(cls, x: Tensor) -> "Encoding":
        return cls(x.dtype, x.quant)


FLOAT = Encoding(np.dtype(np.float32), None)


def fold_quantization(lowered: Builder, names: dict[str, Tensor]) -> Network:
    """`names` are the file's tensors; the network keeps those that are still computed."""
    _absorb_biases(lowered)
    folder = _Folder(lowered)
    graph = folder.graph
    graph.outputs = [folder.exactly(tensor) for tensor in lowered.outputs]
    graph.inputs = [folder.forms[tensor] for tensor in lowered.inputs]
    found = {name: folder.existing(tensor) for name, tensor in names.items()}
    tensors = {name: t for name, t in found.items() if t is not None and t.data is None}
    nodes = graph.computing([*graph.outputs, *tensors.values()]).nodes
    return Network(Graph(graph.inputs, graph.outputs, nodes), tensors=tensors)


def _absorb_biases(graph: Builder) -> None:
    """Make the constant that is added to a matrix product its bias."""
    producers, readers, outputs = graph.producers(), graph.readers(), set(graph.outputs)
    lowered, graph.nodes = graph.nodes, []
    for node in lowered:
        for result, bias in (node.inputs, node.inputs[::-1]) if node.op == Binary("add") else ():
            product = producers.get(result)
            if (
                product is not None
                and isinstance(product.op, MatMul)
                and len(product.inputs) == 2
                and len(product.inputs[1].shape) > 1
                and result.dtype == np.float32
                and len(readers[result]) == 1
                and result not in outputs
                and graph.is_constant(bias)
                and result.shape == node.output.shape
                and bias.shape[-1:] == result.shape[-1:] == (bias.spec.size,)
            ):
                node = Node(product.op, (*product.inputs, reshape(graph, bias, [-1])), node.output)
                break
        graph.nodes.append(node)
    graph.nodes = graph.computing(graph.outputs).nodes


def _commutes(op: Op) -> bool:
    """Whether quantizing before the operator gives the same codes as quantizing after it."""
    if isinstance(op, Pool | Reduce):
        return op.kind in ("min", "max")
    if isinstance(op, Resize):
        return op.mode == "nearest" and op.border is None
    return isinstance(op, Movement) or (isinstance(op, Unary) and op.function == "clip")


def _destinations(graph: Graph) -> dict[Tensor, Encoding]:
    """For each float32 tensor: the one encoding that all its readers want, or else `FLOAT`."""
    wanted = dict.fromkeys(graph.outputs, FLOAT)
    for node in reversed(graph.nodes):
        encoding = FLOAT
        if node.op == REQUANTIZE and is_codes(node.output.spec):
            encoding = Encoding.of(node.output)
        elif _commutes(node.op):
            encoding = wanted.get(node.output, FLOAT)
        for tensor in node.inputs:
            if tensor.dtype == np.float32 and wanted.setdefault(tensor, encoding) != encoding:
                wanted[tensor] = FLOAT
    return wanted


class _Folder:
    def __init__(self, lowered: Builder) -> None:
        self.graph = Builder(folded_bytes=lowered.folded_bytes)
        self.wanted = _destinations(lowered)
        #: The new tensor that stands for each lowered one. For a float one it may hold codes.
        self.forms = {tensor: tensor for tensor in lowered.inputs}
        self._conversions: dict[tuple[Tensor, Encoding], Tensor] = {}
        readers = lowered.readers()
        for tensor in lowered.inputs:
            self._adopt_label(tensor, readers[tensor])
        for node in lowered.nodes:
            if node.output not in self.forms:
                self.graph.results = (node.output.name,)
                self.forms[node.output] = self._fold(node)

    def _adopt_label(self, x: Tensor, readers: list[Node]) -> None:
        """An input that is always read under one quantization is a quantized input."""
        labels = {node.output.spec if isinstance(node.op, Cast) else None for node in readers}
        if len(labels) == 1 and (spec := labels.pop()) and spec.quant and spec.dtype == x.dtype:
            quantized = Tensor(spec, x.name)
            self.forms |= dict.fromkeys([x, *(node.output for node in readers)], quantized)

    def existing(self, lowered: Tensor) -> Tensor | None:
        """The tensor with just the values of a lowered one, if the new graph has it."""
        form = self.forms.get(lowered)
        if form is None or form.dtype == lowered.dtype:
            return form
        # Codes that are on their way to a QuantizeLinear have already been rounded.
        return self._conversions.get((form, FLOAT)) if self.wanted.get(lowered) == FLOAT else None

    def exactly(self, lowered: Tensor) -> Tensor:
        """The form of a lowered tensor, dequantized if that was float."""
        form = self.forms.get(lowered, lowered)
        return self._convert(form, FLOAT, lowered.name) if lowered.dtype == np.float32 else form

    def _convert(self, x: Tensor, encoding: Encoding, name: str = "") -> Tensor:
        if Encoding.of(x) == encoding:
            return x
        if (x, encoding) not in self._conversions:
            self._conversions[x, encoding] = self._add(REQUANTIZE, [x], encoding, name)
        return self._conversions[x, encoding]

    def _add(self, op: Op, inputs: list[Tensor], encoding: Encoding, name: str = "") -> Tensor:
        return self.graph.add(op, *inputs, dtype=encoding.dtype, quant=encoding.quant, name=name)

    def _fold(self, node: Node) -> Tensor:
        op, out = node.op, node.output
        forms = [self.forms.get(tensor, tensor) for tensor in node.inputs]
        if op == REQUANTIZE and out.dtype == np.float32 and node.inputs[0].quant is not None:
            return forms[0]
        if op == REQUANTIZE and node.inputs[0].dtype == np.float32 and out.quant is not None:
            return self._convert(forms[0], Encoding.of(out))
        if isinstance(op, Reduce) and op.kind.startswith("arg") and is_codes(forms[0].spec):
            return self._add(op, forms, Encoding.of(out))
        if out.dtype == np.float32 and node.inputs[0].dtype == np.float32:
            folded = self._on_codes(op, forms, self.wanted.get(out, FLOAT))
            if folded is not None:
                return folded
        return self._add(op, [self.exactly(tensor) for tensor in node.inputs], Encoding.of(out))

    def _on_codes(self, op: Op, forms: list[Tensor], wanted: Encoding) -> Tensor | None:
        """The float operator applied to codes where it can be; None leaves it in float."""
        x = forms[0]
        if isinstance(op, Movement):
            return self._move(op, forms, wanted)
        if isinstance(op, Conv | ConvTranspose | MatMul):
            return self._multiply(op, forms, wanted)
        if isinstance(op, Unary | Binary):
            if wanted == FLOAT and _commutes(op) and _is_exact(x, getattr(op, "parameters", ())):
                wanted = Encoding.of(x)
            return self._add(op, [self._codes_or_float(form) for form in forms], wanted)
        if isinstance(op, Pool | Reduce | Resize | Softmax) and is_codes(x.spec):
            return self._add(op, forms, Encoding.of(x) if _commutes(op) else wanted)
        return None

    def _codes_or_float(self, x: Tensor) -> Tensor:
        return x if is_codes(x.spec) else self._convert(x, FLOAT)

    def _move(self, op: Movement, forms: list[Tensor], wanted: Encoding) -> Tensor | None:
        x = forms[0]
        joins = isinstance(op, Concat) and len(set(map(Encoding.of, forms))) > 1
        if joins or (isinstance(op, Pad) and not _is_exact(x, (op.value,))):
            forms = [self._convert(form, wanted) for form in forms]
        # Per-channel scales cannot follow every movement.
        with contextlib.suppress(InvalidValueError):
            return move(self.graph, op, *forms)
        return None

    def _multiply(self, op: Op, forms: list[Tensor], wanted: Encoding) -> Tensor | None:
        x, weights, *bias = forms
        if not is_codes(x.spec):
            return None
        try:
            op.infer(x.spec, weights.spec)
        except InvalidValueError:
            return None
        if not bias:
            return self._add(op, [x, weights], wanted)
        integers = _integer_bias(bias[0], x, weights, wanted)
        if integers is not None:
            return self._add(op, [x, weights, constant(integers)], wanted)
        sums = self._add(op, [x, weights], FLOAT)
        return self._add(Binary("add"), [sums, self._convert(bias[0], FLOAT)], wanted)


def _is_exact(x: Tensor, values: tuple[float, ...]) -> bool:
    """Whether `x` holds codes, and has one for each of these values that is finite."""
    if not is_codes(x.spec):
        return False
    finite = np.array([value for value in values if np.isfinite(value)], np.float32)
    spec = x.spec.with_shape(finite.shape)
    return np.array_equal(dequantize(quantize(finite, spec), spec), finite)


def _integer_bias(bias: Tensor, x: Tensor, weights: Tensor, wanted: Encoding) -> Array | None:
    """The bias in units of the products, if it is a constant that loses nothing in those."""
    if bias.data is None:
        return None
    unit = np.float64(x.spec.scale) * np.asarray(weights.spec.scale, np.float64)
    if bias.quant is not None and np.allclose(bias.quant.scale, unit, rtol=1e-6, atol=0):
        integers = bias.centred()
    else:
        real = bias.real()
        integers = np.rint(real / unit)
        allowed = 0 if wanted.quant is None else _BIAS_ERROR * wanted.quant.scale
        close = np.abs(integers * unit - real) <= np.maximum(allowed, np.abs(real) * 2**-23)
        if not (close & (np.abs(integers) < 2**53)).all():
            return None
    return integers.astype(np.int32 if np.abs(integers).max(initial=0) < 2**31 else np.int64)
