"""Pooling, reductions, resizing and softmax."""

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops.composed import cumulative_sum, local_response
from zeropoint.ops.elementwise import Binary, Cast, Unary
from zeropoint.ops.movement import Gather, move
from zeropoint.ops.pool import Pool
from zeropoint.ops.ranking import TopK
from zeropoint.ops.reduce import Kind, Reduce
from zeropoint.ops.resize import Resize
from zeropoint.ops.softmax import Softmax

from .elementwise import activate
from .exact import compute, spatial
from .file import MAX_OPERANDS
from .layer import Layer, converter, describe, is_index

_REDUCTIONS: dict[str, Kind] = {
    "MEAN": "mean",
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
}


@converter("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(layer: Layer) -> Tensor:
    x, name = layer.image(layer.operand()), layer.operator.name
    window, stride = layer.pair("filter"), layer.pair("stride")
    if max(window) > 2 * max(x.shape) + MAX_OPERANDS:
        layer.invalid(f"its window {window} is far larger than shape {x.shape}")
    padding = layer.padding(x.shape[1:], window)
    whole = window == x.shape[1:3] and not any(map(any, padding))
    if name == "AVERAGE_POOL_2D" and whole and not layer.exact:
        return activate(layer, layer.add(Reduce("mean", (1, 2), keepdims=True), x))
    pool = Pool(
        "avg" if name == "AVERAGE_POOL_2D" else "max" if name == "MAX_POOL_2D" else "l2",
        window=window,
        stride=stride,
        padding=padding,
    )
    return activate(layer, compute(layer, pool, x))


@converter(*_REDUCTIONS)
def _reduce(layer: Layer) -> Tensor:
    x, kind = layer.operand(integers=True), _REDUCTIONS[layer.operator.name]
    op = Reduce(kind, layer.axes(1, x), bool(layer.options["keep_dims"]))
    if kind == "mean" and is_index(x.spec):
        total = layer.add(Reduce("sum", op.axes, op.keepdims), x)
        return layer.add(Binary("divide"), total, constant(np.array(op.count(x.spec), x.dtype)))
    return compute(layer, op, x)


@converter("ARG_MAX", "ARG_MIN")
def _arg_extreme(layer: Layer) -> Tensor:
    x = layer.input()
    if not is_index(layer.out):
        layer.unsupported(f"it gives {describe(layer.out)}")
    axis = layer.axis(layer.integers(1, 1)[0], len(x.shape))
    return layer.add(Reduce("argmax" if layer.operator.name == "ARG_MAX" else "argmin", (axis,)), x)


@converter("TOPK_V2")
def _top_k(layer: Layer) -> list[Tensor]:
    graph, x = layer.graph, layer.input()
    places = graph.add(TopK(layer.integers(1, 1)[0]), x, dtype=np.int32)
    values = move(graph, Gather(len(x.shape) - 1, len(x.shape) - 1), x, places)
    wanted = [layer.declared[index].dtype for index in layer.operator.outputs[1:]]
    return [values, *(graph.add(Cast(), places, dtype=dtype) for dtype in wanted)]


@converter("CUMSUM", note="float32, int32 and int64.")
def _cumulative_sum(layer: Layer) -> Tensor:
    x = layer.operand(integers=True)
    if x.quant is not None:
        layer.unsupported(f"it is not defined on {describe(x.spec)}")
    axis = layer.axis(layer.integers(1, 1)[0], len(x.shape))
    options = layer.options
    return cumulative_sum(layer.graph, x, axis, options["exclusive"], options["reverse"])


@converter("LOCAL_RESPONSE_NORMALIZATION", note="float32.")
def _local_response(layer: Layer) -> Tensor:
    graph, options, x = layer.graph, layer.options, layer.image(layer.operand())
    if x.quant is not None:
        layer.unsupported(f"it is not defined on {describe(x.spec)}")
    if layer.arithmetic != "default":
        # LiteRT's reference kernel, unlike its others, leaves out the last neighbour.
        layer.no_rule()
    reach = options["radius"], options["radius"]
    return local_response(graph, x, 3, reach, options["alpha"], options["beta"], options["bias"])


@converter("L2_NORMALIZATION")
def _l2_normalization(layer: Layer) -> Tensor:
    x, graph = layer.operand(), layer.graph
    if layer.exact:
        return spatial.l2_normalization(layer, x)
    squares = graph.add(Reduce("sum_squares", (-1,), keepdims=True), x, dtype=np.float32)
    norm = graph.add(Unary("clip", (1e-6, np.inf)), graph.add(Unary("sqrt"), squares))
    return activate(layer, layer.add(Binary("divide"), x, norm))


@converter("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(layer: Layer) -> Tensor:
    bilinear = layer.operator.name == "RESIZE_BILINEAR"
    x = layer.relabel(layer.image(layer.operand() if bilinear else layer.input()), layer.out)
    height, width = layer.integers(1, 2)
    corners, centres = layer.options["align_corners"], layer.options["half_pixel_centers"]
    if corners and centres:
        layer.unsupported("align_corners and half_pixel_centers are both set")
    coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    op = Resize((height, width), "bilinear" if bilinear else "nearest", coordinates)
    if not bilinear and layer.arithmetic != "default" and x.quant is None:
        # The peers pick other pixels than exact positions do, whatever the type.
        op.infer(x.spec)
        return spatial.resize(layer, op, x)
    return compute(layer, op, x)


@converter("SOFTMAX", "LOG_SOFTMAX")
def _softmax(layer: Layer) -> Tensor:
    x, out = layer.input(), layer.out
    if out.dtype != np.float32 and out.quant is None:
        layer.unsupported(f"it gives {describe(out)}")
    log = layer.operator.name == "LOG_SOFTMAX"
    return compute(layer, Softmax(beta=1.0 if log else layer.options["beta"], log=log), x)
