"""The kernel language's basic operations as LLVM IR, for any processor."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import ArrayLike

from zeropoint.lang import Builder, Operand, Pointer, Value, Variable, boolean, i32, u8
from zeropoint.lang.builder import COMPARISONS
from zeropoint.lang.types import DType

from .printer import Printer, literal

POINTER = ir.PointerType()
VOID = ir.VoidType()

_FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_BITWISE = {"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor", "<<": "shl"}
_INSTRUCTIONS = {
    "f": {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"},
    "i": _BITWISE | {"/": "sdiv", "%": "srem", ">>": "ashr"},
    "u": _BITWISE | {"/": "udiv", "%": "urem", ">>": "lshr"},
    "b": _BITWISE,
}
_PREDICATES = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


def _comparison(op: str, kind: str) -> str:
    if kind == "f":
        return "fcmp une" if op == "!=" else f"fcmp o{_PREDICATES[op]}"
    sign = "" if op in ("==", "!=") else "s" if kind == "i" else "u"
    return f"icmp {sign}{_PREDICATES[op]}"


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if lanes > 1:
        return ir.VectorType(llvm_type(dtype), lanes)
    if dtype.kind == "f":
        return _FLOAT_TYPES[dtype.itemsize]
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


@functools.cache
def _one_lane(dtype: DType) -> Any:
    return ir.VectorType(llvm_type(dtype), 1)


def mangled(value: Value) -> str:
    """The value's type as overloaded intrinsics spell it, such as `v16i32`."""
    element = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


@functools.lru_cache(maxsize=4096)
def _constant(dtype: DType, content: bytes) -> Any:
    numbers = np.frombuffer(content, dtype).tolist()
    return literal(llvm_type(dtype, len(numbers)), numbers)


@functools.lru_cache(maxsize=1024)
def _integer(dtype: DType, number: int) -> Any:
    return _constant(dtype, np.asarray(number).astype(dtype).tobytes())


class _Slot(Variable):
    """A stack slot, which LLVM turns into a register."""

    def __init__(self, k: "LlvmBuilder", initial: Value) -> None:
        self._k, self._dtype, self._lanes = k, initial.dtype, initial.lanes
        self._type = llvm_type(initial.dtype, initial.lanes)
        self._slot = k._allocations.slot(self._type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._k, self._k.ir.read(self._type, self._slot), self._dtype, self._lanes)

    def set(self, value: Operand) -> None:
        self._k.ir.write(self._slot, self._k.value(value, self._dtype, self._lanes).handle)


class LlvmBuilder(Builder):
    """Appends to one LLVM function."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._allocations = Printer(function.append_basic_block(), "s")
        self.ir = Printer(function.append_basic_block(), "v")
        self._allocations.position_before(self._allocations.branch(self.ir.block))
        self._empty = function.module.add_metadata([])

    def allocate(self, kind: Any) -> Any:
        return self._allocations.alloca(kind)

    def invoke(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an intrinsic on LLVM values."""
        module = self.function.module
        declared = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(result, [argument.type for argument in arguments]), name
        )
        return self.ir.apply(declared, arguments)

    def intrinsic(self, name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
        handles = (argument.handle for argument in arguments)
        return Value(self, self.invoke(name, llvm_type(dtype, lanes), *handles), dtype, lanes)

    def overloaded(self, name: str, *arguments: Value) -> Value:
        """Call an intrinsic whose result and arguments all have one type."""
        first = arguments[0]
        return self.intrinsic(f"{name}.{mangled(first)}", first.dtype, first.lanes, *arguments)

    def constant(self, values: ArrayLike, dtype: DType) -> Value:
        if isinstance(values, list) and len(values) == 1 and type(values[0]) is int:
            return Value(self, _integer(dtype, values[0]), dtype)
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(dtype)
        return Value(self, _constant(dtype, array.tobytes()), dtype, array.size)

    def operate(self, op: str, a: Value, b: Value) -> Value:
        kind = a.dtype.kind
        if op in COMPARISONS:
            mask = llvm_type(boolean, a.lanes)
            compared = self.ir.binary(_comparison(op, kind), mask, a.handle, b.handle)
            return Value(self, compared, boolean, a.lanes)
        if op in ("min", "max"):
            if kind == "f":
                return self.choose(a < b if op == "min" else a > b, a, b)
            return self.overloaded(f"llvm.{'s' if kind == 'i' else 'u'}{op}", a, b)
        first = a.handle
        result = self.ir.binary(_INSTRUCTIONS[kind][op], first.type, first, b.handle)
        return Value(self, result, a.dtype, a.lanes)

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        return Value(self, self.ir.choose(condition.handle, a.handle, b.handle), a.dtype, a.lanes)

    def cast(self, value: Value, dtype: DType) -> Value:
        source = value.dtype
        if dtype == boolean:
            return value.ne(0)
        if source.kind == "f" and dtype.kind == "f":
            name = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        elif source.kind == "f":
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            if source.itemsize < 4:
                return value.cast(i32).cast(dtype)
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif source == boolean or dtype.itemsize > source.itemsize:
            name = "sext" if source.kind == "i" else "zext"
        else:
            name = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        converted = self.ir.convert(name, value.handle, llvm_type(dtype, value.lanes))
        return Value(self, converted, dtype, value.lanes)

    def view(self, value: Value, dtype: DType) -> Value:
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        viewed = self.ir.convert("bitcast", value.handle, llvm_type(dtype, lanes))
        return Value(self, viewed, dtype, lanes)

    def _vector(self, value: Value) -> Any:
        """The value as an LLVM vector, even if it has one lane."""
        if value.lanes > 1:
            return value.handle
        return self.ir.convert("bitcast", value.handle, _one_lane(value.dtype))

    def _shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        first, kind = self._vector(a), llvm_type(a.dtype, len(lanes))
        result = self.ir.pick(kind, first, first if b is a else self._vector(b), lanes)
        return Value(self, result, a.dtype, len(lanes))

    def shuffle(self, value: Value, lanes: Sequence[int]) -> Value:
        return self._shuffle(value, value, lanes)

    def concat(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        half = 1 << (len(values) - 1).bit_length() - 1
        a, b = self.concat(values[:half]), self.concat(values[half:])
        width = max(a.lanes, b.lanes)
        lanes = [*range(a.lanes), *range(width, width + b.lanes)]
        return self._shuffle(a.repeat(width), b.repeat(width), lanes)

    def math(self, function: str, *values: Value) -> Value:
        return self.overloaded(f"llvm.{function}", *self._match(*values))

    def advance(self, pointer: Pointer, offset: Value) -> Pointer:
        element = llvm_type(u8 if pointer.dtype == boolean else pointer.dtype)
        moved = self.ir.element(element, pointer.handle, offset.handle)
        return Pointer(self, moved, pointer.dtype, pointer.padded, pointer.constant)

    def load(self, pointer: Pointer, lanes: int) -> Value:
        kind = llvm_type(pointer.dtype, lanes)
        loaded = self.ir.read(kind, pointer.handle, invariant=pointer.constant)
        return Value(self, loaded, pointer.dtype, lanes)

    def store(self, pointer: Pointer, value: Value) -> None:
        self.ir.write(pointer.handle, value.handle)

    def var(self, initial: Value) -> Variable:
        return _Slot(self, initial)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        self.ir.cbranch(self.value(condition, boolean).handle, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(after)
        self.ir.position_at_end(after)

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = (self.function.append_basic_block() for _ in range(3))
        self.ir.branch(head)
        self.ir.position_at_end(head)
        self.ir.cbranch(condition().handle, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(head)
        self.ir.position_at_end(after)
