"""Load object files into this process."""

import functools
import itertools
from typing import Any

from llvmlite import binding

_serial = itertools.count()


@functools.cache
def _session() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


class NativeFunction:
    """A function's machine code, which stays loaded for as long as this object lives."""

    def __init__(self, object_code: bytes, name: str) -> None:
        library = binding.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        self._tracker = library.export_symbol(name).link(_session(), f"zeropoint{next(_serial)}")
        self.address: int = self._tracker[name]
