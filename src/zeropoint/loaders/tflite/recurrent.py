"""The stateful LSTM, unrolled into convolutions and elementwise nodes.

Gates are in the file's order: input, forget, candidate, output. An integer LSTM holds them as
int16, at scale 2⁻¹² before their activation and 2⁻¹⁵ after it.
"""

import math
from functools import cache

import numpy as np

from zeropoint.ir import Op, Tensor, constant
from zeropoint.loaders import limits
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Binary, Cast, Clamp, Lookup, Unary, every_code, is_codes
from zeropoint.ops.exact import FixedPoint
from zeropoint.ops.movement import concatenate, reshape, split, transpose
from zeropoint.quant import Array, Quantization, Spec, saturate

from .elementwise import FUSED
from .exact import sigmoids
from .exact.pairs import multipliers
from .layer import Layer, converter, describe

# The positions of the operator's inputs.
_FROM_INPUT, _FROM_STATE, _PEEPHOLES, _BIASES = 1, 5, 9, 12
_PROJECTION, _STATE, _CELL, _NORMS = 16, 18, 19, 20

_FLOAT = Spec((), np.float32)
_GATE = Spec((), np.int16, Quantization(2**-12))
_UNIT = Spec((), np.int16, Quantization(2**-15))
_NODES_PER_STEP = 16


