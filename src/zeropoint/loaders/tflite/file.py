"""Parse a .tflite file into checked tensors and operators. Weights stay views of its bytes."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from zeropoint.errors import Error, ModelError
from zeropoint.loaders.limits import MAX_FOLDED_BYTES, MAX_NODES, MAX_RANK, check_limit, check_shape
from zeropoint.quant import CODE_TYPES, Array, DType, Quantization, Shape, Spec

from . import schema
from .flatbuffer import Table, view
from .sparsity import densify

#: The inputs or outputs of one operator, and other short lists.
MAX_OPERANDS = 4096

_TYPES: dict[str, DType] = {
    name: np.dtype(name)
    for name in ("float32", "float16", "int64", "int32", "int16", "int8", "uint16", "uint8", "bool")
} | {"int4": np.dtype("int8"), "complex64": np.dtype("float32"), "resource": np.dtype("uint8")}


@dataclass
class FileTensor:
    """A tensor as the file declares it."""

    #: The file's name for it, made unique.
    name: str
    file_name: str
    shape: Shape
    #: The shape with -1 for each free dimension.
    shape_signature: Shape
    #: The schema's name for its type, and the type that holds its elements here.
    kind: str
    dtype: DType
    scales: Array
    zero_points: Array
    axis: int
    variable: bool
    data: Array | None = field(default=None, repr=False)
    #: Why no operator can use this tensor.
    unsupported: str | None = None

    @property
    def stand_in(self) -> bool:
        """Whether the graph holds something else in its place, which few operators understand."""
        return self.kind in ("complex64", "resource")

    @property
    def quant(self) -> Quantization | None:
        return self.spec.quant

    @cached_property
    def spec(self) -> Spec:
        """Only 8- and 16-bit codes keep their quantization: a bias has its layer's scale."""
        scales, axis = self.scales, self.axis
        if self.dtype not in CODE_TYPES or not scales.view(np.uint32).any():
            return Spec(self.shape, self.dtype)
        if len(scales) > 1:
            # Converters give a channel of zeros the scale 0, and 1-D tensors any axis.
            scales = np.where(scales == 0, np.finfo(np.float32).smallest_subnormal, scales)
            axis = 0 if len(self.shape) == 1 else axis
        try:
            quant = Quantization(scales, self.zero_points if len(self.zero_points) else 0, axis)
            return Spec(self.shape, self.dtype, quant)
        except Error as error:
            raise ModelError(f"tensor {self.name!r}: {error}") from None


@dataclass(frozen=True)
class Operator:
    index: int
    #: The built-in name, or a custom operator's own.
    name: str
    #: Tensor indices; -1 marks an absent optional input.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: schema.Options
    custom_options: Array


@dataclass(frozen=True)
class Subgraph:
    tensors: list[FileTensor]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: list[Operator]


