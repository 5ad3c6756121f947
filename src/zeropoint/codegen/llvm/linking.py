"""What an object file for a C linker needs: a system, static data and functions by name."""

import re

from llvmlite import binding, ir

from zeropoint.errors import InvalidValueError
from zeropoint.lang import Operand, Pointer, Value, i64, u8

from .core import POINTER, llvm_type
from .generic import GenericBuilder

#: Several times what the largest kernel's frame takes.
_PAGE, _STACK_PAGES = 4096, 16


def complete_triple(triple: str) -> str:
    """A user's triple with all its parts. LLVM misreads a short one, or ends the process."""
    parts = binding.get_triple_parts(triple) if re.fullmatch(r"[a-z0-9_.-]+", triple) else None
    if parts is not None and parts.Arch in ("x86_64", "aarch64"):
        if parts.OS in ("darwin", "macosx", "ios"):
            # The original may end in the oldest version of the system to support.
            return triple if parts.Vendor == "apple" else f"{parts.Arch}-apple-{parts.OS}"
        hosted = parts.OS in ("linux", "windows", "freebsd", "netbsd", "openbsd")
        if hosted and parts.Env in ("unknown", "gnu", "musl", "android", "msvc"):
            return f"{parts.Arch}-{parts.Vendor}-{parts.OS}-{parts.Env}"
        if triple.endswith("-none-elf"):
            return f"{parts.Arch}-unknown-none-elf"
    raise InvalidValueError(
        f"cannot export for {triple!r}; a triple names x86_64 or aarch64 and a 64-bit system, "
        "such as aarch64-linux-gnu, arm64-apple-macos13 or x86_64-pc-windows-msvc"
    )


def static_data(k: GenericBuilder, content: bytes, *, writable: bool = False) -> Pointer:
    """Bytes that the object file holds, aligned to a cache line."""
    module, kind = k.function.module, ir.ArrayType(llvm_type(u8), len(content))
    data = ir.GlobalVariable(module, kind, module.get_unique_name("data"))
    # llvmlite would escape the bytes one by one, which takes seconds for a large model.
    escaped = ("\\" + content.hex("\\")) if content else ""
    data.initializer = ir.FormattedConstant(kind, f'c"{escaped}"')
    data.global_constant, data.linkage, data.align = not writable, "internal", 64
    return Pointer(k, k.ir.bitcast(data, POINTER), u8)


def call_symbol(k: GenericBuilder, name: str, *arguments: Operand | Pointer) -> Value:
    """Like `CpuBuilder.call`, for a function of this object file or of the C library."""
    words = (k.address(a) if isinstance(a, Pointer) else k.value(a, i64) for a in arguments)
    return k.intrinsic(name, i64, 1, *words)


def call_with_stack(name: str, k: GenericBuilder, *arguments: Value) -> None:
    """A routine that runs another, once Windows has grown the stack for it page by page."""
    top = k.local(1, i64)
    for page in range(1, _STACK_PAGES + 1):
        k.load_shared(top + page * -(_PAGE // 8))
    k.finish(call_symbol(k, name, *arguments))
