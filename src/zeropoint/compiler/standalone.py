"""A CPU program as functions for a C linker, which need no runtime and no Python."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from zeropoint.codegen.llvm.cpu import KERNEL_ARITY, Module, kernel_routine
from zeropoint.codegen.llvm.generic import GenericBuilder
from zeropoint.codegen.llvm.linking import call_symbol, static_data
from zeropoint.kernels.site import ALIGNMENT
from zeropoint.lang import Pointer, Value, i64, round_up
from zeropoint.quant import Array
from zeropoint.target import system

from .cpu import ARENA, CONSTANTS, FIRST_ARRAY, SCRATCH, CpuProgram

_STANDARD_ERROR = 2


class Standalone:
    """`NAME_run(inputs, outputs, workspace)`, and for a program with states `NAME_reset(state)`.

    The program's last inputs and outputs are its `states`, given here by their first values.
    The caller keeps them in one block, whose address follows the other outputs.
    """

    def __init__(self, program: CpuProgram, name: str, states: Sequence[Array] = ()) -> None:
        self.program, self.name, self._states = program, name, states
        *self._state_offsets, self.state_bytes = accumulate(
            (round_up(state.nbytes, ALIGNMENT) for state in states), initial=0
        )
        # The workspace: the next states, the arena and the scratch, with readable margins.
        self._arena = self.state_bytes + program.margin
        self._scratch = self._arena + round_up(program.arena_bytes, ALIGNMENT)
        self.workspace_bytes = self._scratch + program.scratch_bytes + program.margin

    def object_code(self, triple: str) -> bytes:
        """The entry functions with all their kernels and weights."""
        module = Module(self.program.target, triple)
        symbols = {key: f"{self.name}_kernel{i}" for i, key in enumerate(self.program.kernels)}
        for key, kernel in self.program.kernels.items():
            module.add(symbols[key], kernel_routine(kernel), KERNEL_ARITY).linkage = "internal"
        self.add_entries(module, symbols)
        return module.object_code()

    def add_entries(self, module: Module, symbols: Mapping[str, str]) -> None:
        """Add the entry functions and the weights. `symbols` names each kernel's function."""
        module.add(f"{self.name}_run", lambda k, *words: self._run(k, symbols, *words), 3)
        if self._states:
            module.add(f"{self.name}_reset", self._reset, 1)

    def _run(
        self,
        k: GenericBuilder,
        symbols: Mapping[str, str],
        inputs: Value,
        outputs: Value,
        workspace: Value,
    ) -> None:
        program, count = self.program, len(self._states)
        if program.target.tiles:
            self._request_tiles(k)
        sources = [k.pointer(inputs, i64).load(i) for i in range(len(program.inputs) - count)]
        results = [k.pointer(outputs, i64).load(i) for i in range(len(program.outputs) - count)]
        if self._states:
            state = k.pointer(outputs, i64).load(len(results))
            sources += [state + offset for offset in self._state_offsets]
            results += [workspace + offset for offset in self._state_offsets]

        bases = k.local(FIRST_ARRAY + len(sources) + len(results), i64)
        bases.store(CONSTANTS, k.address(self._constants(k)))
        bases.store(ARENA, workspace + self._arena)
        bases.store(SCRATCH, workspace + self._scratch)
        for slot, address in enumerate((*sources, *results), FIRST_ARRAY):
            bases.store(slot, address)
        words = static_data(k, np.array(program.words, "<i8").tobytes()).view(i64)
        for call in (call for phase in program.phases for item in phase for call in item):
            call_symbol(k, symbols[call.kernel], bases, words + call.words, *call.rectangle)
        if self._states:
            call_symbol(k, "memcpy", state, workspace, self.state_bytes)

    def _constants(self, k: GenericBuilder) -> Pointer:
        constants, margin = self.program.constants, self.program.margin
        block = np.zeros(constants.size + 2 * margin, np.uint8)
        constants.write(block[margin:])
        return static_data(k, block.tobytes()) + margin

    def _reset(self, k: GenericBuilder, state: Value) -> None:
        first = b"".join(
            array.tobytes().ljust(round_up(array.nbytes, ALIGNMENT), b"\0")
            for array in self._states
        )
        call_symbol(k, "memcpy", state, static_data(k, first), len(first))

    def _request_tiles(self, k: GenericBuilder) -> None:
        """Ask Linux once. Without its permission the first tile would be an illegal instruction."""
        granted = static_data(k, bytes(8), writable=True).view(i64)
        with k.when(k.load_shared(granted).eq(0)):
            with k.when(call_symbol(k, "syscall", *system.TILE_REQUEST).ne(0)):
                text = f"{self.name}_run: AMX is not available; export for avx512-vnni\n".encode()
                call_symbol(k, "write", _STANDARD_ERROR, static_data(k, text), len(text))
                call_symbol(k, "abort")
            k.publish(granted, 1)
