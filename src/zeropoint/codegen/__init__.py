"""Code generators for the kernel language. Only these modules know instruction names."""
