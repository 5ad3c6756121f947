"""Operator definitions: validation, shape inference and the NumPy reference, by family."""
