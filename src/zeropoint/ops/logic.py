"""Comparisons, and choosing by their results. Operands are plain numbers or booleans."""

import operator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from zeropoint.ir import Tensor
from zeropoint.quant import Array, Shape, Spec

from .elementwise import Elementwise

Relation = Literal["==", "<", "<="]
_RELATIONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le}


class Logic(Elementwise):
    def check_pair(self, a: Spec, b: Spec) -> None:
        if a.dtype != b.dtype or a.dtype.kind not in "biuf" or a.quant or b.quant:
            self.reject(f"{a} and {b} must be plain arrays of one type")


@dataclass(frozen=True)
class Compare(Logic):
    """Whether the relation holds, as bool. None holds for NaN."""

    relation: Relation

    def infer(self, *inputs: Spec) -> Shape:
        self.check_pair(*inputs)
        return super().infer(*inputs)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return np.asarray(_RELATIONS[self.relation](*(x.values for x in inputs)))


@dataclass(frozen=True)
class Where(Logic):
    """The first input where the third is true, and elsewhere the second."""

    def infer(self, *inputs: Spec) -> Shape:
        a, b, condition = inputs
        self.check_pair(a, b)
        if condition.dtype != bool:
            self.reject(f"the condition must be bool, got {condition.dtype}")
        return super().infer(*inputs)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        a, b, condition = (x.values for x in inputs)
        return np.where(condition, a, b)
