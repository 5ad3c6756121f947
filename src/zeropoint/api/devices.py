"""Where and how a graph runs."""

from dataclasses import dataclass

from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.errors import InvalidValueError
from zeropoint.ir import Graph
from zeropoint.runtime.cpu import CpuExecutable
from zeropoint.runtime.executable import Executable, ReferenceExecutable
from zeropoint.target import resolve_target, system

_MAX_THREADS = 1024
_default_threads: int | None = None


def _checked(threads: int | None) -> int | None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
        raise InvalidValueError(f"threads must be from 1 to {_MAX_THREADS}, got {threads!r}")
    return threads


def set_threads(threads: int | None) -> None:
    """Set the threads for direct calls, and the default for `compile` and `load`.

    None restores the default: the cores that this process may use.
    """
    global _default_threads
    _default_threads = _checked(threads)


@dataclass(frozen=True)
class Options:
    """The options that `compile` and `load` share."""

    device: str = "cpu"
    target: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.device not in ("cpu", "reference"):
            raise InvalidValueError(f"device must be 'cpu' or 'reference', got {self.device!r}")
        resolve_target(self.target)
        _checked(self.threads)

    def prepare(self, graph: Graph, *, specialised: bool = True) -> Executable:
        if self.device == "reference":
            return ReferenceExecutable(graph)
        threads = self.threads or _default_threads or system.usable_cores()
        program = compile_for_cpu(
            graph, resolve_target(self.target), threads, specialised=specialised
        )
        return CpuExecutable(program, threads)
