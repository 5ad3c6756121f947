"""Separate what shapes a kernel's code from the arguments that it runs with."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .types import DType, i64
from .values import Pointer, Size, Value

K = TypeVar("K")


class Arguments(ABC):
    """Makes the run-time arguments of a kernel, before any code exists."""

    #: Whether the code may depend on this call's sizes and on the ranges of its data. If not,
    #: the same code must serve every scale, zero point, batch, height and width.
    specialised: bool
    #: A `Target` on the CPU; on other devices, their own description.
    target: Any
    index: DType = i64

    @abstractmethod
    def constant(self, array: ArrayLike) -> Pointer:
        """An array computed at compile time, such as a table or packed weights."""

    def scalar(self, number: Any, dtype: DType | None = None) -> Value:
        """A number that is data, not code; an index unless `dtype` says otherwise."""
        dtype = self.index if dtype is None else dtype
        return Value(None, dtype.type(number), dtype)

    def size(self, size: int) -> Size:
        """A size that is part of the code when specialising, and an argument otherwise."""
        return int(size) if self.specialised else self.scalar(size)

    def offset(self, number: int, dtype: DType) -> Value | int:
        """Like `scalar`, but a specialised zero is the Python 0, which adds for free."""
        return 0 if self.specialised and number == 0 else self.scalar(number, dtype)


def flatten(kernel: object) -> tuple[str, list[Value | Pointer]]:
    """The text that identifies a kernel's code, and its arguments in order."""
    key: list[str] = []
    arguments: list[Value | Pointer] = []

    def visit(item: Any) -> None:
        if item is None or isinstance(item, int | float | str):
            key.append(repr(item))
        elif isinstance(item, Value):
            key.append(f"<{item.dtype.str}>")
            arguments.append(item)
        elif isinstance(item, Pointer):
            key.append(f"<{item.dtype.str}*{item.padded:d}{item.constant:d}>")
            arguments.append(item)
        elif isinstance(item, np.dtype):
            key.append(item.str)
        elif isinstance(item, tuple) or dataclasses.is_dataclass(item):
            key.append(f"{type(item).__module__}.{type(item).__qualname__}(")
            for member in item if isinstance(item, tuple) else _members(item).values():
                visit(member)
            key.append(")")
        else:
            raise TypeError(f"a kernel cannot hold a {type(item).__name__}: {item!r}")

    visit(kernel)
    return " ".join(key), arguments


def bind(kernel: K, fetch: Callable[[Value | Pointer], Value | Pointer]) -> K:
    """A copy of the kernel with each argument replaced, in the order of `flatten`."""

    def visit(item: Any) -> Any:
        if isinstance(item, Value | Pointer):
            return fetch(item)
        if isinstance(item, tuple):
            return getattr(item, "_make", tuple)(map(visit, item))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return type(item)(**{name: visit(member) for name, member in _members(item).items()})
        return item

    bound: K = visit(kernel)
    return bound


def _members(item: Any) -> dict[str, Any]:
    return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
