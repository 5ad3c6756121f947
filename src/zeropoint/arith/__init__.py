"""Per-element arithmetic in the kernel language, shared by CPU and GPU kernels."""
