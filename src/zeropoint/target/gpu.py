"""What kernels and code generators may know about a GPU."""

from dataclasses import dataclass
from typing import ClassVar

from .targets import Dot


@dataclass(frozen=True)
class GpuTarget:
    #: The cores that run groups of threads: multiprocessors, or compute units.
    cores: int = 16
    #: The threads of an ordinary group, a power of two.
    threads: int = 128
    #: CUDA's compute capability, such as 90, also under NVIDIA's OpenCL; otherwise 0.
    capability: int = 0
    #: Whether `GpuBuilder.dot_tiles` exists.
    tensor_cores: bool = False
    #: Whether the device's float32 division and square root round correctly.
    exact_division: bool = True
    #: Whether its float32 arithmetic keeps subnormal numbers.
    subnormals: bool = True

    #: The fastest dot product.
    dot: ClassVar[Dot] = Dot.of(4, "uint8", "int8", "int32")

    @property
    def fma(self) -> bool:
        """Whether a fused multiply-add is known to be one instruction."""
        return self.capability > 0
