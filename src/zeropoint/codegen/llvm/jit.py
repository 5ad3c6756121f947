"""Load object files into this process."""

import functools
import struct
import sys
from collections.abc import Iterable, Iterator

from llvmlite import binding, ir

from zeropoint.errors import UnsupportedError
from zeropoint.target import Target

from .cpu import Module

# The fields of ELF64 that lead to an object file's symbols.
_FILE = struct.Struct("<40xQ12xH")  # The offset and count of its sections.
_SECTION = struct.Struct("<4xI16xQQI20x")  # Type, offset, size, and the section of its names.
_SYMBOL = struct.Struct("<I2xH16x")  # The offset of its name, and the section that defines it.
_SYMBOL_TABLE = 2
#: The loader defines this one itself.
_OFFSET_TABLE = "_GLOBAL_OFFSET_TABLE_"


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


def _imports(code: bytes) -> Iterator[str]:
    """The symbols that an ELF object file uses but does not define."""
    if not code.startswith(b"\x7fELF"):
        return
    first, count = _FILE.unpack_from(code)
    sections = list(_SECTION.iter_unpack(code[first : first + count * _SECTION.size]))
    for kind, start, size, names in sections:
        if kind == _SYMBOL_TABLE:
            for name, home in _SYMBOL.iter_unpack(code[start : start + size]):
                if name and not home:
                    at = sections[names][1] + name
                    yield code[at : code.index(0, at)].decode()


def _check_imports(code: bytes) -> None:
    """LLVM ends the process over a symbol that it cannot find.

    It calls helpers such as `__truncsfhf2` where a target has no instruction, so only the object
    file tells what a kernel needs.
    """
    for name in _imports(code):
        if name != _OFFSET_TABLE and binding.address_of_symbol(name) is None:
            raise UnsupportedError(
                f"a generated kernel calls {name}, which this process does not have; "
                "another target, or device='reference', may do without it"
            )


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
            _check_imports(code)
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))
