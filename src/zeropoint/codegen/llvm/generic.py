"""The CPU builder that uses no instruction by name, and so serves every CPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llvmlite import ir

from zeropoint.lang import CpuBuilder, Operand, Pointer, Size, Value, i32, i64
from zeropoint.lang.types import DType
from zeropoint.target import Target

from .core import POINTER, VOID, LlvmBuilder, llvm_type

WORD = llvm_type(i64)


class GenericBuilder(LlvmBuilder, CpuBuilder):
    def __init__(self, function: Any, target: Target) -> None:
        super().__init__(function)
        self.target = target

    def attributes(self) -> dict[str, str]:
        """The function attributes that the target needs."""
        return {"tune-cpu": self.target.tune}

    def piecewise(self, emit: Callable[..., Value], *values: Value) -> Value:
        """Apply `emit` to one register's worth of each value at a time.

        The values have equal sizes in bytes. A last, partial register is filled up and the
        result cut back in proportion.
        """
        size, register = values[0].lanes * values[0].dtype.itemsize, self.target.vector_bytes
        count = -(-size // register)
        parts = [
            value.repeat(count * self.lanes(value.dtype)).split(self.lanes(value.dtype))
            for value in values
        ]
        result = self.concat([emit(*registers) for registers in zip(*parts, strict=True)])
        return result[: result.lanes * size // (count * register)]

    def pinned(self, index: Value, *, each_time: bool = False) -> Value:
        # An empty instruction whose result is tied to its operand.
        result = self.ir.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [index.handle], each_time)
        return Value(self, result, i64)

    def local(self, count: int, dtype: DType) -> Pointer:
        slot = self.allocate(ir.ArrayType(llvm_type(dtype), count))
        slot.align, slot.type = self.target.vector_bytes, POINTER
        return Pointer(self, slot, dtype)

    def load_part(
        self, pointer: Pointer, skip: Size | None, count: Size | None, fill: Value
    ) -> Value:
        lanes = fill.lanes
        if pointer.padded:
            return self.choose(self.lane_mask(lanes, skip, count), self.load(pointer, lanes), fill)
        start = 0 if skip is None else self.max(skip, 0)
        stop = lanes if count is None else self.min(count, lanes)
        if isinstance(start, int) and isinstance(stop, int):
            if stop <= start:
                return fill
            live = self.load(pointer + start, stop - start)
            return self.concat([fill, live]).shuffle(
                lanes + i - start if start <= i < stop else i for i in range(lanes)
            )
        result, live_lanes = self.var(fill), self.value(stop - start, i64)
        with self.when(live_lanes.eq(lanes)):
            result.set(self.load(pointer, lanes))
        with self.when((live_lanes > 0) & (live_lanes < lanes)):
            staged = self.local(lanes, pointer.dtype)
            staged.store(0, fill)
            self._copy_few(pointer + start, staged + start, live_lanes, lanes)
            result.set(staged.load(0, lanes))
        return result.get()

    def store_part(self, pointer: Pointer, value: Value, count: Size) -> None:
        if isinstance(count, int):
            self.store(pointer, value[:count])
            return
        with self.when(count >= value.lanes):
            self.store(pointer, value)
        with self.when((count > 0) & (count < value.lanes)):
            staged = self.local(value.lanes, value.dtype)
            staged.store(0, value)
            self._copy_few(staged, pointer, count, value.lanes)

    def _copy_few(self, source: Pointer, destination: Pointer, count: Value, limit: int) -> None:
        """Copy fewer than `limit` elements, one move for each bit of the count."""
        for bit in range((limit - 1).bit_length()):
            with self.when((count & (1 << bit)).ne(0)):
                position = count & -(2 << bit)
                destination.store(position, source.load(position, 1 << bit))

    def prefetch(self, pointer: Pointer, level: int = 1) -> None:
        read, locality, data = (self.constant(n, i32).handle for n in (0, 4 - level, 1))
        self.invoke("llvm.prefetch.p0", VOID, pointer.handle, read, locality, data)

    def address(self, pointer: Pointer) -> Value:
        return Value(self, self.ir.ptrtoint(pointer.handle, WORD), i64)

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.ir.inttoptr(address.handle, POINTER), dtype)

    def either(self, condition: Value, a: Pointer, b: Pointer) -> Pointer:
        chosen = self.ir.select(condition.handle, a.handle, b.handle)
        return replace(
            a, handle=chosen, padded=a.padded and b.padded, constant=a.constant and b.constant
        )

    def _word(self, operand: Operand | Pointer) -> Any:
        word = self.address(operand) if isinstance(operand, Pointer) else operand
        return self.value(word, i64).handle

    def call(self, address: Operand, *arguments: Operand | Pointer) -> Value:
        signature = ir.FunctionType(WORD, [WORD] * len(arguments))
        function = self.ir.inttoptr(self._word(address), signature.as_pointer())
        return Value(self, self.ir.call(function, [self._word(a) for a in arguments]), i64)

    def finish(self, result: Operand | Pointer) -> None:
        self.ir.ret(self._word(result))
        self.ir.position_at_end(self.function.append_basic_block())

    def ticks(self) -> Value:
        # The time stamp counter on x86, and the virtual timer on Arm.
        return self.intrinsic("llvm.readcyclecounter", i64, 1)

    def _typed(self, pointer: Pointer) -> Any:
        """llvmlite's atomics still ask for typed pointers."""
        return self.ir.inttoptr(self._word(pointer), WORD.as_pointer())

    def atomic(self, op: str, pointer: Pointer, value: Operand) -> Value:
        old = self.ir.atomic_rmw(op, self._typed(pointer), self._word(value), "seq_cst")
        return Value(self, old, i64)

    def load_shared(self, pointer: Pointer) -> Value:
        return Value(self, self.ir.load_atomic(self._typed(pointer), "seq_cst", 8), i64)

    def publish(self, pointer: Pointer, value: Operand) -> None:
        self.ir.store_atomic(self._word(value), self._typed(pointer), "release", 8)
