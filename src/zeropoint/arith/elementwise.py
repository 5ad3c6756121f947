"""Elementwise operators as stages: functions from vectors to a vector."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Node
from zeropoint.lang import Arguments, Builder, Pointer, Value, f32, i32, u8
from zeropoint.ops.elementwise import Binary, Clamp, Lookup, Unary
from zeropoint.quant import DType, Rescaling, Spec

from .rescale import Encoder, Rescaler, prepare


class Stage(ABC):
    """One elementwise node, as a frozen dataclass that a kernel can hold."""

    @abstractmethod
    def __call__(self, k: Builder, *inputs: Value) -> Value:
        """The node's result. The inputs have equal lanes, any number of them."""


@dataclass(frozen=True)
class ClampStage(Stage):
    lowest: Value
    highest: Value

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        return k.clamp(inputs[0], self.lowest, self.highest)


@dataclass(frozen=True)
class FlipStage(Stage):
    """Between int8 and uint8 codes of the same values."""

    dtype: DType

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        return (inputs[0].view(u8) ^ 128).view(self.dtype)


@dataclass(frozen=True)
class LookupStage(Stage):
    table: Pointer

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        return k.lookup(self.table, inputs[0])


@dataclass(frozen=True)
class Centre:
    """Codes less their zero point, as int32."""

    zero_point: Value | int

    @classmethod
    def of(cls, spec: Spec, arguments: Arguments) -> "Centre":
        return cls(arguments.offset(spec.zero_point, i32))

    def __call__(self, codes: Value) -> Value:
        return codes.cast(i32) - self.zero_point


@dataclass(frozen=True)
class AddStage(Stage):
    centres: tuple[Centre, ...]
    ratios: tuple[Value, ...]
    encode: Encoder

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        a, b = (
            centre(codes).cast(f32) * ratio
            for codes, centre, ratio in zip(inputs, self.centres, self.ratios, strict=True)
        )
        return self.encode(k, a + b)


@dataclass(frozen=True)
class MultiplyStage(Stage):
    centres: tuple[Centre, ...]
    rescaler: Rescaler
    factors: tuple[Value, ...]

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        a, b = (centre(codes) for codes, centre in zip(inputs, self.centres, strict=True))
        return self.rescaler(k, a * b, list(self.factors))


def has_stage(node: Node) -> bool:
    """Whether `make_stage` can express the node."""
    if any(tensor.spec.per_channel for tensor in (*node.inputs, node.output)):
        return False
    if isinstance(node.op, Unary):
        return is_flip(node)
    return isinstance(node.op, Clamp | Lookup | Binary)


def is_flip(node: Node) -> bool:
    x, out = node.inputs[0].spec, node.output.spec
    return (
        node.op == Unary("requantize")
        and {x.dtype.name, out.dtype.name} == {"int8", "uint8"}
        and x.scale == out.scale
        and out.zero_point - x.zero_point == (128 if out.dtype == u8 else -128)
    )


def make_stage(node: Node, arguments: Arguments) -> Stage:
    op, out, specs = node.op, node.output.spec, [tensor.spec for tensor in node.inputs]
    if isinstance(op, Clamp):
        return ClampStage(*(arguments.scalar(b, out.dtype) for b in (op.lowest, op.highest)))
    if isinstance(op, Lookup):
        return LookupStage(arguments.constant(np.frombuffer(op.table, out.dtype)))
    if isinstance(op, Unary):
        return FlipStage(out.dtype)
    assert isinstance(op, Binary)
    centres = tuple(Centre.of(spec, arguments) for spec in specs)
    if op.function == "multiply":
        factors = prepare(Rescaling.of_product(specs[0], specs[1], out), arguments, 2.0**16)
        scalars = tuple(arguments.scalar(array, array.dtype) for array in factors.arrays)
        return MultiplyStage(centres, factors.rescaler, scalars)
    a, b = (np.float32(spec.scale) / np.float32(out.scale) for spec in specs)
    ratios = arguments.scalar(a, f32), arguments.scalar(b if op.function == "add" else -b, f32)
    return AddStage(centres, ratios, Encoder.of(out, arguments, 2.0**16 * (float(a) + float(b))))
