"""A kernel with the extent of its work, which the compiler divides among threads."""

from dataclasses import dataclass

from zeropoint.lang import CpuKernel

#: Bytes per cycle that a core draws from the shared cache.
BANDWIDTH = 10


@dataclass(frozen=True)
class Launch:
    """`rows` × `columns` independent units of work, whose meaning is the kernel's own."""

    kernel: CpuKernel
    rows: int
    #: A rough estimate of the time on one core, which decides how many threads are worth it.
    cycles: float
    #: Threads split the rows only at multiples of this.
    grain: int = 1
    columns: int = 1
    #: Bytes that every band of rows reads again (weights), and every band of columns (inputs).
    shared_by_rows: int = 0
    shared_by_columns: int = 0
    #: Whether the rows are equal, consecutive parts of the result's memory, and the kernel reads
    #: no more for them than the operator needs, plus the margin. Such steps can run as chains.
    ordered: bool = False
