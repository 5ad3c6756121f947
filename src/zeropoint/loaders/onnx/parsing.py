"""Read an ONNX file into plain values, and check its structure."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from zeropoint.errors import ModelError, UnsupportedError
from zeropoint.loaders.limits import MAX_NODES, check_limit, check_shape
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Array

from .schema import messages
from .tensors import TYPES, Folder, TensorReader, element_type, type_name

#: A later opset may change what an operator means.
NEWEST_OPSET = 29


@dataclass(frozen=True)
class FileNode:
    """An absent optional input or output has an empty name."""

    #: The operator, after its domain unless that is the default: "com.microsoft.QGemm".
    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        kind = self.kind if self.kind.isprintable() else repr(self.kind)
        return f"{kind} {self.name or next(iter(self.outputs), '')!r}"


@dataclass(frozen=True)
class Metadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class File:
    opset: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    constants: dict[str, Array]
    #: The nodes that the outputs need, in an order in which they can run.
    nodes: list[FileNode]
    #: For each input and output, the names of its axes; only free ones have any.
    axis_names: dict[str, tuple[str, ...]]
    metadata: Metadata


def parse(data: bytes, folder: Folder) -> File:
    try:
        model = messages.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"the ONNX file is truncated or damaged: {error}") from error
    graph = model.graph
    check_limit("nodes", len(graph.node), MAX_NODES)
    check_limit("tensors", len(graph.initializer) + len(graph.input) + len(graph.output), MAX_NODES)
    if not graph.output:
        raise ModelError("the ONNX file is truncated or damaged: its graph has no outputs")
    opsets = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not model.opset_import:
        raise ModelError("the ONNX file is truncated or damaged: it names no opset")
    if graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported")

    reader = TensorReader(folder)
    constants = {_text(proto.name): reader.read(proto) for proto in graph.initializer}
    # Old files list their initializers among the inputs.
    inputs = tuple(_input(value) for value in graph.input if value.name not in constants)
    outputs = tuple(map(_info, graph.output))
    nodes = [_node(proto, reader) for proto in graph.node]
    given = [*(proto.name for proto in graph.initializer), *(info.name for info in inputs)]
    nodes = _schedule(nodes, given, [info.name for info in outputs])
    axis_names = {
        value.name: tuple(size.dim_param for size in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.output)
    }
    opset = max(opsets, default=NEWEST_OPSET)
    return File(opset, inputs, outputs, constants, nodes, axis_names, _metadata(model))


def _metadata(model: messages.ModelProto) -> Metadata:
    return Metadata(
        model.producer_name,
        model.graph.name,
        model.graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version,
        {entry.key: entry.value for entry in model.metadata_props},
    )


def _text(value: str | bytes) -> str:
    """Protobuf hands over a string field as bytes if it is not UTF-8."""
    if isinstance(value, bytes):
        raise ModelError(f"the ONNX file is damaged: the name {value[:60]!r} is not UTF-8")
    return value


def _info(value: messages.ValueInfoProto) -> TensorInfo:
    name, kind = _text(value.name), value.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"{name!r} has a {kind.replace('_', ' ')}, but must be a tensor")
    declared = value.type.tensor_type
    # Some converters write a free dimension as -1.
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else None
        for size in declared.shape.dim
    )
    check_shape(name, [size or 0 for size in shape])
    return TensorInfo(
        name, shape, element_type(declared.elem_type or messages.TensorProto.FLOAT), None
    )


def _input(value: messages.ValueInfoProto) -> TensorInfo:
    info = _info(value)
    if not value.type.tensor_type.elem_type:
        raise ModelError(f"input {info.name!r} has no element type")
    if info.dtype not in TYPES:
        raise UnsupportedError(f"input {info.name!r}: {type_name(info.dtype)} is not supported")
    if not value.type.tensor_type.HasField("shape"):
        raise UnsupportedError(f"input {info.name!r} must declare its number of axes")
    return info


def _node(proto: messages.NodeProto, reader: TensorReader) -> FileNode:
    kind = _text(proto.op_type)
    if proto.domain not in ("", "ai.onnx"):
        kind = f"{_text(proto.domain)}.{kind}"
    attributes = {_text(entry.name): _attribute(entry, reader) for entry in proto.attribute}
    inputs, outputs = (tuple(map(_text, names)) for names in (proto.input, proto.output))
    return FileNode(kind, _text(proto.name), inputs, outputs, attributes)


def _attribute(proto: messages.AttributeProto, reader: TensorReader) -> Any:
    """None stands for the kinds that no supported operator has, such as subgraphs."""
    match proto.type:
        case proto.INT:
            return proto.i
        case proto.FLOAT:
            return proto.f
        case proto.STRING:
            return proto.s.decode(errors="replace")
        case proto.INTS:
            return tuple(proto.ints)
        case proto.FLOATS:
            return tuple(proto.floats)
        case proto.TENSOR:
            return reader.read(proto.t)
    return None


def _schedule(nodes: list[FileNode], given: list[str], wanted: list[str]) -> list[FileNode]:
    """The nodes that `wanted` needs, in the file's order as far as that can run."""
    producers: dict[str, int | None] = {}
    written: Iterable[tuple[str, int | None]] = (
        *((name, None) for name in given),
        *((name, index) for index, node in enumerate(nodes) for name in node.outputs if name),
    )
    for name, producer in written:
        if producers.setdefault(name, producer) != producer:
            raise ModelError(f"tensor {name!r} is given a value twice")

    def sources(names: Iterable[str], reader: object) -> set[int]:
        for name in names:
            if name not in producers:
                raise ModelError(f"{reader} reads {name!r}, which nothing writes")
        return {index for name in names if (index := producers[name]) is not None}

    waits_for: dict[int, set[int]] = {}
    readers = defaultdict(list)
    unvisited = sources(wanted, "the graph's output")
    while unvisited:
        index = unvisited.pop()
        waits_for[index] = sources([name for name in nodes[index].inputs if name], nodes[index])
        for source in waits_for[index]:
            readers[source].append(index)
            if source not in waits_for:
                unvisited.add(source)

    order = []
    ready = sorted(index for index, others in waits_for.items() if not others)
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            waits_for[reader].remove(index)
            if not waits_for[reader]:
                heapq.heappush(ready, reader)
    if stuck := [index for index, others in waits_for.items() if others]:
        raise ModelError(f"the graph has a cycle, so {nodes[min(stuck)]} can never run")
    return order
