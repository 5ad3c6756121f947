"""A CPU program with its code loaded and its weights packed, as the cache keeps it."""

import weakref
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from zeropoint.codegen.llvm.cpu import KERNEL_ARITY, kernel_routine
from zeropoint.compiler.cpu import CpuProgram
from zeropoint.compiler.explanation import Explanation
from zeropoint.loaders.digest import digest
from zeropoint.quant import Array, Spec

from . import cache
from .code import Code
from .native import allocate


class Weights:
    """A program's constants, named by their digest.

    So versions of a model for other input shapes usually share one copy, in memory and on disk.
    """

    def __init__(self, name: cache.Name, block: Array, *, stored: bool) -> None:
        self.name, self.block, self._stored = name, block, stored

    @staticmethod
    def of(block: Array) -> "Weights":
        name = digest(block)
        return _resident.setdefault(name, Weights(name, block, stored=False))

    @staticmethod
    def named(name: cache.Name) -> "Weights":
        if (known := _resident.get(name)) is not None:
            return known
        if (block := cache.read(name, allocate)) is None:
            raise cache.MissingEntryError
        return _resident.setdefault(name, Weights(name, block, stored=True))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling is for the cache, where the bytes go into an entry of their own."""
        if not self._stored:
            cache.write(self.name, self.block)
            self._stored = True
        return Weights.named, (self.name,)


_resident: weakref.WeakValueDictionary[cache.Name, Weights] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Image:
    """See `CpuProgram` for the fields of the same names."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    steps: Explanation
    code: Code
    #: With a margin on either side.
    weights: Weights
    words: Array
    #: Per call: its function's index in `code`, the index of its words, and its rectangle.
    calls: Array
    call_steps: Array
    #: The index of each item's first call, and of each phase's first item, both with an end mark.
    items: Array
    phases: Array
    threads: int
    arena_bytes: int
    scratch_bytes: int
    margin: int
    in_place: bool
    cycles: float


def link(program: CpuProgram) -> Image:
    routines = {key: kernel_routine(kernel) for key, kernel in program.kernels.items()}
    functions = {key: index for index, key in enumerate(routines)}
    block = allocate(program.constants.size + 2 * program.margin)
    program.constants.write(block[program.margin :])
    items = [item for phase in program.phases for item in phase]
    calls = [call for item in items for call in item]
    rows = [(functions[call.kernel], call.words, *call.rectangle) for call in calls]
    return Image(
        program.inputs,
        program.outputs,
        program.steps,
        Code.of(routines, KERNEL_ARITY, program.target),
        Weights.of(block),
        np.array(program.words, np.int64),
        np.array(rows, np.int64).reshape(-1, 6),
        np.array([call.step for call in calls], np.int64),
        np.array([0, *accumulate(map(len, items))], np.int64),
        np.array([0, *accumulate(map(len, program.phases))], np.int64),
        program.threads,
        program.arena_bytes,
        program.scratch_bytes,
        program.margin,
        program.in_place,
        program.cycles,
    )
