"""What the command line and the benchmarks are built from."""
