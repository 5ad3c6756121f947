"""Native functions in this process, each generated and loaded once."""

import collections
import weakref

from zeropoint.codegen.llvm.cpu import Module, Routine
from zeropoint.codegen.llvm.jit import NativeFunction
from zeropoint.target import Target

from .cache import cached

_SYMBOL = "zeropoint_function"
_loaded: weakref.WeakValueDictionary[tuple[str, Target], NativeFunction] = (
    weakref.WeakValueDictionary()
)
#: Keeps the latest functions loaded after their programs are gone, for the next of their kind.
_recent: collections.deque[NativeFunction] = collections.deque(maxlen=512)


def native(key: str, routine: Routine, arity: int, target: Target) -> NativeFunction:
    """The routine's machine code. `key` must hold all that shapes it, bar source and target."""
    function = _loaded.get((key, target))
    if function is None:

        def build() -> bytes:
            module = Module(target)
            module.add(_SYMBOL, routine, arity)
            return module.object_code()

        code = cached(f"{key} {target.name} {target.tune} {sorted(target.features)}", build)
        function = _loaded[key, target] = NativeFunction(code, _SYMBOL)
        _recent.append(function)
    return function
