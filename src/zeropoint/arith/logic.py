"""Stages for booleans, which are stored as the bytes 0 and 1."""

from dataclasses import dataclass

from zeropoint.ir import Op
from zeropoint.lang import Builder, Value, f16, f32, u8
from zeropoint.ops.logic import Compare, Relation

from .stage import Stage


def _widened(x: Value) -> Value:
    """float16 is only a way to store values."""
    return x.cast(f32) if x.dtype == f16 else x


@dataclass(frozen=True)
class CompareStage(Stage):
    relation: Relation

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        holds = k.binary(self.relation, *map(_widened, inputs))
        return k.select(holds, k.value(1, u8, holds.lanes), 0)


@dataclass(frozen=True)
class WhereStage(Stage):
    def __call__(self, k: Builder, *inputs: Value) -> Value:
        a, b, condition = inputs
        return k.select(condition.ne(0), _widened(a), _widened(b)).cast(a.dtype)


@dataclass(frozen=True)
class TruthStage(Stage):
    """Whether a number is not zero."""

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        (x,) = inputs
        return k.select(_widened(x).eq(0), k.value(0, u8, x.lanes), 1)


def logic_stage(op: Op) -> Stage:
    return CompareStage(op.relation) if isinstance(op, Compare) else WhereStage()
