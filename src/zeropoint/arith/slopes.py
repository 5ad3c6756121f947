"""A product or a PReLU of bytes in 16-bit arithmetic, where one operand is prepared ahead.

Each code of that operand, a slope or a gate, makes the result a straight line in the other
operand's centred code v. In place of the code, the kernel gets two numbers, and computes

    ((v · factor · multiplier >> 16) + half) >> shift

The slopes that give every byte of the reference form a narrow range, too narrow for one 16-bit
multiplier but seldom for a product. Where exact ties go to even there is no such slope, and the
float rule stays.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.ir import Node, Tensor, constant
from zeropoint.lang import Arguments, Builder, Value, i16, i32
from zeropoint.ops.elementwise import Binary, every_code, is_codes
from zeropoint.quant import Array, DType, code_range

from .stage import Abilities, Stage

#: 255 times any of these fits 16 bits.
_FACTORS = np.arange(128, 0, -1)
#: The finest shift leaves room for a zero point, and the coarsest for slopes up to 32.
_SHIFTS = range(6, 0, -1)
#: Fewer results gain too little to search for their slopes.
_WORTH_FITTING = 4096


@dataclass(frozen=True)
class SlopeStage(Stage):
    """The inputs are the codes, their factors and their multipliers."""

    zero_point: Value | int
    #: The result's zero point and the half that rounds, before the shift.
    offset: Value
    shift: int
    #: For a PReLU, the factor and the multiplier of positive values.
    positive: tuple[Value, ...]
    dtype: DType

    cost = 18

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        codes, factor, multiplier = inputs
        centred = codes.cast(i16) - self.zero_point
        if self.positive:
            factor = k.select(centred > 0, self.positive[0], factor)
            multiplier = k.select(centred > 0, self.positive[1], multiplier)
        product = ((centred * factor).cast(i32) * multiplier.cast(i32)) >> 16
        return k.narrow((product.cast(i16) + self.offset) >> self.shift, self.dtype)


class Slopes(NamedTuple):
    stage: SlopeStage
    #: The operand that is not prepared.
    x: Tensor
    #: int16 [2, 256]: the factor and the multiplier at each bit pattern of the other operand.
    tables: Array


def _slope_ranges(centred: Array, steps: Array, lowest: int, highest: int) -> tuple[Array, Array]:
    """For each row of `steps`, the open range of slopes whose products round to them."""
    below = np.where(steps > lowest, steps - 0.5, -np.inf)
    above = np.where(steps < highest, steps + 0.5, np.inf)
    ends = below / centred, above / centred
    starts, stops = np.minimum(*ends), np.maximum(*ends)
    return starts.max(axis=1, initial=-np.inf), stops.min(axis=1, initial=np.inf)


def _products_between(start: Array, stop: Array) -> Array | None:
    """[2, range]: a factor and a multiplier whose product lies inside each open range."""
    start, stop = start[:, None], stop[:, None]
    multipliers = np.clip(np.floor(start / _FACTORS) + 1, -(2**15), 2**15 - 1)
    inside = (start < multipliers * _FACTORS) & (multipliers * _FACTORS < stop)
    if not inside.any(axis=1).all():
        return None
    first = inside.argmax(axis=1)
    return np.array([_FACTORS[first], multipliers[np.arange(len(first)), first]], i16)


def _can_prepare(node: Node, operand: int, arguments: Arguments) -> bool:
    functions = ("multiply", "prelu") if operand == 1 else ("multiply",)
    return (
        isinstance(node.op, Binary)
        and node.op.function in functions
        and all(is_codes(t.spec) and t.dtype.itemsize == 1 for t in (*node.inputs, node.output))
        and node.output.spec.size >= _WORTH_FITTING
        and arguments.specialised
        and Abilities.of(arguments).vector_bytes >= 16
    )


def find_slopes(node: Node, operand: int, arguments: Arguments) -> Slopes | None:
    """Numbers that give exactly the node's bytes with this input prepared, if there are any."""
    if not _can_prepare(node, operand, arguments):
        return None
    x, prepared, out = node.inputs[1 - operand], node.inputs[operand], node.output.spec
    gates = every_code(prepared.dtype) if prepared.data is None else np.unique(prepared.values)
    codes = every_code(x.dtype)
    codes = codes[codes != x.spec.zero_point]
    pair = constant(codes, x.quant), constant(gates[:, None], prepared.quant)
    results = node.op.reference(out.with_shape((len(gates), 255)), *pair[:: 1 if operand else -1])
    centred, steps = pair[0].centred(), results.astype(np.int64) - out.zero_point
    lowest, highest = (end - out.zero_point for end in code_range(out.dtype))

    bent = node.op.name == "prelu"
    # A PReLU has one more line, which every slope shares.
    lines = [(centred < 0, steps), (centred > 0, steps[:1])] if bent else [(centred != 0, steps)]
    ranges = [_slope_ranges(centred[on], rows[:, on], lowest, highest) for on, rows in lines]
    start, stop = np.concatenate(ranges, axis=1)
    for shift in _SHIFTS:
        numbers = _products_between(start * 2 ** (16 + shift), stop * 2 ** (16 + shift))
        if numbers is not None:
            tables = np.zeros((2, 256), i16)
            tables[:, gates.view(np.uint8)] = numbers[:, : len(gates)]
            stage = SlopeStage(
                arguments.offset(x.spec.zero_point, i16),
                arguments.scalar((2 * out.zero_point + 1) << shift - 1, i16),
                shift,
                tuple(arguments.scalar(n, i16) for n in numbers[:, len(gates) :].flat),
                out.dtype,
            )
            return Slopes(stage, x, tables)
    return None
