"""Kernels of the exact family."""

CANDIDATES = ()
