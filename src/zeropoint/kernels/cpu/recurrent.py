"""Kernels of the recurrent family."""

CANDIDATES = ()
