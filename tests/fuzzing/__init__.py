"""Feed mutated model files through `zp.load` to a run: `python -m tests.fuzzing --help`."""
