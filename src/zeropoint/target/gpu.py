"""What kernels and code generators may know about a GPU."""

from dataclasses import dataclass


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
