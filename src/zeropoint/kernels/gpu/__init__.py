"""Kernels for GPUs, by family. The same ones serve CUDA and OpenCL."""
