"""The custom operator that ends SSD and EfficientDet models."""

from typing import Any

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops.detection import Suppression
from zeropoint.ops.elementwise import Binary, Cast, Unary, is_codes
from zeropoint.ops.movement import concatenate, reshape, split, take_slices, transpose
from zeropoint.ops.reduce import Reduce

from .layer import Layer, converter, describe

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
#: The options, with their values in a file that leaves them out.
_DEFAULTS = {
    "max_detections": 0,
    "max_classes_per_detection": 0,
    "detections_per_class": 100,
    "use_regular_nms": 0,
    "num_classes": 0,
    "nms_score_threshold": 0.0,
    "nms_iou_threshold": 0.0,
} | dict.fromkeys(_SCALES, 0.0)


def _options(layer: Layer) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    options = dict(_DEFAULTS)
    try:
        given = flexbuffers.GetRoot(layer.operator.custom_options.tobytes()).AsMap
        for name, default in _DEFAULTS.items():
            try:
                entry = given[name]
            except KeyError:
                continue
            options[name] = entry.AsInt if isinstance(default, int) else entry.AsFloat
    # On damaged bytes the library fails with whatever error it happens to meet.
    except Exception as error:
        layer.invalid(f"its options are damaged ({type(error).__name__})")
    for name, value in options.items():
        if not abs(value) < 2**31 or (name in _SCALES and not np.float32(value) > 0):
            layer.invalid(f"{name} cannot be {value}")
    return options


def _decode(layer: Layer, encodings: Tensor, anchors: Tensor, scales: list[float]) -> Tensor:
    """Corners [batch, 4, box] from (y, x, log height, log width) relative to each anchor.

    This works in float64, as LiteRT does, where `exp` gives the same bits on every machine.
    """
    graph = layer.graph
    encodings = take_slices(graph, transpose(graph, encodings, (0, 2, 1)), [slice(None), slice(4)])
    encodings, anchors = (
        graph.add(Cast(), layer.real(x), dtype=np.float64)
        for x in (encodings, transpose(graph, anchors, (1, 0)))
    )
    divisors = constant(np.array(scales, np.float32).astype(np.float64)[:, None])
    moves, growths = split(graph, graph.add(Binary("divide"), encodings, divisors), [2, 2], 1)
    centres, sizes = split(graph, anchors, [2, 2], 0)
    halves = graph.add(Unary("linear", (0.5, 0.0)), sizes)
    centres = graph.add(Binary("add"), graph.add(Binary("multiply"), moves, sizes), centres)
    centres = graph.add(Cast(), centres, dtype=np.float32)
    halves = graph.add(Binary("multiply"), graph.add(Unary("exp"), growths), halves)
    halves = graph.add(Cast(), halves, dtype=np.float32)
    ends = [graph.add(Binary(function), centres, halves) for function in ("subtract", "add")]
    return concatenate(graph, ends, 1)


@converter("TFLite_Detection_PostProcess", note="Fast and regular suppression, at any batch size.")
def _detection_postprocess(layer: Layer) -> list[Tensor]:
    graph, options = layer.graph, _options(layer)
    encodings, scores, anchors = operands = [layer.input(i) for i in range(3)]
    for x in operands:
        if x.dtype != np.float32 and not is_codes(x.spec):
            layer.unsupported(f"it is not defined on {describe(x.spec)}")
    if not (
        len(encodings.shape) == len(scores.shape) == 3
        and encodings.shape[:2] == scores.shape[:2]
        and encodings.shape[2] >= 4
        and anchors.shape == (encodings.shape[1], 4)
        and scores.shape[2] - options["num_classes"] in (0, 1)
    ):
        layer.invalid(
            f"boxes {encodings.shape}, scores {scores.shape} of {options['num_classes']} classes "
            f"and anchors {anchors.shape} do not fit together"
        )
    op = Suppression(
        options["max_detections"],
        options["max_classes_per_detection"],
        options["detections_per_class"] if options["use_regular_nms"] else None,
        options["nms_score_threshold"],
        options["nms_iou_threshold"],
        first_class=scores.shape[2] - options["num_classes"],
    )
    if layer.micro and op.classes_per_box > 1:
        layer.no_rule("more than one class for each box")
    ranks = take_slices(graph, scores, [slice(None), slice(None), slice(op.first_class, None)])
    if op.per_class is None:
        ranks = graph.add(Reduce("max", (2,), keepdims=True), ranks)
    ranks = layer.real(transpose(graph, ranks, (0, 2, 1)))
    corners = _decode(layer, encodings, anchors, [options[name] for name in _SCALES])
    packed = graph.add(op, corners, ranks, scores)
    boxes, classes, values, count = split(graph, packed, [4 * op.slots, op.slots, op.slots, 1], 1)
    batch = scores.shape[0]
    return [
        reshape(graph, boxes, (batch, op.slots, 4)),
        classes,
        values,
        reshape(graph, count, (batch,)),
    ]
