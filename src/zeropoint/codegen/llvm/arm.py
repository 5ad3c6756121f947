"""The 64-bit Arm instructions behind the kernel language's primitives."""

from typing import Any

from llvmlite import ir

from zeropoint.lang import Pointer, Size, Value, i8, i16, i32, i64, u8, u16
from zeropoint.lang.types import DType

from .core import VOID, llvm_type, mangled
from .vector import VectorBuilder


class NeonBuilder(VectorBuilder):
    """NEON, with the dot product instructions where the target has them."""

    vector_constraint = "w"

    def pause(self) -> None:
        # `yield` does nothing on most cores, while a barrier waits some tens of cycles.
        self.invoke("llvm.aarch64.isb", VOID, self.constant(15, i32).handle)

    def _neon(self, name: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """Call an intrinsic that is overloaded on its result. LLVM completes the name."""
        suffix = f"v{lanes}{dtype.name}.{mangled(operands[-1])}"
        return self.intrinsic(f"llvm.aarch64.neon.{name}.{suffix}", dtype, lanes, *operands)

    def round(self, value: Value) -> Value:
        return self.piecewise(lambda part: self._neon("fcvtns", i32, 4, part), value)

    def pack(self, low: Value, high: Value, dtype: DType) -> Value:
        name = "sqxtn" if dtype.kind == "i" else "sqxtun"
        return self.concat([self._neon(name, dtype, half.lanes, half) for half in (low, high)])

    def high_product(self, a: Value, b: Value) -> Value:
        return self.piecewise(lambda *v: self._neon("sqrdmulh", i32, 4, *v), *self._match(a, b))

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        depth = a.lanes // total.lanes
        if total.dtype.kind == "f" and depth == 1:
            return self.math("fma", a, b, total)
        if total.dtype != i32 or not a.dtype.itemsize == b.dtype.itemsize <= 2:
            return super().dot(total, a, b)
        if a.dtype.itemsize == 1 and depth == 4:
            return self.piecewise(self._dot_quads, total, a, b)
        if a.dtype.itemsize == 1 and depth == 2:
            # One product fits 16 bits but −128 · −128 twice does not, so the sum must widen.
            return self._add_pairs(total, self._multiply_bytes(a, b))
        if (a.dtype, depth) == (i16, 2) and b.handle == self.value(1, b.dtype, b.lanes).handle:
            return self._add_pairs(total, a)
        if depth == 2:
            products = a.cast(i32) * b.cast(i32)
            return total + (products[0::2] + products[1::2])
        return super().dot(total, a, b)

    def _multiply_bytes(self, a: Value, b: Value) -> Value:
        words = u16 if a.dtype == b.dtype == u8 else i16
        return a.cast(words) * b.cast(words)

    def _add_pairs(self, total: Value, words: Value) -> Value:
        name = "saddlp" if words.dtype == i16 else "uaddlp"
        return total + self.piecewise(lambda part: self._neon(name, i32, 4, part), words)

    def _dot_quads(self, total: Value, a: Value, b: Value) -> Value:
        features = self.target.features
        if a.dtype == b.dtype and "dotprod" in features:
            # Kernels spread `a`, and only the last operand can come from a lane.
            return self._neon("sdot" if a.dtype == i8 else "udot", i32, 4, total, b, a)
        if a.dtype != b.dtype and "dotprod" in features:
            unsigned, signed = (a, b) if a.dtype == u8 else (b, a)
            if "i8mm" in features:
                return self._neon("usdot", i32, 4, total, unsigned, signed)
            # u = (u − 128) + 128, and 128·s is subtracted as −128·s.
            excess = self._dot_quads(self.value(0, i32, 4), self.value(-128, i8, 16), signed)
            return self._dot_quads(total - excess, (unsigned ^ 128).view(i8), signed)
        pairs = self._add_pairs(self.value(0, i32, 8), self._multiply_bytes(a, b))
        return total + self._neon("addp", i32, 4, *pairs.split(4))

    def dot_square(self, total: Value, a: Value, b: Value) -> Value:
        if self.target.dot_square and (a.dtype, b.dtype, a.lanes) == (i8, i8, 16):
            return self._neon("smmla", i32, 4, total, a, b)
        return super().dot_square(total, a, b)

    def pick(self, table: Value, indices: Value) -> Value:
        return self.piecewise(lambda part: self._neon("tbl1", u8, 16, table, part), indices)

    def look_up_bytes(self, table: Pointer, codes: Value) -> Value:
        """Each instruction covers 64 entries, and `tbx` leaves the other lanes as they are."""
        rows = self.table_registers(table, 256)

        def look_up(part: Value) -> Value:
            found = self._neon("tbl4", u8, 16, *rows[:4], part)
            for first in (4, 8, 12):
                found = self._neon("tbx4", u8, 16, found, *rows[first:][:4], part ^ 16 * first)
            return found

        return self.piecewise(look_up, codes)


class _Scalable(ir.Type):  # type: ignore[misc]
    """An SVE register, which holds some multiple of `lanes` elements."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes

    def _to_string(self) -> str:
        return f"<vscale x {self.lanes} x {self.element}>"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


_BYTES, _PREDICATE = _Scalable(llvm_type(u8), 16), _Scalable(ir.IntType(1), 16)


class Sve2Builder(NeonBuilder):
    """Adds predicated memory access.

    Values stay in the first 128 bits of each register, which NEON shares, so the code is
    correct for every vector length.
    """

    def _widen(self, register: Value) -> Any:
        rest, start = ir.Constant(_BYTES, ir.Undefined), self.constant(0, i64).handle
        return self.invoke("llvm.vector.insert.nxv16i8.v16i8", _BYTES, rest, register.handle, start)

    def _first_lanes(self, register: Any) -> Value:
        kind, start = llvm_type(u8, 16), self.constant(0, i64).handle
        lanes = self.invoke("llvm.vector.extract.v16i8.nxv16i8", kind, register, start)
        return Value(self, lanes, u8, 16)

    def look_up_bytes(self, table: Pointer, codes: Value) -> Value:
        """On small cores, whose `tbl` of four registers is slow: a `tbx` for each register.

        Longer registers go round the table more than once, which changes nothing.
        """
        if not self.target.models:
            return super().look_up_bytes(table, codes)

        def load() -> tuple[Any, list[Any]]:
            length = self.intrinsic("llvm.vscale.i64", i64, 1) * 16
            places = (table + (length * row & 255) for row in range(16))
            rows = [self.ir.load(place.handle, align=1, typ=_BYTES) for place in places]
            return self._widen(length.cast(u8).repeat(16)), rows

        step, rows = self.once(table, load)

        def look_up(part: Value) -> Value:
            found = index = self._widen(part)
            for row in rows:
                found = self.invoke("llvm.aarch64.sve.tbx.nxv16i8", _BYTES, found, row, index)
                index = self.ir.sub(index, step)
            return self._first_lanes(found)

        return self.piecewise(look_up, codes)

    def _predicates(self, value: Value, count: Size) -> list[tuple[int, Any]]:
        """The offset of each register's worth of the value's bytes, and which of those exist."""
        size = value.lanes * value.dtype.itemsize
        live = self.value(count * value.dtype.itemsize, i64)
        name = "llvm.aarch64.sve.whilelt.nxv16i1.i64"
        predicates = []
        for start in range(0, size, 16):
            stop = self.min(live, min(start + 16, size))
            bounds = self.constant(start, i64).handle, stop.handle
            predicates.append((start, self.invoke(name, _PREDICATE, *bounds)))
        return predicates

    def load_part(
        self, pointer: Pointer, skip: Size | None, count: Size | None, fill: Value
    ) -> Value:
        if pointer.padded or skip is not None or not isinstance(count, Value):
            return super().load_part(pointer, skip, count, fill)
        name, source = "llvm.aarch64.sve.ld1.nxv16i8", pointer.view(u8)
        parts = [
            self._first_lanes(self.invoke(name, _BYTES, live, (source + start).handle))
            for start, live in self._predicates(fill, count)
        ]
        loaded = self.concat(parts).view(fill.dtype)[: fill.lanes]
        return self.choose(self.lane_mask(fill.lanes, None, count), loaded, fill)

    def store_part(self, pointer: Pointer, value: Value, count: Size) -> None:
        if not isinstance(count, Value):
            super().store_part(pointer, value, count)
            return
        content, destination = value.view(u8), pointer.view(u8)
        for start, live in self._predicates(value, count):
            part, place = self._widen(content[start:].repeat(16)), destination + start
            self.invoke("llvm.aarch64.sve.st1.nxv16i8", VOID, part, live, place.handle)
