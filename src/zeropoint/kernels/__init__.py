"""Kernels, and the table of candidates from which the compiler selects them."""
