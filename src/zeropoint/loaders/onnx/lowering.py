"""The table of ONNX operators, and how a node's inputs and attributes reach a lowering.

A lowering is a function whose signature describes the operator. After the builder come the
node's inputs in order, and then its attributes as keywords. Each annotation says what the value
must be, so every lowering receives checked values:

- `Tensor`, `Codes` and `Parameter` are tensors of the graph.
- `Array`, `Ints`, `Floats`, `int`, `float` and `str` are known at compile time. Where later
  opsets turned an attribute into an input, either one fills the parameter of that name.
- `Literal` lists the supported values of an attribute.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import numpy as np

from zeropoint.errors import ModelError
from zeropoint.ir import Tensor, constant
from zeropoint.loaders.limits import MAX_NODES
from zeropoint.quant import Array

from .builder import Builder, refuse, require
from .parsing import FileNode
from .tensors import TYPES, type_name

#: A tensor that keeps its quantization, whereas a `Tensor` holds plain numbers.
Codes: TypeAlias = Annotated[Tensor, "codes"]
#: A weight, scale or zero point: made a constant if it comes from the graph's inputs.
Parameter: TypeAlias = Annotated[Tensor, "parameter"]
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]

#: How an operator's results depend on its inputs. Through "light" operators a graph input may
#: still reach a place that needs a constant; of a "shape" operator's input only the shape counts.
Role = Literal["heavy", "light", "shape"]

Function = TypeVar("Function", bound=Callable[..., Tensor | Sequence[Tensor]])

#: Constants of these types are only ever widened, by DequantizeLinear.
NARROW_TYPES = {"int4": np.int8, "uint4": np.uint8, "int2": np.int8, "uint2": np.uint8}


@dataclass(frozen=True)
class Slot:
    """An input or attribute of an operator."""

    name: str
    kind: Any
    required: bool = False
    #: Whether the function needs None for it when it is absent.
    nullable: bool = False

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> "Slot":
        kind, needed = parameter.annotation, parameter.default is parameter.empty
        if get_origin(kind) not in (Union, UnionType):
            return cls(parameter.name, kind, required=needed)
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
        return cls(parameter.name, kind, nullable=True)

    @property
    def is_tensor(self) -> bool:
        return self.kind in (Tensor, Codes, Parameter)

    @property
    def choices(self) -> tuple[Any, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def from_tensor(self, graph: Builder, x: Tensor, narrow: bool) -> Any:
        if x.dtype not in TYPES and not (narrow and x.dtype.name in NARROW_TYPES):
            refuse(f"{type_name(x.dtype)} is not supported")
        if self.kind in (Codes, Parameter) and not x.spec.per_channel:
            return x
        if self.is_tensor:
            return graph.label(x, None)
        if not graph.is_constant(x):
            refuse(f"its input {self.name} is computed at run time, but must be a constant")
        values = graph.value(x)
        if self.kind == Array:
            return values
        require(values.size <= MAX_NODES, f"{self.name} has {values.size:,} values")
        numbers = tuple(values.ravel().tolist())
        single = self.kind in (int, float) and len(numbers) == 1
        return self.from_attribute(numbers[0] if single else numbers)

    def from_attribute(self, value: Any) -> Any:
        if self.is_tensor and isinstance(value, float):
            return constant(np.float32(value))
        if self.kind in (Ints, Floats):
            element = int | float if self.kind == Floats else int
            valid = isinstance(value, tuple) and all(isinstance(v, element) for v in value)
        elif self.kind == Array:
            valid = isinstance(value, np.ndarray)
        elif self.choices:
            valid = isinstance(value, type(self.choices[0]))
        else:
            valid = not self.is_tensor and isinstance(
                value, int | float if self.kind is float else self.kind
            )
        if not valid:
            raise ModelError(f"{self.name} has the wrong type: {value!r:.60}")
        return value


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Tensor | Sequence[Tensor]]
    role: Role
    #: What the documentation says besides the supported attribute values.
    note: str
    #: Whether constants of `NARROW_TYPES` are accepted.
    narrow: bool

    @functools.cached_property
    def _signature(self) -> list[tuple[inspect.Parameter, Slot]]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return [(parameter, Slot.of(parameter)) for parameter in parameters]

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        """By name: the inputs, but for any number of further ones, and the attributes."""
        slots: dict[str, Slot] = {}
        for parameter, slot in self._signature:
            if parameter.kind == parameter.VAR_KEYWORD:
                (unpacked,) = get_args(slot.kind)
                kinds = unpacked.__annotations__.items()
                slots |= {name: Slot(name, kind) for name, kind in kinds}
            elif parameter.kind != parameter.VAR_POSITIONAL:
                slots[slot.name] = slot
        return slots

    @functools.cached_property
    def _inputs(self) -> list[Slot]:
        return [slot for p, slot in self._signature if p.kind == p.POSITIONAL_OR_KEYWORD]

    @functools.cached_property
    def _rest(self) -> Slot | None:
        return next((slot for p, slot in self._signature if p.kind == p.VAR_POSITIONAL), None)

    def input_slots(self, node: FileNode) -> Iterator[tuple[Slot, str]]:
        """Each input that the node has, with its slot."""
        for position, name in enumerate(node.inputs):
            slot = self._inputs[position] if position < len(self._inputs) else self._rest
            if name:
                if slot is None:
                    raise ModelError(f"{node} has {len(node.inputs)} inputs, which is too many")
                yield slot, name

    def objections(self, node: FileNode) -> Iterator[str]:
        """What is not supported about the node's attributes."""
        for name, value in node.attributes.items():
            if name not in self.slots:
                yield f"the attribute {name!r} is not supported"
                continue
            choices = self.slots[name].choices
            if choices and isinstance(value, int | str) and value not in choices:
                yield f"{name}={value!r} is not supported, only {', '.join(map(repr, choices))}"

    def __call__(
        self, graph: Builder, node: FileNode, known: dict[str, Tensor]
    ) -> Sequence[Tensor]:
        given = {
            name: self.slots[name].from_attribute(value) for name, value in node.attributes.items()
        }
        rest = []
        for slot, name in self.input_slots(node):
            value = slot.from_tensor(graph, known[name], self.narrow)
            if slot is self._rest:
                rest.append(value)
            else:
                given[slot.name] = value
        for name, slot in self.slots.items():
            if slot.required and name not in given:
                raise ModelError(f"{name} is missing")
            if slot.nullable:
                given.setdefault(name, None)
        if self._rest is not None:
            require(rest and all(node.inputs), "an input is missing")
            rest = [*(given.pop(slot.name) for slot in self._inputs), *rest]
        results = self.function(graph, *rest, **given)
        return [results] if isinstance(results, Tensor) else results


#: By operator, as in `FileNode.kind`. Importing the `operators` package fills it.
LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *kinds: str, role: Role = "heavy", note: str = "", narrow: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(function, role, note, narrow)))
        return function

    return register