class _Lstm:
    """Real arithmetic, rounded wherever an integer LSTM stores a value."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.graph = layer, layer.graph
        self.state, self.cell = layer.input(_STATE), layer.input(_CELL)
        self.integer = layer.out.quant is not None
        self.gate, self.unit = (_GATE, _UNIT) if self.integer else (_FLOAT, _FLOAT)
        #: Without an input gate, the forget gate's complement takes its place.
        self.gates = range(0 if layer.optional(_FROM_INPUT) else 1, 4)
        self.peepholes = [layer.optional(_PEEPHOLES + i) for i in range(3)]
        self.projection = layer.optional(_PROJECTION)
        #: How the cell's output is stored, before any projection.
        self.hidden = self.state.spec
        if self.integer and not layer.micro and len(layer.operator.intermediates) == 5:
            declared = layer.declared[layer.operator.intermediates[4]].spec
            if is_codes(declared) and declared.dtype == self.state.dtype:
                self.hidden = declared

    def add(self, op: Op, like: Spec, *inputs: Tensor) -> Tensor:
        return self.graph.add(op, *inputs, dtype=like.dtype, quant=like.quant)

    def constants(self, positions: list[int], rank: int) -> list[Tensor]:
        tensors = [self.layer.input(position) for position in positions]
        if any(tensor.data is None for tensor in tensors):
            self.layer.unsupported("its weights must be known before the model runs")
        first = tensors[0]
        if len(first.shape) != rank or any(
            (t.shape, t.dtype, t.quant is None) != (first.shape, first.dtype, first.quant is None)
            or t.spec.per_channel
            for t in tensors
        ):
            self.layer.invalid(f"inputs {positions} must be alike, with {rank} axes and one scale")
        return tensors

    def operands(self, weights: list[int], biases: list[int]) -> list[Tensor]:
        """The matrices and biases at these positions, joined as those of one convolution."""
        matrices = self.constants(weights, 2)
        if self.integer and matrices[0].quant is not None:
            rows = matrices[0].shape[0]
            scales = np.repeat([matrix.spec.scale for matrix in matrices], rows)
            zero_points = np.repeat([matrix.spec.zero_point for matrix in matrices], rows)
            values, quant = [m.values for m in matrices], Quantization(scales, zero_points, 0)
        else:
            values, quant = [matrix.real(np.float32) for matrix in matrices], None
        filters = constant(np.concatenate(values)[:, None, None], quant)
        if not biases:
            return [filters]
        return [filters, constant(np.concatenate([b.values for b in self.constants(biases, 1)]))]

    def weigh(self, x: Tensor, operands: list[Tensor], recurrent: bool) -> Tensor:
        """One share of all the gates."""
        return self.add(Conv(), _FLOAT, x, *operands)

    def combine(self, from_input: Tensor, from_state: Tensor) -> Tensor:
        stored = _FLOAT if any(self.peepholes) else self.gate
        return self.add(Binary("add"), stored, from_state, from_input)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.add(Unary("sigmoid"), self.unit, x)

    def squash(self, x: Tensor) -> Tensor:
        """The activation of the candidate and of the cell, which is tanh if they are integers."""
        code = self.layer.options["activation"]
        if not self.integer and code != 4 and code not in (0, *FUSED):
            self.layer.unsupported(f"it has the unknown activation {code}")
        op = Unary("tanh") if self.integer or code == 4 else FUSED.get(code, Unary("requantize"))
        return self.add(op, self.unit, x)

    def multiply(self, a: Tensor, b: Tensor, like: Spec) -> Tensor:
        return self.add(Binary("multiply"), like, a, b)

    def clip(self, x: Tensor, option: str) -> Tensor:
        limit = self.layer.options[option]
        if not limit > 0:
            return x
        if x.dtype != np.int16:
            return self.graph.add(Unary("clip", (-limit, limit)), x)
        steps = int(min(limit / x.spec.scale, 32767))
        return self.graph.add(Clamp(-steps, steps, ("clip",)), x) if steps else x

    def peep(self, gate: Tensor, index: int, cell: Tensor) -> Tensor:
        if gate.dtype == self.gate.dtype and not any(self.peepholes):
            return gate
        weights = self.peepholes[index] if index < 3 else None
        if weights is None:
            return self.add(Unary("requantize"), self.gate, gate)
        if weights.shape != cell.shape[-1:]:
            self.layer.invalid(f"peephole weights {weights.shape} do not fit the cell")
        return self.add(Binary("add"), self.gate, gate, self.multiply(cell, weights, _FLOAT))

    def step(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """The cell's output and its next contents."""
        *opening, forget, candidate, output = split(
            self.graph, gates, [cell.shape[3]] * len(self.gates), 3
        )
        forget = self.sigmoid(self.peep(forget, 1, cell))
        kept = self.multiply(forget, cell, cell.spec)
        if opening:
            admit = self.sigmoid(self.peep(opening[0], 0, cell))
        else:
            one = constant(np.int16(32767) if self.integer else np.float32(1), self.unit.quant)
            admit = self.add(Binary("subtract"), self.unit, one, forget)
        new = self.multiply(self.squash(self.peep(candidate, 3, cell)), admit, cell.spec)
        cell = self.clip(self.add(Binary("add"), cell.spec, new, kept), "cell_clip")
        output = self.sigmoid(self.peep(output, 2, cell))
        return self.multiply(self.squash(cell), output, self.hidden), cell

    def run(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [time, batch, depth] to the outputs in that layout, the last one, and the cell."""
        graph, (steps, batch, depth) = self.graph, x.shape
        forward, backward, biases = (
            [first + gate for gate in self.gates] for first in (_FROM_INPUT, _FROM_STATE, _BIASES)
        )
        x = reshape(graph, x, (1, 1, steps * batch, depth))
        shares = self.weigh(x, self.operands(forward, biases), recurrent=False)
        recurrent = self.operands(backward, [])
        state = reshape(graph, self.state, (1, 1, batch, recurrent[0].shape[3]))
        cell = reshape(graph, self.cell, (1, 1, batch, shares.shape[3] // len(self.gates)))
        projection = []
        if self.projection:
            has_bias = self.layer.optional(_PROJECTION + 1)
            projection = self.operands([_PROJECTION], [_PROJECTION + 1] if has_bias else [])
        outputs = []
        for share in split(graph, shares, [batch] * steps, 2):
            gates = self.combine(share, self.weigh(state, recurrent, recurrent=True))
            state, cell = self.step(gates, cell)
            if projection:
                state = self.add(Conv(), self.state.spec, state, *projection)
                state = self.clip(state, "projection_clip")
            state = self.recode(state, self.state.spec)
            outputs.append(state)
        return reshape(graph, concatenate(graph, outputs, 2), (steps, batch, -1)), state, cell

    def recode(self, x: Tensor, like: Spec) -> Tensor:
        """The state and the output share their codes, whatever their scales."""
        return x if x.quant == like.quant else self.add(Cast(), like, x)


class _ExactLstm(_Lstm):
    """The integer LSTM of LiteRT or TFLite Micro."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        fraction, self.cell_exponent = math.frexp(self.cell.spec.scale)
        self.cell_exponent -= 1
        if any(self.peepholes) or self.projection:
            layer.no_rule("an LSTM with peepholes or a projection")
        if fraction != 0.5 or not -15 <= self.cell_exponent <= -9 or self.cell.spec.zero_point:
            layer.no_rule(f"a cell of {self.cell.quant}")
        if layer.out.dtype != np.int8:
            layer.no_rule()

    def weigh(self, x: Tensor, operands: list[Tensor], recurrent: bool) -> Tensor:
        if self.layer.micro:
            return self.add(Conv(rule="double"), _GATE, x, *operands)
        # LiteRT rounds the product of the scales to float32, and limits only the sum of shares.
        filters, *bias = operands
        scales = np.float32(filters.spec.scale) * np.float32(x.spec.scale)
        filters = constant(filters.values, Quantization(scales, filters.spec.zero_point, 0))
        x = self.graph.add(Cast(), x, quant=Quantization(1, x.spec.zero_point))
        like = Spec((), np.int32, _GATE.quant) if recurrent else _GATE
        return self.add(Conv(rule="double"), like, x, filters, *bias)

    def combine(self, from_input: Tensor, from_state: Tensor) -> Tensor:
        return self.add(FixedPoint("sum"), _GATE, from_state, from_input)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.add(_activation("sigmoid", -12, self.layer.micro), _UNIT, x)

    def squash(self, x: Tensor) -> Tensor:
        exponent = round(math.log2(x.spec.scale))
        return self.add(_activation("tanh", exponent, self.layer.micro), _UNIT, x)

    def multiply(self, a: Tensor, b: Tensor, like: Spec) -> Tensor:
        multiplier = a.spec.scale * b.spec.scale / like.scale
        if self.layer.micro:
            op = FixedPoint("multiply", multipliers(multiplier))
        elif like is self.hidden:
            op = FixedPoint("multiply", multipliers(np.float32(multiplier)))
        else:
            op = FixedPoint("shifted_product", (round(-math.log2(multiplier)),))
        return self.add(op, like, a, b)


@cache
def _activation(function: str, exponent: int, micro: bool) -> Lookup:
    """The table for int16 codes at the scale 2^exponent."""
    x: Array = every_code(_GATE.dtype).astype(np.int64)
    if micro:
        shift = max(-12 - exponent, 0)
        x = ((3 * x << max(exponent + 12, 0)) + (1 << shift >> 1)) >> shift
        steps = sigmoids.table_sigmoid(x) if function == "sigmoid" else sigmoids.table_tanh(x)
    else:
        series = sigmoids.series_sigmoid if function == "sigmoid" else sigmoids.series_tanh
        steps = series(x, -exponent, 15)
    return Lookup(saturate(steps, _UNIT).tobytes(), (function,))


@converter(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    note="Stateful. With peepholes, projection and coupled gates; without layer normalization.",
)
def _lstm(layer: Layer) -> Tensor:
    x, state, graph = layer.operand(), layer.operand(_STATE), layer.graph
    cell = layer.input(_CELL)
    if any(layer.optional(_NORMS + i) for i in range(4)) or layer.options["diagonal"]:
        layer.unsupported("it has layer normalization or diagonal recurrent weights")
    if not (is_codes(cell.spec) and cell.dtype == np.int16 if x.quant else cell.dtype == x.dtype):
        layer.unsupported(f"its cell is {describe(cell.spec)}")
    if len(x.shape) != 3 or 0 in x.shape:
        layer.invalid(f"the input must have 3 axes and some elements, got shape {x.shape}")
    if not all(layer.declared[layer.operator.inputs[i]].variable for i in (_STATE, _CELL)):
        layer.invalid("its state and its cell must be variables")
    if layer.arithmetic != "default" and not x.quant and layer.input(_FROM_INPUT + 1).quant:
        layer.no_rule("a float input with quantized weights")
    order = (0, 1, 2) if layer.options["time_major"] else (1, 0, 2)
    limits.check_limit("nodes in one LSTM", x.shape[order[0]] * _NODES_PER_STEP, limits.MAX_NODES)
    lstm = (_ExactLstm if layer.exact else _Lstm)(layer)
    y, last, next_cell = lstm.run(transpose(graph, x, order))
    layer.updates[_STATE] = reshape(graph, last, state.shape)
    layer.updates[_CELL] = reshape(graph, next_cell, cell.shape)
    return lstm.recode(transpose(graph, y, order), layer.out)
