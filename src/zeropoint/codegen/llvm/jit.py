"""Load object files into this process."""

import functools
import sys
from collections.abc import Iterable

from llvmlite import binding, ir

from zeropoint.target import Target

from .cpu import Module


@functools.cache
def _triple() -> str:
    """LLVM's loader wants ELF on Windows too."""
    return str(binding.get_process_triple()) + "-elf" * (sys.platform == "win32")


def loadable_module(target: Target) -> Module:
    """An empty module whose object file `Library` can take."""
    module = Module(target, _triple())
    # Call the C library through the GOT: the loader reserves no room for what a PLT stub needs.
    word, keep_largest = ir.IntType(32), 7
    module.ir.add_named_metadata("llvm.module.flags", [word(keep_largest), "RtLibUseGOT", word(1)])
    return module


class Library:
    """Machine code, which stays loaded for as long as this object lives.

    This is MCJIT, since ORC never frees all that it keeps about an unloaded library.
    """

    def __init__(self, object_files: Iterable[bytes]) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        # An engine can only be made around a module, though it has nothing to compile.
        empty = binding.parse_assembly("")
        empty.triple = _triple()
        machine = binding.Target.from_triple(_triple()).create_target_machine()
        # llvmlite's memory manager keeps an object's code and data within reach of each other.
        self._engine = binding.create_mcjit_compiler(empty, machine, use_lmm=True)
        self._engine.remove_module(empty)
        for code in object_files:
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))
