"""What the kernel language adds on a GPU: groups of threads, shared memory and tensor cores.

A GPU loads a vector in one instruction only from an address that is a multiple of its size.
Kernels need not care: the builder follows the powers of two that divide each offset, and uses
the widest accesses that it can prove aligned.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from zeropoint.target.gpu import GpuTarget

from .builder import Builder
from .kernel import bind
from .types import DType, i32, u8, u16, u32, u64
from .values import Operand, Pointer, Size, Value

#: The bytes of the widest access.
WIDEST = 16
#: The threads that share one matrix tile.
WARP = 32
#: The values of up to so many threads are merged in one round, and those of more in a tree.
_GATHERED = 8


class Address(NamedTuple):
    """The handle of a pointer on a GPU."""

    #: The code generator's own.
    raw: Any
    #: A power of two that divides the address, at most `WIDEST`.
    alignment: int
    shared: bool = False


class GpuBuilder(Builder):
    """Describes the work of one thread."""

    def __init__(self, target: GpuTarget, function: "GpuFunction") -> None:
        self.target, self.threads, self.index = target, function.threads, function.index
        self._factors: dict[Value, int] = {}

    # What a code generator provides.

    @abstractmethod
    def thread(self) -> Value:
        """The thread's number in its group."""

    @abstractmethod
    def group(self) -> Value:
        """The group's number in the launch."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait for the whole group, and for its writes to shared memory. No thread may skip it."""

    @abstractmethod
    def reserve(self, nbytes: int) -> Any:
        """The raw address of new, fully aligned shared memory."""

    @abstractmethod
    def displace(self, pointer: Pointer, offset: Value) -> Any:
        """The raw address `offset` elements on."""

    @abstractmethod
    def low_bits(self, pointer: Pointer) -> Value:
        """The address's remainder by 4, as an index."""

    @abstractmethod
    def read(self, pointer: Pointer, lanes: int) -> Value:
        """One aligned load, of a power of two of bytes up to `WIDEST`."""

    @abstractmethod
    def write(self, pointer: Pointer, value: Value) -> None:
        """One aligned store, likewise."""

    def await_inputs(self) -> None:
        """Wait for the launches before, on a device that starts a launch before they end."""

    def dot_tiles(self, total: Value, a: Value, b: Value) -> Value:
        """total[16][8] + a[16][32] · b[32][8] over a whole warp, where `target.tensor_cores`.

        The thread 4g + t holds, for j = 4t to 4t + 3, the bytes a[g][j], a[g + 8][j],
        a[g][j + 16] and a[g + 8][j + 16]; the bytes b[j][g] and b[j + 16][g]; and the int32
        total[g][2t], total[g][2t + 1], total[g + 8][2t] and total[g + 8][2t + 1].
        Operands of half the length have only the first 16 terms.
        """
        raise NotImplementedError

    # Alignment.

    def factor(self, operand: Operand) -> int:
        """A power of two, at most `WIDEST`, that is known to divide the number."""
        if isinstance(operand, Value):
            return self._factors.get(operand, 1)
        return min(operand & -operand or WIDEST, WIDEST) if isinstance(operand, int) else 1

    def _note(self, value: Value, factor: int) -> Value:
        if factor > self.factor(value) and value.lanes == 1 and value.dtype == self.index:
            self._factors[value] = min(factor, WIDEST)
        return value

    def value(self, operand: Operand, dtype: DType, lanes: int | None = None) -> Value:
        return self._note(super().value(operand, dtype, lanes), self.factor(operand))

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        result = super().binary(op, a, b)
        if op == "*":
            return self._note(result, self.factor(a) * self.factor(b))
        if op in ("+", "-", "%", "min", "max"):
            return self._note(result, min(self.factor(a), self.factor(b)))
        return result

    def select(self, condition: Value | bool, a: Operand, b: Operand) -> Value:
        return self._note(super().select(condition, a, b), min(self.factor(a), self.factor(b)))

    @contextmanager
    def loop(self, start: Size, stop: Size | None = None, step: Size = 1) -> Iterator[Value]:
        with super().loop(start, stop, step) as position:
            first = 0 if stop is None else start
            yield self._note(position, min(self.factor(first), self.factor(step)))

    # Memory.

    def shared(self, count: int, dtype: DType) -> Pointer:
        """An array that the threads of a group have in common."""
        return Pointer(self, Address(self.reserve(count * dtype.itemsize), WIDEST, True), dtype)

    def advance(self, pointer: Pointer, offset: Value) -> Pointer:
        address = pointer.handle
        alignment = min(address.alignment, self.factor(offset) * pointer.dtype.itemsize)
        moved = Address(self.displace(pointer, offset), alignment, address.shared)
        return replace(pointer, handle=moved)

    def _accesses(self, pointer: Pointer, lanes: int) -> Iterator[tuple[int, int]]:
        """The first lane and the lanes of each aligned access."""
        widest, start = max(pointer.handle.alignment // pointer.dtype.itemsize, 1), 0
        while start < lanes:
            count = min(widest, 1 << (lanes - start).bit_length() - 1)
            yield start, count
            start += count

    def load(self, pointer: Pointer, lanes: int) -> Value:
        return self.concat([self.read(pointer + i, n) for i, n in self._accesses(pointer, lanes)])

    def store(self, pointer: Pointer, value: Value) -> None:
        if _straddles_words(pointer, value):
            self._store_by_words(pointer.view(u8), value.view(u32))
            return
        for start, count in self._accesses(pointer, value.lanes):
            self.write(pointer + start, value[start : start + count])

    def _store_by_words(self, pointer: Pointer, words: Value) -> None:
        """The bytes before the first aligned word, the words, and the bytes after them."""
        head = -self.low_bits(pointer) & 3
        *body, last = self.skip_bytes(self.concat([words, words[0]]), head).split(1)

        def put(condition: Value | bool, offset: Size, bits: Value, dtype: DType) -> None:
            with self.when(condition):
                self.write((pointer + offset).view(dtype), bits.cast(dtype))

        odd, tail, end = head & 1, 4 - head, head + 4 * len(body)
        put(odd.ne(0), 0, words[0], u8)
        put(head >= 2, odd, words[0] >> (odd * 8).cast(u32), u16)
        for i, word in enumerate(body):
            put(True, head + 4 * i, word, u32)
        put(head.eq(0), end, last, u32)
        put((tail & 2).ne(0), end, last, u16)
        put(odd.ne(0), 4 * words.lanes - 1, words[words.lanes - 1] >> 24, u8)

    def load_if(self, condition: Value | bool, pointer: Pointer, fill: Value) -> Value:
        """As many elements as `fill` has, or `fill` itself without touching memory."""
        if not isinstance(condition, Value):
            return self.load(pointer, fill.lanes) if condition else fill
        # Whole words cross the branch without being taken apart.
        carrier = u32 if fill.lanes * fill.dtype.itemsize % 4 == 0 else fill.dtype
        result = self.var(fill.view(carrier))
        with self.when(condition):
            result.set(self.load(pointer, fill.lanes).view(carrier))
        return result.get().view(fill.dtype)

    def _granule(self, lanes: int, *bounds: Size | None) -> int:
        """The lanes that the bounds cannot separate."""
        return min(self.factor(size) for size in (lanes, *bounds) if size is not None)

    def load_part(
        self, pointer: Pointer, skip: Size | None, count: Size | None, fill: Value
    ) -> Value:
        granule, parts = self._granule(fill.lanes, skip, count), []
        for start in range(0, fill.lanes, granule):
            live = both(skip is None or skip <= start, count is None or count > start)
            parts.append(self.load_if(live, pointer + start, fill[start : start + granule]))
        return self.concat(parts)

    def store_part(self, pointer: Pointer, value: Value, count: Size) -> None:
        if isinstance(count, int):
            self.store(pointer, value[:count])
            return
        granule, partial = self._granule(value.lanes, count), None
        if _straddles_words(pointer, value):
            with self.when(count >= value.lanes):
                self.store(pointer, value)
            partial = count < value.lanes
        with self.when(True if partial is None else partial):
            for start in range(0, value.lanes, granule):
                with self.when(count > start):
                    self.store(pointer + start, value[start : start + granule])

    # Primitives.

    def position(self) -> Value:
        """The thread's number in the launch."""
        return self.group() * self.threads + self.thread()

    def permute(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """Four of the eight bytes of two 4-byte values."""
        return self.concat([a.view(u8), b.view(u8)]).shuffle(lanes).view(a.dtype)

    def round_to_codes(self, steps: Value, dtype: DType, offset: Value | int) -> Value:
        """`narrow` after `round`, for results that are known to fit 8- or 16-bit codes."""
        # Adding 1.5·2²³ leaves the nearest integer in the lowest bits.
        return ((steps + 1.5 * 2**23).view(i32) + offset).cast(dtype)

    def skip_bytes(self, words: Value, count: Value) -> Value:
        """One word fewer than given, from byte `count` on, which is at most 3."""
        pairs = (words[i : i + 2].view(u64) for i in range(words.lanes - 1))
        return self.concat([(pair >> (count * 8).cast(u64)).cast(u32) for pair in pairs])

    def combine(
        self,
        merge: Callable[[Value, Value], Value],
        value: Value,
        parts: Size,
        spacing: Size = 1,
    ) -> Value:
        """Merge the values of `parts` threads, `spacing` apart, and give all of them the result.

        Both are powers of two, and their product divides the group. No thread may skip it.
        """
        if isinstance(parts, int) and parts == 1:
            return value
        thread = self.thread()
        distance = thread & (parts - 1) * spacing
        first = thread - distance
        # Each piece has a board of its own, so that neighbouring threads use different banks.
        lanes = min(value.lanes, WIDEST // value.dtype.itemsize)
        boards = [self.shared(self.threads * lanes, value.dtype) for _ in value.split(lanes)]

        def post(value: Value) -> None:
            for board, piece in zip(boards, value.split(lanes), strict=True):
                board.store(thread * lanes, piece)

        def posted_by(other: Value) -> Value:
            return self.concat([board.load(other * lanes, lanes) for board in boards])

        post(value)
        self.barrier()
        if isinstance(parts, int) and parts <= _GATHERED:
            return functools.reduce(merge, (posted_by(first + i * spacing) for i in range(parts)))
        half = self.var(self.value(parts, self.index) >> 1)
        with self.loop_while(lambda: half.get() > 0):
            with self.when(distance < half.get() * spacing):
                post(merge(posted_by(thread), posted_by(thread + half.get() * spacing)))
            self.barrier()
            half.set(half.get() >> 1)
        return posted_by(first)


def _straddles_words(pointer: Pointer, value: Value) -> bool:
    """Whether the value is several words of bytes, at an address that may be odd."""
    long = value.dtype.itemsize == 1 and value.lanes >= 8 and value.lanes % 4 == 0
    return long and pointer.handle.alignment == 1


def byte_selector(lanes: Sequence[int]) -> int:
    """The lanes of a `permute` as NVIDIA's instruction takes them."""
    return sum(lane << 4 * i for i, lane in enumerate(lanes))


def is_byte_dot(total: Value, a: Value, b: Value) -> bool:
    """Whether `dot` of these operands is made of 4-way products of bytes."""
    sizes = a.dtype.itemsize, b.dtype.itemsize
    return total.dtype == i32 and sizes == (1, 1) and a.lanes % (4 * total.lanes) == 0


def both(*conditions: Value | bool) -> Value | bool:
    """The conjunction of conditions, of which some may be known already."""
    result: Value | bool = True
    for condition in conditions:
        if condition is False:
            return False
        if isinstance(condition, Value):
            result = result & condition if isinstance(result, Value) else condition
    return result


class GpuKernel(ABC):
    """A frozen dataclass that describes one function; its fields count as a `CpuKernel`'s do."""

    #: Whether `emit` starts on its constants, and calls `await_inputs` before all other memory.
    starts_early: ClassVar[bool] = False

    @abstractmethod
    def emit(self, k: GpuBuilder) -> None:
        """Describe the work of one thread."""


@dataclass(frozen=True)
class GpuFunction:
    """A kernel with all else that shapes its code."""

    kernel: GpuKernel
    threads: int
    #: The type of offsets: int32 unless a tensor is too large for it.
    index: DType
    #: The alignment of each pointer argument, in the order of `flatten`.
    alignments: tuple[int, ...]

    def emit(self, k: GpuBuilder, parameter: Callable[[Value | Pointer], Any]) -> None:
        """`parameter` gives the handle or raw address of each argument in turn."""
        alignments = iter(self.alignments)

        def fetch(argument: Value | Pointer) -> Value | Pointer:
            if isinstance(argument, Value):
                return Value(k, parameter(argument), argument.dtype)
            address = Address(parameter(argument), next(alignments))
            return replace(argument, builder=k, handle=address)

        if not self.kernel.starts_early:
            k.await_inputs()
        bind(self.kernel, fetch).emit(k)
