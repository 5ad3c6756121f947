"""What x86 and Arm share: invariants ahead of loops, saturating packs and shuffled tables."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import numpy as np
from llvmlite import ir

from zeropoint.lang import Pointer, Value, i16, i32, u8
from zeropoint.lang.types import DType
from zeropoint.target import Target

from .core import VOID
from .generic import GenericBuilder

T = TypeVar("T")


class VectorBuilder(GenericBuilder):
    #: The letter by which inline assembly asks for a vector register.
    vector_constraint: ClassVar[str]

    def __init__(self, function: Any, target: Target) -> None:
        super().__init__(function, target)
        self._prologue = self.ir.block
        self._tables: dict[tuple[Any, DType], Any] = {}

    def _in_prologue(self, operand: Value | Pointer) -> bool:
        return getattr(operand.handle, "parent", None) is self._prologue

    def _early(self, value: Value) -> AbstractContextManager[Any]:
        """Convert and spread a kernel's scalar arguments ahead of all loops.

        LLVM moves nothing out of a loop that may not run, once registers look scarce.
        """
        early = value.lanes == 1 and self._in_prologue(value)
        # `goto_block` returns to the end of a block, so it must not nest.
        early &= self.ir.block is not self._prologue
        return self.ir.goto_block(self._prologue) if early else nullcontext()

    def cast(self, value: Value, dtype: DType) -> Value:
        with self._early(value):
            return super().cast(value, dtype)

    def shuffle(self, value: Value, lanes: Sequence[int]) -> Value:
        with self._early(value):
            return super().shuffle(value, lanes)

    def settle(self, value: Value) -> None:
        # An empty instruction that reads the registers.
        handles = [register.handle for register in value.split(self.lanes(value.dtype))]
        signature = ir.FunctionType(VOID, [handle.type for handle in handles])
        self.ir.asm(signature, "", ",".join(self.vector_constraint * len(handles)), handles, True)

    def once(self, table: Pointer, prepare: Callable[[], T]) -> T:
        """A table's registers: made ahead of all loops, if it is one of the kernel's constants.

        LLVM would leave the loads in the loop, as it cannot tell that they are safe to move.
        """
        if not (table.constant and self._in_prologue(table)):
            return prepare()
        key = table.handle, table.dtype
        if key not in self._tables:
            with self.ir.goto_block(self._prologue):
                self._tables[key] = prepare()
        prepared: T = self._tables[key]
        return prepared

    @abstractmethod
    def pack(self, low: Value, high: Value, dtype: DType) -> Value:
        """Saturate two signed registers into one. Each 16 bytes take half from either."""

    @abstractmethod
    def look_up_bytes(self, table: Pointer, codes: Value) -> Value:
        """`lookup` of uint8 codes in a table of uint8."""

    def table_registers(self, table: Pointer, entries: int) -> list[Value]:
        lanes = self.lanes(table.dtype)
        return self.once(table, lambda: [table.load(i, lanes) for i in range(0, entries, lanes)])

    def _pack_all(self, parts: list[Value], dtype: DType) -> list[Value]:
        pairs = zip(parts[::2], parts[1::2] + parts[-1:], strict=False)
        return [self.pack(low, high, dtype) for low, high in pairs]

    def narrow(self, value: Value, dtype: DType, offset: Value | int = 0) -> Value:
        ratio = value.dtype.itemsize // dtype.itemsize
        if value.dtype not in (i16, i32) or ratio < 2 or value.lanes == 1:
            return super().narrow(value, dtype, offset)
        shifted = isinstance(offset, Value) or offset != 0
        if shifted and dtype.itemsize == 2:
            value = self.clamp(value, -(2**17), 2**17) + offset
        lanes = self.lanes(value.dtype)
        parts = value.repeat(-(-value.lanes // lanes) * lanes).split(lanes)
        if ratio == 4:
            parts = self._pack_all(parts, i16)
        if shifted and dtype.itemsize == 1:
            # Whatever saturates in 16 bits saturates in 8 too, with or without the offset.
            shift = offset.cast(i16) if isinstance(offset, Value) else offset
            shifts = self.value(shift, i16, self.lanes(i16))
            parts = [self.overloaded("llvm.sadd.sat", part, shifts) for part in parts]
        # Undo the packs' order: a run of 16 source bytes lands beside those of its neighbours.
        runs = np.arange(self.lanes(dtype)).reshape(-1, ratio, 16 // value.dtype.itemsize)
        order = runs.swapaxes(0, 1).ravel()
        packed = self._pack_all(parts, dtype)
        return self.concat([part.shuffle(order) for part in packed])[: value.lanes]

    def lookup(self, table: Pointer, codes: Value) -> Value:
        if not codes.dtype.itemsize == table.dtype.itemsize == 1 or codes.lanes < 4:
            return super().lookup(table, codes)
        return self.look_up_bytes(table.view(u8), codes.view(u8)).view(table.dtype)
