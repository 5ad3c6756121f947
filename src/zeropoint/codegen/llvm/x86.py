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
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u64,
    unsigned,
)
from zeropoint.lang.types import DType
from zeropoint.target import Target

from . import half
from .core import VOID, llvm_type, mangled
from .generic import GenericBuilder
from .vector import VectorBuilder

#: Per register width, the pattern of an intrinsic's name.
_FAMILY = {16: "llvm.x86.sse2.{}", 32: "llvm.x86.avx2.{}", 64: "llvm.x86.avx512.{}.512"}
_PACKS = {i16: "packssdw", u16: "packusdw", i8: "packsswb", u8: "packuswb"}


class Sse2Builder(VectorBuilder):
    """What every 64-bit x86 CPU has."""

    vector_constraint = "v"

    def attributes(self) -> dict[str, str]:
        bits = str(8 * self.target.vector_bytes)
        return super().attributes() | {"min-legal-vector-width": bits, "prefer-vector-width": bits}

    def pause(self) -> None:
        self.invoke("llvm.x86.sse2.pause", VOID)

    def cast(self, value: Value, dtype: DType) -> Value:
        if f16 not in (value.dtype, dtype):
            return super().cast(value, dtype)
        if f32 not in (value.dtype, dtype):
            single = half.round_to_odd(self, value) if value.dtype == f64 else value.cast(f32)
            return single.cast(dtype)
        if "f16c" in self.target.features:
            return super().cast(value, dtype)
        return half.to_half(self, value) if dtype == f16 else half.from_half(self, value)

    def math(self, function: str, *values: Value) -> Value:
        """Generated code calls no library, as LLVM would for an instruction that is missing."""
        assert function != "fma" or self.target.fma, "this target has no fused multiply-add"
        if function != "floor" or "sse4.1" in self.target.features:
            return super().math(function, *values)
        (x,) = values
        # From this size on, floats are whole; so adding it rounds the fraction away.
        whole, size, bits = 2.0 ** np.finfo(x.dtype).nmant, self.math("fabs", x), unsigned(x.dtype)
        sign = x.view(bits) ^ size.view(bits)
        nearest = ((size + whole - whole).view(bits) | sign).view(x.dtype)
        return self.select(size < whole, self.select(nearest > x, nearest - 1.0, nearest), x)

    def round(self, value: Value) -> Value:
        return self.piecewise(self._convert, value)

    def _convert(self, register: Value) -> Value:
        name = "llvm.x86.sse2.cvtps2dq" if register.lanes == 4 else "llvm.x86.avx.cvt.ps2dq.256"
        return self.intrinsic(name, i32, register.lanes, register)

    def pack(self, low: Value, high: Value, dtype: DType) -> Value:
        width = self.target.vector_bytes
        if width == 16 and dtype == u16:
            # SSE2 packs only to signed words.
            centred = (self.max(part, 0) - 2**15 for part in (low, high))
            return self.pack(next(centred), next(centred), i16).view(u16) ^ 2**15
        name = _FAMILY[width].format(_PACKS[dtype]) + (".128" if width == 16 else "")
        return self.intrinsic(name, dtype, self.lanes(dtype), low, high)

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

    def look_up_bytes(self, table: Pointer, codes: Value) -> Value:
        return GenericBuilder.lookup(self, table, codes)


