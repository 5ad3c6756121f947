"""Kernels of the reduce family."""

CANDIDATES = ()
