"""The arithmetic of a reduction, which is the same on every device."""

from typing import Any

from zeropoint.arith import folds
from zeropoint.arith.folds import Finish, Fold, span, stored_type
from zeropoint.lang import Builder, Value, f64, i32, i64
from zeropoint.ops.reduce import Reduce, same_encoding
from zeropoint.quant import Spec

from .site import Site


def _is_plain_integer(spec: Spec) -> bool:
    return spec.quant is None and spec.dtype.kind in "iub"


def keeps_encoding(site: Site[Any]) -> bool:
    return same_encoding(site.inputs[0].spec, site.output.spec)


def zero_point_of(site: Site[Any]) -> Value | int:
    """The input's, for a fold to take off."""
    x = site.inputs[0].spec
    return 0 if x.quant is None else site.offset(x.zero_point, i32)


def needs_order(site: Site[Reduce]) -> bool:
    """Whether the result is defined in float64, from the first element to the last."""
    kind = site.op.kind
    return kind == "prod" or (kind == "sum_squares" and _is_plain_integer(site.inputs[0].spec))


def is_foldable(site: Site[Reduce]) -> bool:
    """A key has room for 32 bits of an element and 31 of its position."""
    x = site.inputs[0].spec
    if site.op.kind in ("argmin", "argmax"):
        return x.dtype.itemsize <= 4 and site.op.count(x) < 2**31 - 1024
    return not needs_order(site)


def fold_of(site: Site[Reduce]) -> Fold:
    """The fold that makes one term of each element."""
    op, x = site.op, site.inputs[0].spec
    element = stored_type(x.dtype)
    if op.kind in ("min", "max"):
        return folds.Extreme(element, op.kind == "max")
    if op.kind in ("argmin", "argmax"):
        return folds.Place(element, op.kind == "argmax", op.last_index)
    return (folds.Squares if op.kind == "sum_squares" else folds.Sum)(element, zero_point_of(site))


def finish_of(site: Site[Reduce], fold: Fold) -> Finish:
    op, x, out = site.op, site.inputs[0].spec, site.output.spec
    count = op.count(x)
    if isinstance(fold, folds.Place):
        return folds.Index(fold, site.size(count - 1), out.dtype)
    if isinstance(fold, folds.Extreme):
        return folds.recoding(x, out, site)
    if x.dtype.kind == "c" or (_is_plain_integer(x) and (op.kind, out.dtype) == ("sum", i64)):
        return folds.Converted(stored_type(out.dtype))
    if _is_plain_integer(x):
        return folds.Divided.of(out, site, count if op.kind == "mean" else None)
    bound = max(count, 1) * span(x.dtype) ** (2 if op.kind == "sum_squares" else 1)
    return folds.Rescaled.of(op.rescaling(out, x), site, bound)


class Product:
    """A product in float64, whose exponent is set aside now and then so that it has no limit."""

    def __init__(self, k: Builder, lanes: int, exponent: Value | int = 0) -> None:
        self._k, self._total = k, k.var(k.value(1, f64, lanes))
        self._exponent = k.var(k.value(exponent, i64, lanes))

    def multiply(self, factor: Value) -> None:
        self._total.set(self._total.get() * factor)

    def set_exponent_aside(self) -> None:
        """Factors between two calls must not move the exponent by more than 1000."""
        power = self._k.min((self._total.get().view(i64) >> 52) & 0x7FF, 2045) - 1023
        self.multiply(_two_to(-power))
        self._exponent.set(self._exponent.get() + power)

    def result(self) -> Value:
        """Call `set_exponent_aside` last."""
        return self._total.get() * _two_to(self._k.clamp(self._exponent.get(), -1000, 1000))


def _two_to(power: Value) -> Value:
    return ((power + 1023) << 52).view(f64)
