"""The graph that direct calls, compiled functions and model files all become."""

from .graph import Graph, Node, Op, Tensor, constant
from .interpreter import evaluate

__all__ = ["Graph", "Node", "Op", "Tensor", "constant", "evaluate"]
