"""Native functions in this process: generated once, and unloaded with their last user."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from zeropoint.codegen.llvm.cpu import Module, Routine, object_files
from zeropoint.codegen.llvm.jit import Library, loadable_module
from zeropoint.target import Target, system

from . import cache
from .cache import Name

_loaded: weakref.WeakValueDictionary[Name, Library] = weakref.WeakValueDictionary()


@functools.cache
def target_key(target: Target) -> str:
    """Every field of the target, as text that is the same in every process."""
    fields = vars(target).values()
    return repr([sorted(field) if isinstance(field, frozenset) else field for field in fields])


def _symbol(name: Name) -> str:
    return f"zeropoint_{name.hex()[:32]}"


class Code:
    """Functions, which stay loaded while this object lives. It pickles as names in the cache."""

    def __init__(
        self, names: Sequence[Name], recipe: "tuple[Sequence[Routine], int, Target] | None" = None
    ) -> None:
        self._names = names
        libraries = {name: found for name in names if (found := _loaded.get(name))}
        wanted = (name for name in names if name not in libraries)
        stored = {name: cache.read(name, bytearray) for name in wanted}
        files = {name: bytes(code) for name, code in stored.items() if code is not None}
        if missing := [name for name in stored if name not in files]:
            if recipe is None:
                raise cache.MissingEntryError
            routines, arity, target = recipe
            files |= _generate(missing, dict(zip(names, routines, strict=True)), arity, target)
        if files:
            # One library for all, since each costs a millisecond and some memory.
            libraries |= dict.fromkeys(files, Library(files.values()))
            _loaded.update(libraries)
        self._libraries = set(libraries.values())
        self.addresses = [libraries[name].address(_symbol(name)) for name in names]

    @classmethod
    def of(cls, routines: Mapping[str, Routine], arity: int, target: Target) -> "Code":
        """Each key must hold all that shapes its routine, bar our source and the target."""
        names = [cache.code_name(f"{key} {target_key(target)}") for key in routines]
        return cls(names, (list(routines.values()), arity, target))

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self._names,)


def _generate(
    names: Sequence[Name], routines: Mapping[Name, Routine], arity: int, target: Target
) -> dict[Name, bytes]:
    def module(name: Name) -> Module:
        result = loadable_module(target)
        result.add(_symbol(name), routines[name], arity)
        return result

    files = {}
    emitted = object_files(map(module, names), min(len(names), system.usable_cores()))
    for name, code in zip(names, emitted, strict=True):
        cache.write(name, code)
        files[name] = code
    return files
