"""A convolution's weights, bias and scales, in the terms that a dot product instruction needs.

With activations a (the input codes in the instruction's type, zero point z) and centred
weights w, a result's sum is

    bias + Σ (a − z)·w  =  (bias − z·Σw) + Σ a·w,

so kernels multiply raw codes and pad with z. Sums may wrap on the way, as only the end counts.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from zeropoint.arith.rescale import Encoder, Factors, Rescaler, prepare
from zeropoint.kernels.site import Site
from zeropoint.lang import Builder, Value, f32, i32, u16, unsigned
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Clamp
from zeropoint.quant import Array, DType, Rescaling, Spec, code_range
from zeropoint.target import Dot

FLOATS = Dot.of(1, "float32", "float32", "float32")
WORD_PAIRS = Dot.of(2, "int16", "int16", "int32")
LONGS = Dot.of(1, "int64", "int64", "int64")
#: float32 holds multiples of this exactly up to 2³⁶.
_EXCESS_UNIT = 1 << 12


@dataclass(frozen=True)
class Filters:
    dot: Dot
    #: OHWI codes, and per filter the code of real zero.
    weights: Array
    zero_points: Array
    #: The activations' zero point.
    padding: int
    #: Per filter, what a sum starts from, in the type of the totals.
    bias: Array
    #: Their arrays have one element per filter.
    factors: Factors

    def centred(self) -> Array:
        wide = self.weights.astype(np.result_type(self.weights, np.int16), copy=False)
        return np.asarray(wide - self.zero_points.astype(wide.dtype).reshape(-1, 1, 1, 1))

    def operand(self) -> tuple[Array, Array]:
        """The weights in the instruction's type, and per filter what they lack of being centred.

        A kernel makes up for that with the remainder times Σa.
        """
        if self.dot.weight.itemsize > 1:
            return self.centred().astype(self.dot.weight), np.zeros_like(self.zero_points)
        if self.weights.dtype == self.dot.weight:
            return self.weights, -self.zero_points
        return (self.weights ^ np.uint8(128)).view(np.int8), 128 - self.zero_points


class Sums(NamedTuple):
    """Per filter, what is known of a convolution's sums before any input is."""

    #: On their magnitude, with `bias` but without `excess`.
    bound: Array
    bias: Array
    #: The rest of a bias that would take the sums beyond int32, a multiple of `_EXCESS_UNIT`.
    excess: Array
    rescaling: Rescaling
    #: Whether all sums give one code, which `bias` and `rescaling` then give for zero weights.
    constant: Array


@dataclass(frozen=True)
class ByFloatWithExcess(Rescaler):
    """`ByFloat` for a sum plus an excess, which is the second factor.

    Both terms of the last addition are exact, so it rounds as converting the whole would.
    """

    encode: Encoder

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        multiplier, excess = factors
        high, low = (sums & -_EXCESS_UNIT).cast(f32), (sums & (_EXCESS_UNIT - 1)).cast(f32)
        return self.encode(k, (high + excess + low) * multiplier)


def as_activations(codes: Value, dtype: DType) -> Value:
    """Input codes in a dot product's type: widened, or moved into the other signedness."""
    if codes.dtype == dtype or codes.dtype.itemsize != dtype.itemsize:
        return codes.cast(dtype)
    return (codes.view(unsigned(dtype)) ^ (1 << (8 * dtype.itemsize - 1))).view(dtype)


def has_constant_filters(site: Site[Conv]) -> bool:
    return all(tensor.data is not None for tensor in site.inputs[1:])


def choose_dot(site: Site[Conv]) -> Dot:
    """The fastest dot product whose operands and totals hold every value exactly."""
    x, weights = site.inputs[:2]
    if x.dtype == f32:
        return FLOATS
    if _sums(site).bound.max() >= 2**31:
        return LONGS
    if x.dtype.itemsize == weights.dtype.itemsize == 1:
        fastest: Dot = site.target.dot
        return fastest
    fits = weights.dtype.itemsize == 1 or np.abs(weights.centred()).max() < 2**15
    return WORD_PAIRS if fits else LONGS


def note_slow_products(site: Site[Any], dot: Dot) -> None:
    if dot.total.kind == "f":
        site.caveats.add("the operands are float32")
    elif dot.total.itemsize > 4:
        site.caveats.add("the sums need 64 bits")


