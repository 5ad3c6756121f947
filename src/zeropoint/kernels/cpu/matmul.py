"""Kernels of the matmul family."""

CANDIDATES = ()
