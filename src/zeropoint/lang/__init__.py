"""The kernel language: typed vector values and loops, embedded in Python.

A kernel is a frozen dataclass whose `emit` method runs once, at compile time, and describes
the code to a `Builder`. A Python `for` unrolls; `k.loop` emits a loop.
"""

from .builder import Builder, Variable
from .cpu import CpuBuilder, CpuKernel, Span
from .kernel import Arguments, bind, flatten
from .types import boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64, unsigned
from .values import Operand, Pointer, Size, Value, ceil_div, round_up

__all__ = [
    "Arguments",
    "Builder",
    "CpuBuilder",
    "CpuKernel",
    "Operand",
    "Pointer",
    "Size",
    "Span",
    "Value",
    "Variable",
    "bind",
    "boolean",
    "ceil_div",
    "f16",
    "f32",
    "f64",
    "flatten",
    "i8",
    "i16",
    "i32",
    "i64",
    "round_up",
    "u8",
    "u16",
    "u32",
    "u64",
    "unsigned",
]