def prepare_filters(site: Site[Conv], dot: Dot) -> Filters:
    note_slow_products(site, dot)
    x, weights = site.inputs[:2]
    count = weights.shape[0]
    codes = weights.values
    zero_points = np.broadcast_to(weights.spec.zero_point, count)
    if x.quant is None:
        bias, rescaling = _bias(site), site.op.rescaling(site.output.spec, x.spec, weights.spec)
        bound, excess, padding = np.array(np.inf), np.zeros(count), 0
    else:
        bound, bias, excess, rescaling, constant = _sums(site)
        if constant.any():
            codes = codes.copy()
            codes[constant] = zero_points[constant].reshape(-1, 1, 1, 1)
        padding = x.spec.zero_point
        if x.dtype.itemsize == dot.activation.itemsize:
            padding += code_range(dot.activation)[0] - code_range(x.dtype)[0]
        if padding:
            flat = codes.reshape(count, -1)
            bias = bias - padding * (flat.sum(1, np.int64) - zero_points * flat.shape[1])
    rectified = dot.total == i32 and site.target.fma and _ends_at_zero(site)
    if excess.any():
        rescaler = ByFloatWithExcess(Encoder.of(rescaling.out, site))
        factors = Factors(rescaler, (rescaling.multiplier, excess.astype(f32)))
    else:
        factors = prepare(rescaling, site, bound, rectified=rectified)
    factors = replace(factors, arrays=tuple(np.broadcast_to(a, count) for a in factors.arrays))
    return Filters(
        dot, codes, zero_points, padding, (bias + factors.offset).astype(dot.total), factors
    )


def _bias(site: Site[Conv]) -> Array:
    x, weights, *bias = site.inputs
    values = bias[0].values if bias else np.zeros(weights.shape[0])
    return values.astype(np.float32 if x.quant is None else np.int64)


def _sums(site: Site[Conv]) -> Sums:
    """Keep dead filters from forcing slower arithmetic on the whole layer.

    Training leaves them with a vanishing scale, so that their bias is enormous.
    """
    x, weights = site.inputs[:2]
    out, bias = site.output.spec, _bias(site)
    rescaling = site.op.rescaling(out, x.spec, weights.spec)
    reach = np.full(len(bias), float(_reach(x.spec) * _reach(weights.spec)))
    reach *= weights.spec.size // len(bias)
    if reach[0] >= 2**30:
        reach = np.abs(weights.centred()).sum((1, 2, 3), np.float64) * _reach(x.spec)
    bound = reach + np.abs(bias.astype(np.float64))
    constant = (bound >= 2**23) & (bound < 2**62) & (out.quant is not None)
    if constant.any():
        ends = [rescaling(bias + sign * (reach * constant).astype(np.int64)) for sign in (-1, 1)]
        constant &= ends[0] == ends[1]
        bias = np.where(constant, ends[0].astype(np.int64) - out.zero_point, bias)
        bound = np.where(constant, code_range(u16)[1], bound)
        multiplier = np.where(constant, 1, rescaling.multiplier).astype(rescaling.multiplier.dtype)
        rescaling = replace(rescaling, multiplier=multiplier)
    by_float = rescaling.rule == "float32" and out.quant is not None
    excessive = (bound >= 2**31) & (bound < 2**35) & (reach.max() < 2**30) & by_float
    excess = np.where(excessive, bias & -_EXCESS_UNIT, 0)
    return Sums(
        bound - np.abs(excess) + excessive * 2 * _EXCESS_UNIT,
        bias - excess,
        excess,
        rescaling,
        constant,
    )


def _reach(spec: Spec) -> int:
    """The largest distance of a code from the zero point."""
    lowest, highest = code_range(spec.dtype)
    return int(max(highest - np.min(spec.zero_point), np.max(spec.zero_point) - lowest))


def _ends_at_zero(site: Site[Any]) -> bool:
    """Whether all results at or below real zero become one code."""
    out = site.output.spec
    if out.quant is None:
        return False
    after = site.fused[0].op if site.fused else None
    lowest = after.lowest if isinstance(after, Clamp) else code_range(out.dtype)[0]
    return bool(lowest >= out.zero_point)
