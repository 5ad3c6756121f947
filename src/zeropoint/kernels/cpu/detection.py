"""Kernels of the detection family."""

CANDIDATES = ()
