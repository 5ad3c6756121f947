"""Kernels of the resize family."""

CANDIDATES = ()
