"""Executes programs: the kernel cache, the thread pool and the way in from Python."""
