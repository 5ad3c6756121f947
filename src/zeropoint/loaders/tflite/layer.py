"""One operator of a file, as its converter sees it, and the table of converters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, TypeAlias

import numpy as np

from zeropoint.errors import InvalidValueError, UnsupportedError
from zeropoint.ir import Graph, Op, Tensor
from zeropoint.ops.elementwise import Cast, Unary, is_codes, is_integer
from zeropoint.ops.movement import reshape, take_slices
from zeropoint.ops.window import NO_PADDING, Padding, Pair, same_padding
from zeropoint.quant import Shape, Spec

from .file import MAX_OPERANDS, FileTensor, Operator
from .states import States


class Builder(ABC):
    """What the layers of one network share."""

    arithmetic: str
    states: States
    #: The batch of the model's inputs, if the file declares 1 for them. Otherwise 1.
    batch: int = 1
    #: The floats whose last bits depend on the order of a sum.
    summed: set[Tensor]

    @abstractmethod
    def call(self, index: int, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Add a subgraph's nodes to the network. The arguments must be in it already."""


class Layer:
    """A converter reads its operands from here, and adds nodes to `graph`."""

    def __init__(
        self,
        operator: Operator,
        inputs: Sequence[Tensor | None],
        declared: Sequence[FileTensor],
        builder: Builder,
    ) -> None:
        self.operator = operator
        self.options = operator.options
        self.builder = builder
        self.arithmetic = builder.arithmetic
        self.graph = Graph()
        self.declared = declared
        #: The next value of each stateful input, by its position.
        self.updates: dict[int, Tensor] = {}
        #: The next value of each variable that it assigns, by its key.
        self.stores: dict[Hashable, Tensor] = {}
        self._inputs = inputs

    def invalid(self, problem: str) -> NoReturn:
        raise InvalidValueError(problem)

    def unsupported(self, reason: str) -> NoReturn:
        raise UnsupportedError(reason)

    # Operands.

    def optional(self, position: int) -> Tensor | None:
        return self._inputs[position] if position < len(self._inputs) else None

    def input(self, position: int = 0) -> Tensor:
        return self.optional(position) or self.invalid(f"input {position} is missing")

    def inputs(self) -> list[Tensor]:
        return [self.input(position) for position in range(max(len(self._inputs), 1))]

    def declared_input(self, position: int) -> FileTensor:
        self.input(position)
        return self.declared[self.operator.inputs[position]]

    @property
    def complex(self) -> bool:
        """Whether the first input is complex, and so has a last axis that the file does not."""
        return self.declared_input(0).kind == "complex64"

    def batch(self, position: int = 0) -> int:
        """The input's batch, if the file was written for a batch of 1 and only that has changed.

        Converters then write a 1 wherever they mean the batch. Otherwise this is 1.
        """
        shape, declared = self.input(position).shape, self.declared_input(position).shape
        batch = self.builder.batch
        return batch if declared[:1] == (1,) and shape == (batch, *declared[1:]) else 1

    def operand(self, position: int = 0, *, integers: bool = False) -> Tensor:
        """An input of the output's type: float32, codes or, if allowed, plain integers."""
        x, out = self.input(position), self.out
        if x.dtype != out.dtype or (x.quant is None) != (out.quant is None):
            self.unsupported(f"it takes {describe(x.spec)} to {describe(out)}")
        if not (is_codes(x.spec) or x.dtype == np.float32 or (integers and is_integer(x.spec))):
            self.unsupported(f"it is not defined on {describe(x.spec)}")
        return x

    def integers(self, position: int, count: int | None = None) -> list[int]:
        """The values of an input that shapes the graph."""
        x = self.input(position)
        if not is_index(x.spec):
            self.invalid(f"input {position} must hold int32 or int64, got {x.dtype}")
        if x.spec.size > MAX_OPERANDS or count not in (None, x.spec.size):
            self.invalid(f"input {position} has the wrong number of values, {x.spec.size}")
        if x.data is None:
            self.unsupported(f"input {position} ({x.name!r}) must be known before the model runs")
        values: list[int] = x.data.reshape(-1).tolist()
        return values

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            self.invalid(f"there is no axis {axis} among {rank}")
        return axis % rank

    def axes(self, position: int, x: Tensor) -> tuple[int, ...]:
        """The axes of `x` that an input names, each once and in order."""
        named = self.integers(position) if x.shape else ()
        return tuple(sorted({self.axis(axis, len(x.shape)) for axis in named}))

    def starts(self, position: int, x: Tensor, sizes: Shape) -> Iterator[tuple[int, Tensor]]:
        """Where a block of `x` begins, moved to lie inside, for each axis that it does not fill."""
        starts = self.input(position)
        if not (
            is_index(starts.spec)
            and starts.shape == (len(sizes),) == (len(x.shape),)
            and all(0 < size <= whole for size, whole in zip(sizes, x.shape, strict=True))
        ):
            self.invalid(f"cannot place a block of {sizes} in shape {x.shape} by {starts.spec}")
        for axis, (size, whole) in enumerate(zip(sizes, x.shape, strict=True)):
            if size < whole:
                start = take_slices(self.graph, starts, [slice(axis, axis + 1)])
                yield axis, self.graph.add(Unary("clip", (0, whole - size)), start)

    def image(self, x: Tensor) -> Tensor:
        if len(x.shape) != 4:
            self.invalid(f"{x.name!r} must have 4 axes, got shape {x.shape}")
        return x

    def pair(self, option: str) -> Pair:
        """A positive option along height and width."""
        pair = self.options[f"{option}_h"], self.options[f"{option}_w"]
        if min(pair) < 1:
            self.invalid(f"{option} {pair} must be positive")
        return pair

    def padding(self, size: Sequence[int], window: Sequence[int]) -> Padding:
        if self.options["padding"] not in (0, 1):
            self.invalid(f"padding {self.options['padding']} is neither SAME nor VALID")
        if self.options["padding"]:
            return NO_PADDING
        return same_padding(
            (size[0], size[1]), (window[0], window[1]), self.pair("stride"), self.pair("dilation")
        )

    # Results.

    @cached_property
    def out(self) -> Spec:
        """The first output as the file declares it. Its real shape follows from the inputs."""
        if not self.operator.outputs:
            self.invalid("it has no output")
        out = self.declared[self.operator.outputs[0]].spec
        if out.per_channel:
            self.unsupported("its output is quantized per channel")
        return out

    @property
    def exact(self) -> bool:
        """Whether the output is codes that must equal those of another runtime."""
        return self.arithmetic != "default" and self.out.quant is not None

    @property
    def micro(self) -> bool:
        return self.arithmetic == "tflite-micro"

    def no_rule(self, case: str = "") -> NoReturn:
        self.unsupported(
            f"arithmetic={self.arithmetic!r} has no rule for it on {case or describe(self.out)}"
        )

    def add(self, op: Op, *inputs: Tensor) -> Tensor:
        """Add a node with the output's type and quantization."""
        return self.graph.add(op, *inputs, dtype=self.out.dtype, quant=self.out.quant)

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        return reshape(self.graph, x, shape)

    def real(self, x: Tensor) -> Tensor:
        """Codes as float32; anything else as it is."""
        return self.graph.add(Unary("requantize"), x, dtype=np.float32) if x.quant else x

    def relabel(self, x: Tensor, like: Spec) -> Tensor:
        """Give codes that are only moved the quantization that the file declares for them.

        LiteRT copies the codes whatever they mean; the default arithmetic keeps their values.
        """
        if (x.dtype, x.quant) == (like.dtype, like.quant):
            return x
        if x.dtype != like.dtype or x.spec.per_channel or like.per_channel:
            self.unsupported(f"it takes {describe(x.spec)} to {describe(like)}")
        keep_values = x.quant and like.quant and self.arithmetic == "default"
        op = Unary("requantize") if keep_values else Cast()
        return self.graph.add(op, x, dtype=like.dtype, quant=like.quant)


def is_index(spec: Spec) -> bool:
    return spec.dtype in (np.int32, np.int64)


def describe(spec: Spec) -> str:
    if spec.per_channel:
        return f"per-channel {spec.dtype}"
    return f"quantized {spec.dtype}" if spec.quant else f"plain {spec.dtype}"


Convert: TypeAlias = Callable[[Layer], Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Converter:
    convert: Convert
    #: What a user should know about the operator's support, for the manual.
    note: str = ""
    #: A type that the graph only has a stand-in for, and that this converter understands.
    also: str = ""


#: The supported operators, by their names in the schema.
CONVERTERS: dict[str, Converter] = {}


def converter(*names: str, note: str = "", also: str = "") -> Callable[[Convert], Convert]:
    def register(convert: Convert) -> Convert:
        CONVERTERS.update(dict.fromkeys(names, Converter(convert, note, also)))
        return convert

    return register
