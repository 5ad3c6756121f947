"""The operator functions. Each is written on stand-ins, and serves direct calls and tracing.

All take `quant=` and `dtype=` for the result, and `out=` for an array to put it in.
"""
