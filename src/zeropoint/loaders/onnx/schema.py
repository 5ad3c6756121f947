"""ONNX's protobuf messages, without the rest of the `onnx` package.

Importing the package takes longer than compiling most models. Its generated module needs only
protobuf, which gives the same classes to whoever loads it later.
"""

import importlib.util
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

__all__ = ["messages"]


def _generated_module() -> Any:
    package = importlib.util.find_spec("onnx")
    spec = package and PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("ONNX files need the onnx package", name="onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as messages
else:
    messages = _generated_module()
