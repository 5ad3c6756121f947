"""The 64-bit Arm instructions behind the kernel language's primitives."""

from typing import Any

from llvmlite import ir

from zeropoint.lang import Pointer, Size, Value, i8, i16, i32, i64, u8
from zeropoint.lang.types import DType

from .core import VOID, llvm_type, mangled
from .shuffling import ShufflingBuilder


class NeonBuilder(ShufflingBuilder):
    """NEON, with the dot product instructions where the target has them."""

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

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        depth = a.lanes // total.lanes
        if total.dtype.kind == "f" and depth == 1:
            return self.math("fma", a, b, total)
        if (total.dtype, depth) == (i32, 4) and {a.dtype, b.dtype} <= {i8, u8}:
            return self.piecewise(self._dot_quads, total, a, b)
        if (total.dtype, a.dtype, b.dtype, depth) == (i32, i16, i16, 2):
            return self.piecewise(self._dot_pairs, total, a, b)
        return super().dot(total, a, b)

    def _dot_quads(self, total: Value, a: Value, b: Value) -> Value:
        features = self.target.features
        if a.dtype != b.dtype:
            unsigned, signed = (a, b) if a.dtype == u8 else (b, a)
            if "i8mm" in features:
                return self._neon("usdot", i32, 4, total, unsigned, signed)
            # u = (u − 128) + 128, and 128·s is subtracted as −128·s.
            excess = self._dot_quads(self.value(0, i32, 4), self.value(-128, i8, 16), signed)
            return self._dot_quads(total - excess, (unsigned ^ 128).view(i8), signed)
        sign = "s" if a.dtype == i8 else "u"
        if "dotprod" in features:
            return self._neon(f"{sign}dot", i32, 4, total, a, b)
        # One product fits 16 bits but −128 · −128 twice does not, so pairs are added widening.
        halves = (v.view(i16).shuffle((0, 2, 4, 6, 1, 3, 5, 7)).view(v.dtype) for v in (a, b))
        for x, y in zip(*(value.split(8) for value in halves), strict=True):
            total += self._neon(f"{sign}addlp", i32, 4, self._neon(f"{sign}mull", i16, 8, x, y))
        return total

    def _dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        low, high = (a.cast(i32) * b.cast(i32)).split(4)
        return total + self._neon("addp", i32, 4, low, high)

    def look_up_bytes(self, table: Pointer, codes: Value) -> Value:
        """Each instruction covers 64 entries, and `tbx` leaves the other lanes as they are."""
        quarters = {start: table.load(start, 64).split(16) for start in range(0, 256, 64)}

        def look_up(part: Value) -> Value:
            found = self._neon("tbl4", u8, 16, *quarters[0], part)
            for start in (64, 128, 192):
                found = self._neon("tbx4", u8, 16, found, *quarters[start], part ^ start)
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
