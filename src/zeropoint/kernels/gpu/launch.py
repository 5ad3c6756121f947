"""A kernel with the groups of threads that run it."""

from dataclasses import dataclass
from typing import Any

from zeropoint.kernels.site import Site
from zeropoint.lang import ceil_div
from zeropoint.lang.gpu import GpuKernel


@dataclass(frozen=True)
class Launch:
    kernel: GpuKernel
    groups: int
    threads: int

    @classmethod
    def over(cls, site: Site[Any], kernel: GpuKernel, count: int) -> "Launch":
        """At least `count` threads, in ordinary groups."""
        return cls(kernel, ceil_div(count, site.target.threads), site.target.threads)
