"""Kernels of the movement family."""

CANDIDATES = ()
