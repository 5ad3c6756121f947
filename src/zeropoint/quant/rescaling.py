"""The rules that turn an exact integer sum into a result."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .rounding import saturate
from .spec import Array, Spec

Rule = Literal["float32"]


@dataclass(frozen=True, eq=False)
class Rescaling:
    """Multiply integer sums by `multiplier`, round by `rule` and encode as `out`.

    Rule `"float32"` is even(float32(sum) * multiplier), the product rounded to float32. A float
    `out` takes the product as it is, and a plain integer `out` the sum itself. `multiplier` is
    one number or one per element of the last axis.
    """

    multiplier: Array
    out: Spec
    rule: Rule = "float32"

    @classmethod
    def of_product(cls, a: Spec, b: Spec, out: Spec, rule: Rule = "float32") -> "Rescaling":
        """For sums of products of the centred codes of `a` and `b`."""
        with np.errstate(over="ignore", under="ignore"):
            multiplier = np.float32(a.scale) * np.float32(b.scale) / np.float32(out.scale)
        # An infinite multiplier would turn a zero sum into NaN.
        return cls(np.asarray(np.minimum(multiplier, np.finfo(np.float32).max)), out, rule)

    def __call__(self, sums: Array) -> Array:
        if self.out.quant is None and self.out.dtype.kind != "f":
            return sums.astype(self.out.dtype)
        with np.errstate(over="ignore", under="ignore"):
            scaled = np.asarray(sums.astype(np.float32) * self.multiplier)
            if self.out.quant is None:
                return scaled.astype(self.out.dtype)
        return saturate(np.rint(scaled), self.out)
