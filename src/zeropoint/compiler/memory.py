"""Lay out a program's memory: one block of constants, and one arena for all that is between."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from zeropoint.ir import Tensor
from zeropoint.kernels.site import ALIGNMENT
from zeropoint.lang import round_up
from zeropoint.quant import Array


@dataclass
class Constants:
    """Arrays placed one after another, in the order of first use. Equal ones share a place."""

    size: int = 0
    #: Offsets and arrays, by type, shape and a sample of the contents.
    _placed: dict[tuple[object, ...], list[tuple[int, Array]]] = field(default_factory=dict)
    _known: dict[int, tuple[int, Array]] = field(default_factory=dict)

    def place(self, array: Array) -> int:
        if id(array) not in self._known:
            self._known[id(array)] = self._find_room(array), array
        return self._known[id(array)][0]

    def _find_room(self, array: Array) -> int:
        sample = array.flat[:: array.size // 61 + 1].tobytes()
        alike = self._placed.setdefault((array.dtype, array.shape, sample), [])
        for offset, other in alike:
            if other.tobytes() == array.tobytes():
                return offset
        alike.append((self.size, array))
        self.size += round_up(array.nbytes, ALIGNMENT)
        return alike[-1][0]

    def write(self, block: Array) -> None:
        """Fill `size` bytes with the arrays."""
        for offset, array in chain.from_iterable(self._placed.values()):
            np.ndarray(array.shape, array.dtype, block, offset)[...] = array


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


class _Occupancy:
    """The bytes in use over time, in a binary tree of periods, so that long lives cost little."""

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        #: Per period, the spans that are in use for all of it, and for a part of it.
        self._throughout: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._at_times: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def _periods(self, life: range) -> tuple[list[int], set[int]]:
        """The fewest periods that make up the life, and the longer ones that contain these."""
        parts, low, high = [], self._leaves + life.start, self._leaves + life.stop
        while low < high:
            parts += [low] * (low % 2) + [high - 1] * (high % 2)
            low, high = (low + 1) // 2, high // 2
        return parts, {part >> up for part in parts for up in range(1, part.bit_length())}

    def during(self, life: range) -> list[tuple[int, int]]:
        parts, around = self._periods(life)
        lists = [self._throughout[p] for p in (*parts, *around)] + [
            self._at_times[p] for p in parts
        ]
        return sorted(chain.from_iterable(lists))

    def add(self, life: range, span: tuple[int, int]) -> None:
        parts, around = self._periods(life)
        for spans, periods in ((self._throughout, parts), (self._at_times, around)):
            for period in periods:
                spans[period] = _merged([*spans[period], span])


def plan_arena(
    uses: Iterable[Iterable[Tensor]],
    size_of: Callable[[Tensor], int] = lambda tensor: tensor.spec.nbytes,
) -> tuple[dict[Tensor, int], int]:
    """Offsets for the tensors that each step uses, and the arena's size.

    A tensor lives from the first step that uses it to the last. The largest tensors go first,
    each into the lowest gap among those that live at the same time.
    """
    lives: dict[Tensor, range] = {}
    for step, tensors in enumerate(uses):
        for tensor in tensors:
            lives[tensor] = range(lives[tensor].start if tensor in lives else step, step + 1)
    taken = _Occupancy(max((life.stop for life in lives.values()), default=0))
    offsets, total = {}, 0
    for tensor in sorted(lives, key=size_of, reverse=True):
        size, offset = round_up(size_of(tensor), ALIGNMENT), 0
        for start, stop in taken.during(lives[tensor]):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        taken.add(lives[tensor], (offset, offset + size))
        offsets[tensor], total = offset, max(total, offset + size)
    return offsets, total
