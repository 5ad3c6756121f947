"""Turn each elementwise subgraph with one 8-bit source into a table, a clamp or nothing at all.

A table is the subgraph's own reference, evaluated on every code, so it keeps every rounding on
the way. 16-bit sources are treated alike where a one-input function needs a table anyway.
"""

import functools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from zeropoint.ir import Graph, Node, Op, Tensor, evaluate
from zeropoint.ops.elementwise import (
    Clamp,
    Elementwise,
    Lookup,
    Unary,
    every_code,
    is_codes,
    is_flip,
)
from zeropoint.quant import CODE_TYPES, Array, DType, Quantization, Spec, code_range

from .channels import expose_channels

_REQUANTIZE = Unary("requantize")


def make_tables(graph: Graph, specialised: bool) -> Graph:
    graph = expose_channels(graph)
    #: For each tensor that is a function of a single tensor of codes: the earliest such tensor.
    roots: dict[Tensor, Tensor] = {}
    #: The tensors that something other than a table reads, so that they exist in any case.
    stored = set(graph.outputs)
    for node in graph.nodes:
        root = _root(node, roots)
        if root is None:
            stored.update(node.inputs)
        else:
            roots[node.output] = root

    producers, needed = graph.producers(), set(graph.outputs)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        out = node.output
        if out not in needed:
            continue
        replacement = [node]
        if out in roots and _holds_codes(out):
            stops = {t for t in stored if roots.get(t) is roots[out] and _holds_codes(t)}
            sources, members = _subgraph(node, producers, {roots[out], *stops})
            if len(sources) > 1:
                sources, members = _subgraph(node, producers, {roots[out]})
            if sources[0].dtype.itemsize == 1 or any(map(_needs_table, members)):
                replacement = _replace(sources[0], members, specialised)
        nodes += reversed(replacement)
        needed.update(replacement[0].inputs)
    result = Graph(list(graph.inputs), list(graph.outputs), nodes[::-1])
    return (
        result.rewrite(functools.partial(_drop_identity, graph.outputs)) if specialised else result
    )


def _holds_codes(tensor: Tensor) -> bool:
    return tensor.dtype in CODE_TYPES and not tensor.spec.per_channel


def _needs_table(node: Node) -> bool:
    """One-input functions between codes are defined in float64, and have no other kernel."""
    tensors = *node.inputs, node.output
    return isinstance(node.op, Unary) and all(is_codes(tensor.spec) for tensor in tensors)


def _root(node: Node, roots: dict[Tensor, Tensor]) -> Tensor | None:
    """The one tensor of codes that the node's result is an elementwise function of, if any."""
    if not isinstance(node.op, Elementwise) or node.output.spec.per_channel:
        return None
    variables = [tensor for tensor in node.inputs if tensor.data is None]
    found = {roots.get(tensor, tensor) for tensor in variables}
    if len(found) != 1 or any(t.spec.size != 1 for t in node.inputs if t.data is not None):
        return None
    (root,) = found
    if not _holds_codes(root) or root.shape != node.output.shape:
        return None
    if root.dtype.itemsize == 2 and root.quant is None:
        return None
    return root


def _subgraph(
    last: Node, producers: dict[Tensor, Node], stops: Container[Tensor]
) -> tuple[list[Tensor], list[Node]]:
    """The stops that `last` depends on, and the nodes between in an order in which they run."""
    sources: dict[Tensor, None] = {}
    members: dict[Node, None] = {}
    waiting = [last]
    while waiting:
        variables = [tensor for tensor in waiting[-1].inputs if tensor.data is None]
        sources.update((tensor, None) for tensor in variables if tensor in stops)
        missing = [producers[t] for t in variables if t not in stops]
        missing = [node for node in missing if node not in members]
        if missing:
            waiting += missing
        else:
            members[waiting.pop()] = None
    return list(sources), list(members)


def _replace(source: Tensor, members: Sequence[Node], specialised: bool) -> list[Node]:
    """The cheapest nodes that compute the last member's output from the source."""
    out = members[-1].output
    table = _tabulate(source, members)
    names = [name for node in members for name in node.op.names]
    origins = tuple([name for name in names if name != _REQUANTIZE.name] or names[:1])
    # Unspecialised code must not depend on what a table happens to hold.
    clips = all(
        isinstance(node.op, Unary)
        and node.op.function in ("clip", "requantize")
        and node.output.spec == source.spec
        for node in members
    )
    flips = specialised and is_flip(source.spec, out.spec)
    if flips or ((specialised or clips) and out.dtype == source.dtype):
        codes = (table.view(np.uint8) ^ 128).view(source.dtype) if flips else table
        bounds = int(codes.min()), int(codes.max())
        if np.array_equal(codes, np.clip(every_code(source.dtype), *bounds)):
            clamped = Tensor(source.spec) if flips else out
            clamp = Node(Clamp(*bounds, origins), (source,), clamped)
            return [clamp, Node(_REQUANTIZE, (clamped,), out)] if flips else [clamp]
    return [Node(Lookup(table.tobytes(), origins), (source,), out)]


def _drop_identity(outputs: Container[Tensor], graph: Graph, node: Node) -> Tensor | None:
    op, out = node.op, node.output
    if out in outputs and node.inputs[0] in graph.inputs:
        return None  # A copy is needed anyway, and this one keeps the operator's name.
    if isinstance(op, Clamp) and (op.lowest, op.highest) == code_range(out.dtype):
        return node.inputs[0] if node.inputs[0].spec == out.spec else None
    return None


class _Type(NamedTuple):
    """A tensor as far as a table depends on it."""

    dtype: DType
    quant: Quantization | None
    #: The bytes of a constant's one element.
    content: bytes | None = None


#: An operator, its result, and its inputs: constants, or the numbers of earlier results.
_Instruction = tuple[Op, _Type, tuple[_Type | int, ...]]


def _tabulate(source: Tensor, members: Sequence[Node]) -> Array:
    numbers = {source: 0} | {node.output: i + 1 for i, node in enumerate(members)}

    def operand(tensor: Tensor) -> _Type | int:
        if tensor.data is None:
            return numbers[tensor]
        return _Type(tensor.dtype, tensor.quant, tensor.data.tobytes())

    program = tuple(
        (node.op, _Type(node.output.dtype, node.output.quant), tuple(map(operand, node.inputs)))
        for node in members
    )
    return _evaluate(_Type(source.dtype, source.quant), program)


@functools.lru_cache(maxsize=256)
def _evaluate(source: _Type, program: tuple[_Instruction, ...]) -> Array:
    codes = every_code(source.dtype)

    def tensor(kind: _Type) -> Tensor:
        data = None if kind.content is None else np.frombuffer(kind.content, kind.dtype)
        return Tensor(Spec(codes.shape if data is None else (1,), *kind[:2]), data=data)

    results, nodes = [tensor(source)], []
    for op, kind, operands in program:
        inputs = tuple(results[i] if isinstance(i, int) else tensor(i) for i in operands)
        results.append(tensor(kind))
        nodes.append(Node(op, inputs, results[-1]))
    return evaluate(Graph(results[:1], results[-1:], nodes), [codes])[0]
