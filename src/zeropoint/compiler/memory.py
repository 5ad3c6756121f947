"""Lay out a program's memory: one block of constants, and one arena for all that is between."""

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
    taken: dict[int, list[tuple[int, int]]] = {}
    offsets, total = {}, 0
    for tensor in sorted(lives, key=size_of, reverse=True):
        size, offset = round_up(size_of(tensor), ALIGNMENT), 0
        for start, stop in sorted({span for step in lives[tensor] for span in taken.get(step, ())}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        for step in lives[tensor]:
            taken.setdefault(step, []).append((offset, offset + size))
        offsets[tensor], total = offset, max(total, offset + size)
    return offsets, total
