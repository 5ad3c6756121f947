"""ONNX files.

A file is parsed, each node is lowered to the graph's operators just as the file states it, and
the quantize and dequantize steps are then folded into the operators between them.
"""

from .source import read_onnx

__all__ = ["read_onnx"]