@dataclass(frozen=True)
class Signature:
    """A named entry point, with its own names for the tensors at its edges."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class File:
    def __init__(self, data: bytes) -> None:
        if data[4:8] != b"TFL3":
            raise ModelError("not a TFLite model: bytes 4 to 7 are not 'TFL3'")
        model = Table.root(data, schema.MODEL)
        if (version := model.number("version", "I")) != 3:
            raise ModelError(f"the file has TFLite schema version {version}, not 3")
        self._data = data
        self._parsed: dict[int, Subgraph] = {}
        self._unpacked_bytes = 0
        self._buffers = model.tables("buffers", schema.BUFFER, MAX_NODES)
        self._subgraphs = model.tables("subgraphs", schema.SUBGRAPH, MAX_OPERANDS)
        self._names = [
            _operator_name(code)
            for code in model.tables("operator_codes", schema.OPERATOR_CODE, MAX_NODES)
        ]
        self.signatures = {
            table.text("key"): Signature(
                table.number("subgraph_index", "I"),
                _aliases(table, "inputs"),
                _aliases(table, "outputs"),
            )
            for table in model.tables("signatures", schema.SIGNATURE, 256)
        }

    @property
    def subgraph_count(self) -> int:
        return len(self._subgraphs)

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._parsed:
            self._parsed[index] = self._subgraph(index)
        return self._parsed[index]

    def _subgraph(self, index: int) -> Subgraph:
        _check_indices("the file", "subgraph", [index], len(self._subgraphs))
        table = self._subgraphs[index]
        tensors, names = [], set()
        for i, tensor in enumerate(table.tables("tensors", schema.TENSOR, MAX_NODES)):
            tensors.append(self._tensor(tensor))
            while not tensors[i].name or tensors[i].name in names:
                tensors[i].name += f"#{i}"
            names.add(tensors[i].name)
        operators = [
            self._operator(i, operator, len(tensors))
            for i, operator in enumerate(table.tables("operators", schema.OPERATOR, MAX_NODES))
        ]
        inputs, outputs = (table.integers(edge, MAX_OPERANDS) for edge in ("inputs", "outputs"))
        _check_indices("the model's inputs and outputs", "tensor", inputs + outputs, len(tensors))
        if len(set(inputs)) < len(inputs):
            raise ModelError(f"the model's inputs {inputs} name one tensor twice")
        for key, signature in self.signatures.items():
            if signature.subgraph == index and not (
                set(signature.inputs.values()) <= set(inputs)
                and set(signature.outputs.values()) <= set(outputs)
            ):
                raise ModelError(f"signature {key!r} names a tensor that is no input or output")
        return Subgraph(tensors, inputs, outputs, operators)

    def _tensor(self, table: Table) -> FileTensor:
        name, shape = table.text("name"), table.integers("shape", MAX_RANK)
        check_shape(name, shape)
        signature = table.integers("shape_signature", MAX_RANK)
        kind = _enumerated(schema.TENSOR_TYPES, table.number("type", "b"), "type")
        quant = table.table("quantization", schema.QUANTIZATION)
        tensor = FileTensor(
            name,
            name,
            shape,
            signature if len(signature) == len(shape) else shape,
            kind,
            _TYPES.get(kind, np.dtype("uint8")),
            quant.array("scale", "f") if quant else np.empty(0, np.float32),
            quant.array("zero_point", "q") if quant else np.empty(0, np.int64),
            quant.number("quantized_dimension", "i") if quant else 0,
            table.number("is_variable", "?", False),
        )
        content = self._buffer(name, table.number("buffer", "I"))
        sparsity = table.table("sparsity", schema.SPARSITY)
        packed = len(content) > 0 and sparsity is None
        if kind not in _TYPES or (tensor.stand_in if packed else kind == "int4"):
            tensor.unsupported = f"has the type {kind}"
        elif table.number("external_buffer", "I"):
            tensor.unsupported = "is stored in another file"
        elif quant and quant.number("details_type", "B"):
            tensor.unsupported = "has blockwise or custom quantization"
        elif sparsity is not None:
            tensor.data = self._densified(tensor, sparsity, content)
        elif packed:
            tensor.data = _elements(tensor, content)
        return tensor

    def _densified(self, tensor: FileTensor, sparsity: Table, content: Array) -> Array:
        # Each element may need an int64 for its place.
        self._unpacked_bytes += 8 * math.prod(tensor.shape)
        check_limit("bytes of sparse weights to unpack", self._unpacked_bytes, MAX_FOLDED_BYTES)
        values = content[: len(content) - len(content) % tensor.dtype.itemsize].view(tensor.dtype)
        try:
            return densify(sparsity, values, tensor.shape)
        except ModelError as error:
            raise ModelError(f"sparse tensor {tensor.name!r}: {error}") from None

    def _buffer(self, name: str, index: int) -> Array:
        if index == 0:
            return np.empty(0, np.uint8)
        _check_indices(f"tensor {name!r}", "buffer", [index], len(self._buffers))
        buffer = self._buffers[index]
        # Large files keep their buffers after the flatbuffer; 1 is a placeholder.
        if (offset := buffer.number("offset", "Q")) > 1:
            return view(self._data, offset, buffer.number("size", "Q"), "B")
        return buffer.array("data", "B")

    def _operator(self, index: int, table: Table, tensors: int) -> Operator:
        code = table.number("opcode_index", "I")
        _check_indices(f"node {index}", "operator code", [code], len(self._names))
        inputs, outputs, intermediates = (
            table.integers(role, MAX_OPERANDS) for role in ("inputs", "outputs", "intermediates")
        )
        present = tuple(i for i in inputs if i != -1) + outputs + intermediates
        _check_indices(f"node {index}", "tensor", present, tensors)
        return Operator(
            index,
            self._names[code],
            inputs,
            outputs,
            intermediates,
            _options(table),
            table.array("custom_options", "B"),
        )


def _check_indices(owner: str, what: str, indices: list[int] | tuple[int, ...], count: int) -> None:
    for index in indices:
        if not 0 <= index < count:
            raise ModelError(f"{owner}: there is no {what} {index}; the file has {count}")


def _enumerated(names: tuple[str, ...], value: int, what: str) -> str:
    return names[value] if 0 <= value < len(names) else f"{what} {value}"


def _operator_name(table: Table) -> str:
    code = max(table.number("builtin_code", "i"), table.number("deprecated_builtin_code", "b"))
    name = _enumerated(schema.OPERATORS, code, "built-in operator")
    if name != "CUSTOM":
        return name
    custom = table.text("custom_code")
    # A custom operator must not pass for a built-in one, nor put control codes into messages.
    return custom if custom.isidentifier() and custom not in schema.OPERATORS else repr(custom)


def _aliases(signature: Table, edge: str) -> dict[str, int]:
    entries = signature.tables(edge, schema.TENSOR_MAP, MAX_OPERANDS)
    return {entry.text("name"): entry.number("tensor_index", "I") for entry in entries}


def _options(operator: Table) -> schema.Options:
    second = operator.has("options2")
    union, field = (schema.OPTIONS2, "options2") if second else (schema.OPTIONS, "options")
    kinds = union.get(operator.number(f"{field}_type", "B"), {})
    options = schema.Options()
    if table := operator.table(field, tuple(kinds)):
        for name, kind in kinds.items():
            if not table.has(name):
                continue
            if kind == "list":
                options[name] = table.integers(name, MAX_RANK)
            elif kind == "text":
                options[name] = table.text(name)
            else:
                options[name] = kind == "present" or table.number(name, kind)
    return options


def _elements(tensor: FileTensor, content: Array) -> Array:
    kind, count = tensor.kind, math.prod(tensor.shape)
    needed = (count + 1) // 2 if kind == "int4" else count * tensor.dtype.itemsize
    if len(content) < needed:
        raise ModelError(
            f"tensor {tensor.name!r} of {kind} {tensor.shape} needs {needed:,} bytes, "
            f"but its buffer has {len(content):,}"
        )
    content = content[:needed]
    if kind == "int4":
        pairs = content.view(np.int8)
        content = np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).reshape(-1)[:count]
    elif kind == "bool":
        content = content != 0
    return content.view(tensor.dtype).reshape(tensor.shape)
