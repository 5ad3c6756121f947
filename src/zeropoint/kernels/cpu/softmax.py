"""Kernels of the softmax family."""

CANDIDATES = ()
