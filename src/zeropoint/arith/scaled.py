"""Stages that take codes to codes through float32 ratios of their scales."""

import math
from dataclasses import dataclass

import numpy as np

from zeropoint.lang import Arguments, Builder, Value, f32, i16, i32, u32
from zeropoint.ops.elementwise import Binary
from zeropoint.quant import Rescaling, Spec

from .rescale import Encoder
from .stage import Abilities, Stage

#: The floats whose mantissas count in ones from their bit 0, and from their bit 8.
_UNITS = 2.0**23, 2.0**15


@dataclass(frozen=True)
class Centring:
    """Codes less their zero points, as float32, in whichever order of lanes is cheapest.

    Widening bytes in order takes shuffles and a conversion. Instead, whole registers of bytes
    are read as 32-bit words: masking one byte of each word into the mantissa of a power of two
    gives a float at once. That groups the lanes by their place in a word, until `restore`.
    """

    #: Per operand, as float32.
    zero_points: tuple[Value, ...]
    #: The bytes in a register, or 0 if some operand has wider codes.
    vector_bytes: int

    @classmethod
    def of(cls, inputs: list[Spec], out: Spec, arguments: Arguments) -> "Centring":
        bytewise = all(spec.dtype.itemsize == 1 for spec in (*inputs, out))
        return cls(
            tuple(arguments.scalar(spec.zero_point, f32) for spec in inputs),
            Abilities.of(arguments).vector_bytes if bytewise else 0,
        )

    def _regroups(self, codes: Value) -> bool:
        return self.vector_bytes > 0 and codes.lanes % self.vector_bytes == 0

    def __call__(self, k: Builder, *inputs: Value) -> list[Value]:
        return [self._centre(k, *pair) for pair in zip(inputs, self.zero_points, strict=True)]

    def _centre(self, k: Builder, codes: Value, zero_point: Value) -> Value:
        if not self._regroups(codes):
            return codes.cast(i32).cast(f32) - zero_point
        sign = 128 if codes.dtype.kind == "i" else 0
        groups = []
        for words in codes.view(u32).split(self.vector_bytes // 4):
            for half in (words, words >> 16):
                for shift, unit in zip((0, 8), _UNITS, strict=True):
                    pattern = int(np.float32(unit + sign).view(np.uint32))
                    raised = ((half & (255 << shift)) ^ pattern).view(f32)
                    groups.append(raised - (zero_point + (unit + sign)))
        return k.concat(groups)

    def restore(self, codes: Value) -> Value:
        if not self._regroups(codes):
            return codes
        order = np.arange(codes.lanes).reshape(-1, 4, self.vector_bytes // 4).swapaxes(1, 2)
        return codes.shuffle(order.ravel())


@dataclass(frozen=True)
class ScaledStage(Stage):
    """A `Binary` for which `is_scaled` holds."""

    function: str
    centre: Centring
    ratios: tuple[Value, ...]
    encode: Encoder
    #: In a sum, an operand whose products with its ratio never round, so that they may fuse.
    exact: int | None

    cost = 40

    @classmethod
    def of(cls, op: Binary, a: Spec, b: Spec, out: Spec, arguments: Arguments) -> "ScaledStage":
        ratios = list(op.signed_ratios(out, a, b))
        span = 256.0 ** max(a.dtype.itemsize, b.dtype.itemsize)
        bound, exact = span * sum(map(abs, ratios)), None
        if op.function in ("add", "subtract"):
            short = [(math.frexp(ratio)[0] * 2**24 / span).is_integer() for ratio in ratios]
            exact = short.index(True) if any(short) and arguments.specialised else None
        elif op.function in ("multiply", "prelu"):
            ratios[1] = float(Rescaling.of_product(a, b, out).multiplier)
            bound = span * max(ratios[0], span * ratios[1])
        elif op.function == "squared_difference":
            bound *= bound
        return cls(
            op.function,
            Centring.of([a, b], out, arguments),
            tuple(arguments.scalar(ratio, f32) for ratio in ratios),
            Encoder.of(out, arguments, bound),
            exact,
        )

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        if self.centre.vector_bytes == 16 and self.function in ("multiply", "prelu"):
            return self._by_words(k, *inputs)
        (a, b), (first, second) = self.centre(k, *inputs), self.ratios
        if self.exact is not None:
            terms = [(a, first), (b, second)]
            (fused, ratio), (other, factor) = terms[self.exact], terms[1 - self.exact]
            steps = k.dot(other * factor, fused, ratio.repeat(fused.lanes))
        elif self.function in ("add", "subtract"):
            steps = a * first + b * second
        elif self.function == "multiply":
            steps = a * b * second
        elif self.function == "prelu":
            steps = k.select(a > 0, a * first, a * b * second)
        elif self.function in ("minimum", "maximum"):
            steps = k.binary(self.function[:3], a * first, b * second)
        else:
            difference = a * first - b * second
            steps = difference * difference
        return self.centre.restore(self.encode(k, steps))

    def _by_words(self, k: Builder, *inputs: Value) -> Value:
        """Registers of 16 bytes widen cheaply, even as part of a product, which is exact."""
        pairs = zip(inputs, self.centre.zero_points, strict=True)
        a, b = (codes.cast(i16) - zero_point.cast(i16) for codes, zero_point in pairs)
        ratio = self.ratios[1]
        if self.function == "prelu":
            b, ratio = k.select(a > 0, 1, b), k.select(a > 0, *self.ratios)
        return self.encode(k, (a.cast(i32) * b.cast(i32)).cast(f32) * ratio)


@dataclass(frozen=True)
class RequantizeStage(Stage):
    """A table of bytes that only rescales and clamps, where arithmetic beats looking up."""

    centre: Centring
    ratio: Value
    encode: Encoder
    lowest: Value
    highest: Value

    cost = 26

    @classmethod
    def fit(cls, table: bytes, x: Spec, out: Spec, arguments: Arguments) -> "Stage | None":
        """The stage that gives exactly this table, if there is one."""
        entries = np.frombuffer(table, out.dtype)
        ratio = Binary("add").ratio(out, x)
        centred = np.arange(256, dtype=np.uint8).view(x.dtype).astype(np.float32) - x.zero_point
        bounds = entries.min(), entries.max()
        if not np.array_equal(np.clip(np.rint(centred * ratio) + out.zero_point, *bounds), entries):
            return None
        return cls(
            Centring.of([x], out, arguments),
            arguments.scalar(ratio, f32),
            Encoder.of(out, arguments, 256 * float(ratio)),
            *(arguments.scalar(bound, out.dtype) for bound in bounds),
        )

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        (centred,) = self.centre(k, *inputs)
        codes = self.centre.restore(self.encode(k, centred * self.ratio))
        return k.clamp(codes, self.lowest, self.highest)
