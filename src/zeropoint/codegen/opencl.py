"""Print kernels as OpenCL C 1.2, with no float64 and no required extension.

A value's handle is a tuple with one C expression for each lane, so vectors of any length need
no vector types. Only loads and stores use those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.lang import Operand, Pointer, Value, Variable
from zeropoint.lang.builder import COMPARISONS
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuFunction, byte_selector, is_byte_dot
from zeropoint.lang.types import DType, boolean, f16, f32, f64, i32, u8, u16, u32, u64, unsigned
from zeropoint.target.gpu import GpuTarget

from .softfloat import SoftFloat

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
#: The first compute capability with a 4-way dot product.
_DP4A = 61
_PERMUTE = """uint permute(uint a, uint b, uint lanes) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(lanes));
  return a;
}"""
_ARITHMETIC = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}
#: The bits of 2⁻⁵⁰. Sums and products of zeros and larger numbers are never subnormal.
_SMALL = 0x26800000


def c_type(dtype: DType) -> str:
    """Truth values are ints. float16 and float64 need extensions, so they travel as bits."""
    if dtype.kind in "iu":
        return ("u" if dtype.kind == "u" else "") + _INTEGERS[dtype.itemsize]
    return {boolean: "int", f16: "ushort", f32: "float", f64: "ulong"}[dtype]


def _literal(number: Any, dtype: DType) -> str:
    if dtype == boolean:
        return str(int(number))
    bits = int(number.view(unsigned(dtype)))
    if dtype == f32:
        return f"as_float({bits:#x}u)"
    return f"({c_type(dtype)}){bits:#x}{'ul' if dtype.itemsize == 8 else 'u'}"


class _Local(Variable):
    def __init__(self, k: "OpenClBuilder", initial: Value) -> None:
        self._k, self._dtype = k, initial.dtype
        self._names = [k.name(c_type(initial.dtype), lane) for lane in initial.handle]

    def get(self) -> Value:
        return self._k.define(self._dtype, self._names)

    def set(self, value: Operand) -> None:
        lanes = self._k.value(value, self._dtype, len(self._names)).handle
        for name, lane in zip(self._names, lanes, strict=True):
            self._k.line(f"{name} = {lane};")


class OpenClBuilder(GpuBuilder):
    def __init__(self, target: GpuTarget, function: GpuFunction, helpers: dict[str, str]) -> None:
        """`helpers` collects the text of the functions that the code calls, by their names."""
        super().__init__(target, function)
        self._function, self._helpers = function, helpers
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self._depth = 1
        #: For lanes that were cut from a wider one: its bits, so that joining them again is free.
        self._wholes: dict[tuple[str, ...], str] = {}
        #: For lanes that are views of unsigned ones: those.
        self._unsigned: dict[str, str] = {}

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, kind: str, expression: str) -> str:
        """Compute the expression into a new variable."""
        name = f"v{len(self.lines)}"
        self.line(f"{kind} {name} = {expression};")
        return name

    def _wrap(self, dtype: DType, lanes: Sequence[str]) -> Value:
        return Value(self, tuple(lanes), dtype, len(lanes))

    def define(self, dtype: DType, expressions: Sequence[str]) -> Value:
        names = {text: self.name(c_type(dtype), text) for text in dict.fromkeys(expressions)}
        return self._wrap(dtype, [names[text] for text in expressions])

    def each(self, dtype: DType, template: str, *values: Value) -> Value:
        """The template, filled with each lane of the values in turn."""
        lanes = zip(*(value.handle for value in values), strict=True)
        return self.define(dtype, [template.format(*operands) for operands in lanes])

    def constant(self, values: ArrayLike, dtype: DType) -> Value:
        with np.errstate(over="ignore"):
            numbers = np.asarray(values).astype(dtype).reshape(-1)
        return self._wrap(dtype, [_literal(number, dtype) for number in numbers])

    def _soft(
        self, name: str, result: DType, method: Callable[..., Value], kind: DType, *values: Value
    ) -> Value:
        """Calls, not yet made, to a helper that applies a method of `SoftFloat` for `kind`."""
        name = f"{name}_{kind}"
        if name not in self._helpers:
            k, labels = OpenClBuilder(self.target, self._function, {}), "ab"[: len(values)]
            answer = method(SoftFloat(k, kind), *(k._wrap(u64, [label]) for label in labels))
            answer = answer.cast(unsigned(result)).view(result) if result != boolean else answer
            head = f"{c_type(result)} {name}({', '.join(f'ulong {label}' for label in labels)})"
            lines = (
                f"__attribute__((noinline)) {head} {{",
                *k.lines,
                f"  return {answer.handle[0]};",
            )
            self._helpers[name] = "\n".join([*lines, "}"])
        bits = (v.view(unsigned(v.dtype)) if v.dtype.kind == "f" else v for v in values)
        lanes = zip(*(value.handle for value in bits), strict=True)
        return self._wrap(result, [f"{name}({', '.join(operands)})" for operands in lanes])

    def _exactly(self, op: str, template: str, *values: Value) -> Value:
        """A float operation: by the device's `template` wherever that is sure to be right."""
        kind, target = values[0].dtype, self.target
        result, rounds = boolean if op in COMPARISONS else kind, op in ("/", "sqrt")
        if kind == f32 and target.subnormals and (target.exact_division or not rounds):
            return self.each(result, template, *values)
        if op in COMPARISONS:
            name, method = f"compare{COMPARISONS.index(op)}", partial(SoftFloat.compare, op=op)
        else:
            name = _ARITHMETIC.get(op, op)
            method = getattr(SoftFloat, name)
        calls = self._soft(name, result, method, kind, *values)
        if kind == f64 or rounds:
            return self.each(result, "{}", calls)
        tiny = [(value.view(u32) * 2 - 1) < 2 * _SMALL for value in values]
        return self.each(result, f"{{}} ? {{}} : {template}", tiny[0] | tiny[-1], calls, *values)

    def operate(self, op: str, a: Value, b: Value) -> Value:
        dtype = a.dtype
        if op in ("min", "max") and dtype.kind == "f":
            return self.choose(a < b if op == "min" else a > b, a, b)
        if dtype == f16:
            result = self.operate(op, a.cast(f32), b.cast(f32))
            return result if op in COMPARISONS else result.cast(f16)
        if dtype.kind == "f":
            return self._exactly(op, f"{{}} {op} {{}}", a, b)
        if op in ("min", "max"):
            return self.each(dtype, f"{op}({{}}, {{}})", a, b)
        if op in ("+", "-", "*", "<<") and dtype.kind in "iu":
            # Signed overflow is undefined in C, and narrow types turn into signed ints.
            wrapping = "ulong" if dtype.itemsize == 8 else "uint"
            return self.each(dtype, f"({wrapping}){{}} {op} ({wrapping}){{}}", a, b)
        return self.each(boolean if op in COMPARISONS else dtype, f"{{}} {op} {{}}", a, b)

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        return self.each(a.dtype, "{} ? {} : {}", condition.repeat(a.lanes), a, b)

    def cast(self, value: Value, dtype: DType) -> Value:
        if dtype == boolean:
            return value.ne(0)
        if value.dtype == f16:
            return self.each(f32, "widen_half({})", value).cast(dtype)
        if dtype == f16:
            return self.each(f16, "narrow_half({})", value.cast(f32))
        if f64 in (value.dtype, dtype):
            return self.each(dtype, "{}", self._converted(value, dtype))
        return self.each(dtype, f"({c_type(dtype)}){{}}", value)

    def _converted(self, value: Value, dtype: DType) -> Value:
        source = value.dtype
        if dtype.kind != "f":
            return self._soft("truncate", u64, SoftFloat.to_integer, source, value).cast(dtype)

        def convert(soft: SoftFloat, bits: Value) -> Value:
            if source.kind == "f":
                return soft.from_float(SoftFloat(soft.k, source), bits)
            return soft.from_integer(source.kind == "i", bits)

        return self._soft(f"{source}_to", dtype, convert, dtype, value)

    def view(self, value: Value, dtype: DType) -> Value:
        source, kind = value.dtype, c_type(dtype)
        if dtype.itemsize == source.itemsize:
            if source.kind != "u" and dtype.kind != "u":
                return value.view(unsigned(source)).view(dtype)
            return self._wrap(dtype, [self._as(dtype, lane) for lane in value.handle])
        narrow, wide = sorted((unsigned(source), unsigned(dtype)), key=lambda t: t.itemsize)
        ratio, bits = wide.itemsize // narrow.itemsize, value.view(unsigned(source)).handle
        lanes: list[str] = []
        if source.itemsize > dtype.itemsize:
            for whole in bits:
                shifts = range(0, 8 * wide.itemsize, 8 * narrow.itemsize)
                parts = tuple(f"({c_type(narrow)})({whole} >> {shift})" for shift in shifts)
                self._wholes[parts] = whole
                lanes += parts
        else:
            for start in range(0, value.lanes, ratio):
                parts = bits[start : start + ratio]
                joined = " | ".join(
                    f"({c_type(wide)}){part} << {8 * narrow.itemsize * i}"
                    for i, part in enumerate(parts)
                )
                lanes.append(self._wholes.get(parts) or self.name(c_type(wide), joined))
        return self._wrap(dtype, lanes if kind[0] == "u" else [self._as(dtype, x) for x in lanes])

    def _as(self, dtype: DType, lane: str) -> str:
        """The lane's bits to or from an unsigned type. A way there and back cancels."""
        kind = c_type(dtype)
        if kind[0] == "u":
            return self._unsigned.get(lane) or f"as_{kind}({lane})"
        self._unsigned[f"as_{kind}({lane})"] = lane
        return f"as_{kind}({lane})"

    def shuffle(self, value: Value, lanes: Sequence[int]) -> Value:
        return self._wrap(value.dtype, [value.handle[i] for i in lanes])

    def concat(self, values: Sequence[Value]) -> Value:
        return self._wrap(values[0].dtype, [lane for value in values for lane in value.handle])

    def math(self, function: str, *values: Value) -> Value:
        operands = self._match(*values)
        dtype = operands[0].dtype
        if function == "fabs":
            magnitude = (1 << 8 * dtype.itemsize - 1) - 1
            return (operands[0].view(unsigned(dtype)) & magnitude).view(dtype)
        if dtype == f16:
            return self.math(function, *(value.cast(f32) for value in operands)).cast(f16)
        return self._exactly(function, f"{function}({', '.join(['{}'] * len(values))})", *operands)

    def var(self, initial: Value) -> Variable:
        return _Local(self, initial)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self._block(f"if ({self.value(condition, boolean).handle[0]})"):
            yield

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self._block("for (;;)"):
            self.line(f"if (!{condition().handle[0]}) break;")
            yield

    def thread(self) -> Value:
        return self.define(self.index, ["get_local_id(0)"])

    def group(self) -> Value:
        return self.define(self.index, ["get_group_id(0)"])

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def reserve(self, nbytes: int) -> str:
        name = f"shared{len(self.declarations)}"
        self.declarations.append(f"  __local uint4 {name}[{-(-nbytes // WIDEST)}];")
        return f"(__local uchar *){name}"

    def displace(self, pointer: Pointer, offset: Value) -> str:
        moved = f"{pointer.handle.raw} + (long){offset.handle[0]} * {pointer.dtype.itemsize}"
        return self.name(f"{_space(pointer)} uchar *", moved)

    def low_bits(self, pointer: Pointer) -> Value:
        return self.define(self.index, [f"(size_t){pointer.handle.raw} & 3"])

    def read(self, pointer: Pointer, lanes: int) -> Value:
        unit, count, kind = _access(pointer.dtype.itemsize * lanes)
        name = self.name(kind, f"*({_space(pointer)} const {kind} *){pointer.handle.raw}")
        units = [f"{name}.s{i}" for i in range(count)] if count > 1 else [name]
        return self._wrap(unit, units).view(pointer.dtype)

    def write(self, pointer: Pointer, value: Value) -> None:
        unit, _, kind = _access(value.dtype.itemsize * value.lanes)
        units = ", ".join(value.view(unit).handle)
        self.line(f"*({_space(pointer)} {kind} *){pointer.handle.raw} = ({kind})({units});")

    def round(self, value: Value) -> Value:
        return self.each(i32, "convert_int_rte({})", value)

    def permute(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        if not self.target.capability:
            return super().permute(a, b, lanes)
        # NVIDIA's compiler does not find this instruction among the shifts.
        self._helpers["permute"] = _PERMUTE
        template = f"permute({{}}, {{}}, {byte_selector(lanes)})"
        return self.each(u32, template, a.view(u32), b.view(u32)).view(a.dtype)

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        if not is_byte_dot(total, a, b):
            return super().dot(total, a, b)
        depth, template = (
            a.lanes // total.lanes // 4,
            f"{_dot_name(a.dtype, b.dtype)}({{}}, {{}}, {{}})",
        )
        for i in range(depth):
            total = self.each(i32, template, a.view(u32)[i::depth], b.view(u32)[i::depth], total)
        return total


def _space(pointer: Pointer) -> str:
    return "__local" if pointer.handle.shared else "__global"


def _access(nbytes: int) -> tuple[DType, int, str]:
    """The unit, the number of units and the C type of an access."""
    unit = {1: u8, 2: u16}.get(nbytes, u32)
    count = nbytes // unit.itemsize
    return unit, count, c_type(unit) + (str(count) if count > 1 else "")


def _dot_name(a: DType, b: DType) -> str:
    return f"dot_{c_type(a)}_{c_type(b)}"


def _dot_function(a: DType, b: DType, target: GpuTarget) -> list[str]:
    """The 4-way dot product, as one instruction where the device offers it."""
    left, right = f"as_{c_type(a)}4(a)", f"as_{c_type(b)}4(b)"
    if target.capability >= _DP4A:
        types = ".".join("s32" if dtype.kind == "i" else "u32" for dtype in (a, b))
        body = [
            f'  asm("dp4a.{types} %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b));',
            "  return total;",
        ]
    else:
        body = [
            "#ifdef __opencl_c_integer_dot_product_input_4x8bit",
            f"  return (uint)total + dot({left}, {right});",
            "#else",
            f"  int4 p = convert_int4({left}) * convert_int4({right});",
            "  return (uint)total + (p.x + p.y + p.z + p.w);",
            "#endif",
        ]
    return [f"int {_dot_name(a, b)}(uint a, uint b, int total) {{", *body, "}"]


def _kernel(name: str, function: GpuFunction, k: OpenClBuilder) -> str:
    """A scalar argument is one parameter, and a pointer two: a buffer and an offset in bytes."""
    parameters: list[str] = []

    def parameter(argument: Value | Pointer) -> Any:
        label = f"a{len(parameters)}"
        if isinstance(argument, Value):
            parameters.append(f"{c_type(argument.dtype)} {label}")
            return (label,)
        parameters.append(f"__global uchar *{label}, ulong {label}_offset")
        return k.name("__global uchar *", f"{label} + {label}_offset")

    function.emit(k, parameter)
    size = f"__attribute__((reqd_work_group_size({function.threads}, 1, 1)))"
    head = f"__kernel {size} void {name}({', '.join(parameters)}) {{"
    return "\n".join([head, *k.declarations, *k.lines, "}"])


def print_program(functions: dict[str, GpuFunction], target: GpuTarget) -> str:
    """The source of one program with a kernel for each function, by its name."""
    helpers: dict[str, str] = {}
    kernels = [_kernel(name, f, OpenClBuilder(target, f, helpers)) for name, f in functions.items()]
    bytes_ = np.dtype("int8"), u8
    lines = [
        "#pragma OPENCL FP_CONTRACT OFF",
        "float widen_half(ushort x) { return vload_half(0, (half *)&x); }",
        "ushort narrow_half(float x) { ushort y; vstore_half_rte(x, 0, (half *)&y); return y; }",
        *(line for a in bytes_ for b in bytes_ for line in _dot_function(a, b, target)),
    ]
    return "\n".join([*lines, *helpers.values(), *kernels, ""])
