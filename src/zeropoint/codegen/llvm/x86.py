"""The x86 instructions behind the kernel language's primitives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from zeropoint.lang import (
    Operand,
    Pointer,
    Size,
    Value,
    boolean,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u64,
)
from zeropoint.lang.types import DType
from zeropoint.target import Target

from .core import VOID, llvm_type, mangled
from .generic import GenericBuilder

#: Per register width, the pattern of an intrinsic's name.
_FAMILY = {16: "llvm.x86.sse2.{}", 32: "llvm.x86.avx2.{}", 64: "llvm.x86.avx512.{}.512"}
_PACKS = {i16: "packssdw", u16: "packusdw", i8: "packsswb", u8: "packuswb"}


class X86Builder(GenericBuilder):
    """SSE2 and AVX2."""

    def attributes(self) -> dict[str, str]:
        bits = str(8 * self.target.vector_bytes)
        return super().attributes() | {"min-legal-vector-width": bits, "prefer-vector-width": bits}

    def pause(self) -> None:
        self.invoke("llvm.x86.sse2.pause", VOID)

    def round(self, value: Value) -> Value:
        return self.piecewise(self._convert, value)

    def _convert(self, register: Value) -> Value:
        name = "llvm.x86.sse2.cvtps2dq" if register.lanes == 4 else "llvm.x86.avx.cvt.ps2dq.256"
        return self.intrinsic(name, i32, register.lanes, register)

    def _pack(self, parts: list[Value], dtype: DType) -> list[Value]:
        """Saturate pairs of registers into one. Each 16 bytes take half from either."""
        width = self.target.vector_bytes
        name = _FAMILY[width].format(_PACKS[dtype]) + (".128" if width == 16 else "")
        pairs = zip(parts[::2], parts[1::2] + parts[-1:], strict=False)
        return [self.intrinsic(name, dtype, self.lanes(dtype), a, b) for a, b in pairs]

    def narrow(self, value: Value, dtype: DType, offset: Value | int = 0) -> Value:
        if value.dtype not in (i16, i32) or dtype.itemsize != 1 or value.lanes == 1:
            return super().narrow(value, dtype, offset)
        lanes = self.lanes(value.dtype)
        parts = value.repeat(-(-value.lanes // lanes) * lanes).split(lanes)
        if value.dtype == i32:
            parts = self._pack(parts, i16)
        if isinstance(offset, Value) or offset:
            # Whatever saturates in 16 bits saturates in 8 too, with or without the offset.
            shift = offset.cast(i16) if isinstance(offset, Value) else offset
            shifts = self.value(shift, i16, self.lanes(i16))
            parts = [self.overloaded("llvm.sadd.sat", part, shifts) for part in parts]
        # Undo the packs' order: a run of 16 source bytes lands beside those of its neighbours.
        ratio = value.dtype.itemsize
        order = np.arange(self.target.vector_bytes).reshape(-1, ratio, 16 // ratio).swapaxes(0, 1)
        packed = self._pack(parts, dtype)
        return self.concat([part.shuffle(order.ravel()) for part in packed])[: value.lanes]

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        depth, vnni = a.lanes // total.lanes, self.target.dot.depth == 4
        if total.dtype.kind == "f" and depth == 1 and self.target.fma:
            return self.math("fma", a, b, total)
        if (total.dtype, a.dtype, b.dtype, depth) == (i32, u8, i8, 4) and vnni:
            return self.piecewise(lambda *v: self._vnni("vpdpbusd", *v), total, a, b)
        if (total.dtype, a.dtype, b.dtype, depth) == (i32, i16, i16, 2):
            if vnni:
                return self.piecewise(lambda *v: self._vnni("vpdpwssd", *v), total, a, b)
            name = _FAMILY[self.target.vector_bytes].format("pmadd.wd")
            lanes = self.lanes(i32)
            return total + self.piecewise(lambda *v: self.intrinsic(name, i32, lanes, *v), a, b)
        return super().dot(total, a, b)

    def _vnni(self, instruction: str, total: Value, a: Value, b: Value) -> Value:
        name = f"llvm.x86.avx512.{instruction}.{8 * self.target.vector_bytes}"
        return self.intrinsic(name, i32, total.lanes, total, a, b)

    def lookup(self, table: Pointer, codes: Value) -> Value:
        shuffles = "ssse3" in self.target.features and codes.lanes > 1
        if shuffles and codes.dtype.itemsize == table.dtype.itemsize == 1:
            entries = table.view(u8)
            found = self.piecewise(lambda part: self._look_up(entries, part), codes.view(u8))
            return found.view(table.dtype)
        return super().lookup(table, codes)

    def _look_up(self, table: Pointer, codes: Value) -> Value:
        """Shuffle each row of 16 entries by the low nibble, and pick by the high one's bits."""
        name = _FAMILY[self.target.vector_bytes].format("pshuf.b")
        low = codes & 15
        rows = [
            self.intrinsic(name, u8, low.lanes, table.load(start, 16).repeat(low.lanes), low)
            for start in range(0, 256, 16)
        ]
        for bit in range(4, 8):
            is_set = (codes.view(u16) << (7 - bit)).view(i8) < 0
            rows = [self.select(is_set, b, a) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        return rows[0]


class Avx512Builder(X86Builder):
    """Adds masked memory access and, with VBMI, full-width byte shuffles."""

    def _convert(self, register: Value) -> Value:
        every_lane, nearest_even = self.constant(-1, i16), self.constant(8, i32)
        arguments = register, self.value(0, i32, 16), every_lane, nearest_even
        return self.intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", i32, 16, *arguments)

    def lane_mask(self, lanes: int, skip: Size | None, count: Size | None) -> Value:
        if not 1 < lanes <= 64:
            return super().lane_mask(lanes, skip, count)

        def below(bound: Size) -> Value:
            limit = self.min(self.max(bound, 0), 64)
            if isinstance(limit, int):
                return self.constant((1 << limit) - 1, u64)
            ones = self.constant(-1, u64)
            return self.intrinsic("llvm.x86.bmi.bzhi.64", u64, 1, ones, limit.view(u64))

        bits = below(lanes if count is None else count)
        if skip is not None:
            bits &= ~below(skip)
        narrowed = self.ir.trunc(bits.handle, ir.IntType(lanes))
        return Value(self, self.ir.bitcast(narrowed, llvm_type(boolean, lanes)), boolean, lanes)

    def load_part(
        self, pointer: Pointer, skip: Size | None, count: Size | None, fill: Value
    ) -> Value:
        if fill.lanes == 1:
            return super().load_part(pointer, skip, count, fill)
        arguments = pointer.handle, self.lane_mask(fill.lanes, skip, count).handle, fill.handle
        loaded = self.invoke(f"llvm.masked.load.{mangled(fill)}.p0", fill.handle.type, *arguments)
        return Value(self, loaded, fill.dtype, fill.lanes)

    def store_part(self, pointer: Pointer, value: Value, count: Size) -> None:
        if value.lanes == 1 or (isinstance(count, int) and count.bit_count() == 1):
            super().store_part(pointer, value, count)
            return
        arguments = value.handle, pointer.handle, self.lane_mask(value.lanes, None, count).handle
        self.invoke(f"llvm.masked.store.{mangled(value)}.p0", VOID, *arguments)

    def _look_up(self, table: Pointer, codes: Value) -> Value:
        if "avx512vbmi" not in self.target.features:
            return super()._look_up(table, codes)
        quarters = [table.load(start, 64) for start in range(0, 256, 64)]
        low, high = (
            self.intrinsic("llvm.x86.avx512.vpermi2var.qi.512", u8, 64, a, codes, b)
            for a, b in (quarters[:2], quarters[2:])
        )
        return self.select(codes.view(i8) < 0, high, low)


class AmxBuilder(Avx512Builder):
    """Adds matrix tiles, through the intrinsics that name their registers."""

    def __init__(self, function: Any, target: Target) -> None:
        super().__init__(function, target)
        self._configured = False

    def configure_tiles(self, shapes: Sequence[tuple[int, int]]) -> None:
        layout = np.zeros(64, np.uint8)
        layout[0] = 1  # The palette.
        layout[16:32].view(np.uint16)[: len(shapes)] = [size for _, size in shapes]
        layout[48 : 48 + len(shapes)] = [rows for rows, _ in shapes]
        staged = self.local(64, u8)
        staged.store(0, self.constant(layout, u8))
        self.invoke("llvm.x86.ldtilecfg", VOID, staged.handle)
        self._configured = True

    def finish(self, result: Operand | Pointer) -> None:
        if self._configured:
            self.invoke("llvm.x86.tilerelease", VOID)
        super().finish(result)

    def _tile_op(self, name: str, tiles: Sequence[int], *rest: Any) -> None:
        numbers = (self.constant(tile, i8).handle for tile in tiles)
        self.invoke(f"llvm.x86.{name}", VOID, *numbers, *rest)

    def load_tile(self, tile: int, pointer: Pointer, stride: Size, *, once: bool = False) -> None:
        name = "tileloaddt164" if once else "tileloadd64"
        self._tile_op(name, [tile], pointer.handle, self.value(stride, i64).handle)

    def store_tile(self, tile: int, pointer: Pointer, stride: Size) -> None:
        self._tile_op("tilestored64", [tile], pointer.handle, self.value(stride, i64).handle)

    def zero_tile(self, tile: int) -> None:
        self._tile_op("tilezero", [tile])

    def dot_tiles(self, total: int, a: int, b: int, activation: DType) -> None:
        self._tile_op("tdpbusd" if activation == u8 else "tdpbssd", [total, a, b])