class Avx2Builder(Sse2Builder):
    """Adds byte shuffles, gathers, and masked access to whole 4-byte words."""

    def lookup(self, table: Pointer, codes: Value) -> Value:
        size = table.dtype.itemsize
        shuffled = size == codes.dtype.itemsize == 1
        # A gather reads 4 bytes for each entry, and so past the end of narrower ones.
        gathered = size == 4 or (size < 4 and table.padded)
        if shuffled or not gathered or codes.lanes < 4:
            return super().lookup(table, codes)
        indices = codes.view(unsigned(codes.dtype)).cast(i32)
        words = self.piecewise(lambda part: self._gather(table, part), indices)
        return words.cast(unsigned(table.dtype)).view(table.dtype)

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        if (total.dtype, a.dtype, b.dtype, a.lanes) != (i16, u8, i8, 2 * total.lanes):
            return super().dot(total, a, b)
        # This saturates, which is why it serves only where the caller asks for 16-bit sums.
        width = self.target.vector_bytes
        name = _FAMILY[width].format("pmadd.ub.sw" if width == 32 else "pmaddubs.w")
        return total + self.piecewise(lambda *v: self.intrinsic(name, i16, width // 2, *v), a, b)

    def pick(self, table: Value, indices: Value) -> Value:
        """A byte shuffle reaches only 16 entries, so each 16 get their own."""
        name, lanes = _FAMILY[self.target.vector_bytes].format("pshuf.b"), self.lanes(u8)

        def pick_from(entries: Value, part: Value) -> Value:
            if entries.lanes == 16:
                return self.intrinsic(name, u8, lanes, entries.repeat(lanes), part)
            middle = entries.lanes // 2
            low, high = (pick_from(side, part) for side in entries.split(middle))
            return self.select((part & middle).ne(0), high, low)

        return self.piecewise(lambda part: pick_from(table, part), indices)

    def high_product(self, a: Value, b: Value) -> Value:
        """The widening multiply takes every other lane, so even and odd ones go apart."""

        def multiply(*operands: Value) -> Value:
            x, y = (operand.view(i64) for operand in operands)
            even = ((x << 32 >> 32) * (y << 32 >> 32) + 2**30).view(u64) >> 31
            odd = ((x >> 32) * (y >> 32) + 2**30) << 1
            odd_lanes = self.constant([0, 1] * x.lanes, boolean)
            return self.select(odd_lanes, odd.view(i32), even.view(i32))

        a, b = self._match(a, b)
        return super().high_product(a, b) if a.lanes == 1 else self.piecewise(multiply, a, b)

    def _gather(self, table: Pointer, indices: Value) -> Value:
        zero, every_lane = self.value(0, i32, 8), self.value(-1, i32, 8)
        scale = self.constant(table.dtype.itemsize, i8)
        return self._access("llvm.x86.avx2.gather.d.d.256", zero, table, indices, every_lane, scale)

    def _access(self, name: str, *operands: Value | Pointer) -> Value:
        """Call an intrinsic that reads memory and gives a register of 4-byte words."""
        lanes = self.lanes(i32)
        handles = (operand.handle for operand in operands)
        return Value(self, self.invoke(name, llvm_type(i32, lanes), *handles), i32, lanes)

    def look_up_bytes(self, table: Pointer, codes: Value) -> Value:
        """Shuffle each row of 16 entries by the low nibble; the top bit picks a half.

        A shuffle gives 0 for a negative index, so an index that falls by 16 each row takes part
        up to its own row. Each row holds its difference from the one before, and these add up.
        """

        def differences() -> list[Value]:
            rows = [table.load(start, 16).repeat(32) for start in range(0, 256, 16)]
            rows = [row ^ rows[i - 1] if i % 8 else row for i, row in enumerate(rows)]
            # For few codes, each half of a register serves one half of the table.
            return rows + [self.concat([rows[i][:16], rows[8 + i][:16]]) for i in range(8)]

        changes, name = self.once(table, differences), "llvm.x86.avx2.pshuf.b"

        def look_up(part: Value) -> Value:
            index, firsts = part.repeat(32) & 127, (0, 8) if part.lanes > 16 else (16,)
            sums = [self.value(0, u8, 32) for _ in firsts]
            for row in range(8):
                for i, first in enumerate(firsts):
                    sums[i] ^= self.intrinsic(name, u8, 32, changes[first + row], index)
                index = self.overloaded("llvm.ssub.sat", index, self.value(16, u8, 32))
            low, high = (half[: part.lanes] for half in self.concat(sums).split(16 * len(sums)))
            return self.select(part.view(i8) < 0, high, low)

        return self.concat([look_up(part) for part in codes.split(32)])

    def load_masked(self, pointer: Pointer, mask: Value, fill: Value) -> Value:
        arguments = pointer.handle, mask.handle, fill.handle
        loaded = self.invoke(f"llvm.masked.load.{mangled(fill)}.p0", fill.handle.type, *arguments)
        return Value(self, loaded, fill.dtype, fill.lanes)

    def store_masked(self, pointer: Pointer, mask: Value, value: Value) -> None:
        arguments = value.handle, pointer.handle, mask.handle
        self.invoke(f"llvm.masked.store.{mangled(value)}.p0", VOID, *arguments)

    def load_part(
        self, pointer: Pointer, skip: Size | None, count: Size | None, fill: Value
    ) -> Value:
        size = fill.lanes * fill.dtype.itemsize
        static = not isinstance(skip, Value) and not isinstance(count, Value)
        if pointer.padded or static or size % 16:
            return super().load_part(pointer, skip, count, fill)
        live = self.lane_mask(fill.lanes, skip, count)
        if fill.dtype.itemsize >= 4:
            return self.load_masked(pointer, live, fill)
        if skip is not None or not isinstance(count, Value):
            return super().load_part(pointer, skip, count, fill)
        # Going through the stack would stall: a wide load cannot take its bytes from several
        # narrow stores. So whole words come masked, and the last 1 to 3 bytes one by one.
        source, length = pointer.view(u8), self.clamp(count * fill.dtype.itemsize, 0, size)
        last_word = self.var(self.constant(0, i32))
        with self.when((length & 3).ne(0)):
            for i, place in enumerate(_loose_bytes(length)):
                last_word.set(last_word.get() | source.load(place).cast(i32) << 8 * i)
        whole = self.iota(size // 4) < (length >> 2).cast(i32)
        words = self.load_masked(source, whole, last_word.get().repeat(size // 4))
        return self.choose(live, words.view(fill.dtype), fill)


def _loose_bytes(length: Value) -> tuple[Value, Value, Value]:
    """The offsets of the bytes after the last whole word. The last repeats, to make three."""
    first = length & -4
    return first, first + ((length & 3) >> 1), length - 1


class Avx512Builder(Avx2Builder):
    """Adds masked access to single bytes, and shuffles across the whole register."""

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
        return self.load_masked(pointer, self.lane_mask(fill.lanes, skip, count), fill)

    def store_part(self, pointer: Pointer, value: Value, count: Size) -> None:
        if value.lanes == 1 or (isinstance(count, int) and count.bit_count() == 1):
            super().store_part(pointer, value, count)
        else:
            self.store_masked(pointer, self.lane_mask(value.lanes, None, count), value)

    def lookup(self, table: Pointer, codes: Value) -> Value:
        if (codes.dtype.itemsize, table.dtype.itemsize) != (1, 2) or codes.lanes < 4:
            return super().lookup(table, codes)
        rows, indices = self.table_registers(table.view(u16), 256), codes.view(u8).cast(u16)
        return self.piecewise(lambda part: self._permute(rows, part), indices).view(table.dtype)

    def pick(self, table: Value, indices: Value) -> Value:
        if "avx512vbmi" not in self.target.features:
            return super().pick(table, indices)
        name = "llvm.x86.avx512.permvar.qi.512"
        return self.piecewise(lambda part: self.intrinsic(name, u8, 64, table, part), indices)

    def _gather(self, table: Pointer, indices: Value) -> Value:
        zero, every_lane = self.value(0, i32, 16), self.value(True, boolean, 16)
        scale = self.constant(table.dtype.itemsize, i32)
        name = "llvm.x86.avx512.mask.gather.dpi.512"
        return self._access(name, zero, table, indices, every_lane, scale)

    def look_up_bytes(self, table: Pointer, codes: Value) -> Value:
        rows = self.table_registers(table, 256)
        if "avx512vbmi" in self.target.features:
            return self.piecewise(lambda part: self._permute(rows, part), codes)

        def look_up(part: Value) -> Value:
            """Fetch the pair of entries that holds each code's own, then move that into place."""
            pairs, words = [row.view(u16) for row in rows], part.view(u16)
            even, odd = (self._permute(pairs, words >> shift) for shift in (1, 9))
            odd_lanes = self.constant([0, 1] * 32, boolean)
            first = self.select(odd_lanes, (odd << 8).view(u8), even.view(u8))
            second = self.select(odd_lanes, odd.view(u8), (even >> 8).view(u8))
            return self.select((part & 1).ne(0), second, first)

        return self.piecewise(look_up, codes)

    def _permute(self, rows: Sequence[Value], indices: Value) -> Value:
        """The bytes or words of 2, 4 or 8 registers at indices, whose higher bits are ignored."""
        lanes, middle = indices.lanes, len(rows) // 2
        if middle == 1:
            name = f"llvm.x86.avx512.vpermi2var.{'qi' if lanes == 64 else 'hi'}.512"
            return self.intrinsic(name, indices.dtype, lanes, rows[0], indices, rows[1])
        low, high = (self._permute(side, indices) for side in (rows[:middle], rows[middle:]))
        return self.select((indices & middle * lanes).ne(0), high, low)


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

    def load_tile(self, tile: int, pointer: Pointer, stride: Size) -> None:
        self._tile_op("tileloadd64", [tile], pointer.handle, self.value(stride, i64).handle)

    def store_tile(self, tile: int, pointer: Pointer, stride: Size) -> None:
        self._tile_op("tilestored64", [tile], pointer.handle, self.value(stride, i64).handle)

    def dot_tiles(self, total: int, a: int, b: int, activation: DType) -> None:
        self._tile_op("tdpbusd" if activation == u8 else "tdpbssd", [total, a, b])
