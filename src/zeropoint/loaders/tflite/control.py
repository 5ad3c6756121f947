"""Variables and control flow. Called subgraphs are copied into the caller's graph."""

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders import limits

from .layer import Layer, converter
from .logic import select


def _key(layer: Layer) -> bytes:
    handle = layer.input()
    if layer.declared_input(0).kind != "resource" or handle.data is None:
        layer.unsupported("its variable must be known before the model runs")
    return handle.data.tobytes()


@converter("VAR_HANDLE", also="resource")
def _handle(layer: Layer) -> Tensor:
    """A handle is the variable's name, as a constant."""
    name = f"{layer.options['container'] or ''}/{layer.options['shared_name'] or ''}"
    return constant(np.frombuffer(name.encode(), np.uint8))


@converter("READ_VARIABLE", also="resource")
def _read(layer: Layer) -> Tensor:
    limits.check_limit("bytes in one variable", layer.out.nbytes, limits.MAX_FOLDED_BYTES)
    return layer.builder.states.read(_key(layer), layer.out, layer.declared_input(0).name)


@converter("ASSIGN_VARIABLE", also="resource")
def _assign(layer: Layer) -> list[Tensor]:
    key, value = _key(layer), layer.input(1)
    before = layer.builder.states.values.get(key)
    layer.stores[key] = value if before is None else layer.relabel(value, before.spec)
    return []


@converter("CALL_ONCE", note="It may only give variables their first values.")
def _call_once(layer: Layer) -> list[Tensor]:
    layer.builder.call(layer.options["subgraph"], [])
    layer.builder.states.settle()
    return []


@converter("STABLEHLO_COMPOSITE", note="Runs the decomposition that the file holds.")
def _composite(layer: Layer) -> list[Tensor]:
    return layer.builder.call(layer.options["subgraph"], layer.inputs())


def _known(layer: Layer, condition: Tensor) -> bool | None:
    if condition.dtype != bool or condition.spec.size != 1:
        layer.invalid(f"the condition must be one bool, got {condition.spec}")
    return None if condition.data is None else bool(condition.data.item())


@converter(
    "IF",
    also="resource",
    note="If the data decide, both branches run; they must give equal shapes, and write no state.",
)
def _if(layer: Layer) -> list[Tensor]:
    builder, (condition, *arguments) = layer.builder, layer.inputs()
    if (known := _known(layer, condition)) is not None:
        return builder.call(layer.options["then" if known else "else"], arguments)
    writes = builder.states.writes
    yes, no = (builder.call(layer.options[branch], arguments) for branch in ("then", "else"))
    if builder.states.writes != writes:
        layer.unsupported("a branch writes a variable")
    if [x.shape for x in yes] != [x.shape for x in no]:
        layer.unsupported("its branches give different shapes")
    condition = layer.reshape(condition, ())
    return [select(layer, condition, a, b, a.spec) for a, b in zip(yes, no, strict=True)]


@converter("WHILE", also="resource", note="Unrolled, so the data must not decide when it ends.")
def _while(layer: Layer) -> list[Tensor]:
    values = layer.inputs()
    while True:
        results = layer.builder.call(layer.options["condition"], values)
        if len(results) != 1:
            layer.invalid(f"its condition gives {len(results)} results")
        if (known := _known(layer, results[0])) is None:
            layer.unsupported("the number of rounds must be known before the model runs")
        if not known:
            return values
        values = layer.builder.call(layer.options["body"], values)
