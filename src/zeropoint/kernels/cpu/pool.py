"""Kernels of the pool family."""

CANDIDATES = ()
