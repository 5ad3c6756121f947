"""The passes, in the order in which they run."""

from zeropoint.ir import Graph
from zeropoint.quant import DType

from .constants import fold_constants
from .layouts import defer_movement
from .ordering import order_for_fusion
from .padding import fold_padding
from .products import lower_products
from .shuffles import merge_shuffles
from .signedness import prefer_signedness
from .tables import make_tables


def optimise(graph: Graph, preferred: DType | None, specialised: bool) -> Graph:
    """`preferred` is the 8-bit type that the device multiplies best, if it has a preference.

    Unless `specialised`, the rewrites do not depend on the values of scales and zero points,
    beyond whether two quantizations are equal.
    """
    graph.verify()
    graph = fold_constants(graph)
    graph = lower_products(graph)
    if preferred is not None:
        graph = prefer_signedness(graph, preferred)
    graph = fold_constants(defer_movement(graph))
    graph = fold_padding(graph)
    if specialised:
        graph = merge_shuffles(graph)
    graph = order_for_fusion(make_tables(graph, specialised))
    graph.verify()
    return graph
