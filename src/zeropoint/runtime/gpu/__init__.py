"""Memory, arrays and programs on GPUs, through CUDA or OpenCL."""
