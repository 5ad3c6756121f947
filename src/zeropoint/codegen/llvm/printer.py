"""Print the instructions that kernels are made of, each as it is added.

llvmlite's own builder names, checks and later prints an object for each instruction, which takes
as long as LLVM needs to compile it. LLVM's parser and verifier make those checks anyway.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

_POINTER, _VOID = ir.PointerType(), ir.VoidType()


class Printed(ir.Value):  # type: ignore[misc]
    """An instruction or a constant as text. It serves wherever llvmlite takes a value."""

    __slots__ = ("parent", "reference", "text", "type", "typed")

    def __init__(self, kind: Any, reference: str, text: str = "", parent: Any = None) -> None:
        self.type, self.reference, self.parent = kind, reference, parent
        self.typed = f"{kind} {reference}"
        self.text = text or self.typed

    def get_reference(self) -> str:
        return self.reference

    def __str__(self) -> str:
        return self.text


def _typed(value: Any) -> str:
    return value.typed if type(value) is Printed else f"{value.type} {value.get_reference()}"


def literal(kind: Any, numbers: Sequence[Any]) -> Printed:
    """A scalar or vector constant."""
    if not isinstance(kind, ir.VectorType):
        return Printed(kind, kind.format_constant(numbers[0]))
    element = kind.element
    texts = list(map(element.format_constant, numbers))
    if len(set(texts)) == 1:
        return Printed(kind, f"splat ({element} {texts[0]})")
    return Printed(kind, f"<{element} {f', {element} '.join(texts)}>")


@functools.lru_cache(maxsize=1024)
def _mask(lanes: tuple[int, ...]) -> str:
    return literal(ir.VectorType(ir.IntType(32), len(lanes)), lanes).typed


class Printer(ir.IRBuilder):  # type: ignore[misc]
    """llvmlite's builder, with quick ways to the frequent instructions."""

    def __init__(self, block: Any, prefix: str) -> None:
        """`prefix` keeps the names of two printers in one function apart."""
        super().__init__(block)
        self._names = map(f"%{prefix}{{}}".format, itertools.count())

    def _add(self, kind: Any, text: str) -> Printed:
        name = next(self._names)
        added = Printed(
            kind, name, text if type(kind) is ir.VoidType else f"{name} = {text}", self._block
        )
        self._block.instructions.insert(self._anchor, added)
        self._anchor += 1
        return added

    def slot(self, kind: Any) -> Printed:
        return self._add(_POINTER, f"alloca {kind}")

    def binary(self, opcode: str, kind: Any, a: Any, b: Any) -> Printed:
        return self._add(kind, f"{opcode} {_typed(a)}, {b.get_reference()}")

    def convert(self, opcode: str, value: Any, kind: Any) -> Any:
        return (
            value if value.type is kind else self._add(kind, f"{opcode} {_typed(value)} to {kind}")
        )

    def choose(self, condition: Any, a: Any, b: Any) -> Printed:
        return self._add(a.type, f"select {_typed(condition)}, {_typed(a)}, {_typed(b)}")

    def pick(self, kind: Any, a: Any, b: Any, lanes: Sequence[int]) -> Printed:
        """Lanes of two vectors in a row; a single lane must be one of the first."""
        if len(lanes) == 1:
            return self._add(kind, f"extractelement {_typed(a)}, i32 {lanes[0]}")
        return self._add(kind, f"shufflevector {_typed(a)}, {_typed(b)}, {_mask(tuple(lanes))}")

    def element(self, kind: Any, pointer: Any, offset: Any) -> Printed:
        return self._add(pointer.type, f"getelementptr {kind}, {_typed(pointer)}, {_typed(offset)}")

    def read(self, kind: Any, pointer: Any, *, invariant: bool = False) -> Printed:
        note = ", !invariant.load !{}" if invariant else ""
        return self._add(kind, f"load {kind}, {_typed(pointer)}, align 1{note}")

    def write(self, pointer: Any, value: Any) -> None:
        self._add(_VOID, f"store {_typed(value)}, {_typed(pointer)}, align 1")

    def apply(self, function: Any, arguments: Sequence[Any]) -> Printed:
        kind, listed = function.ftype.return_type, ", ".join(map(_typed, arguments))
        return self._add(kind, f"call {kind} {function.get_reference()}({listed})")
