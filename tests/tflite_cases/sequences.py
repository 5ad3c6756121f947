"""The LSTM, and the end of a detector."""

import numpy as np

from zeropoint.quant import Quantization, code_range

from .case import case


@case("UNIDIRECTIONAL_SEQUENCE_LSTM")
@case(*(f"UNIDIRECTIONAL_SEQUENCE_LSTM {v}" for v in ("coupled", "peepholes", "projection")))
def _(c, name):
    batch, steps, depth, units = c.size(1, 3), c.size(1, 4), c.size(3, 20), c.size(5, 40)
    time_major, results = c.pick(False, True), 7 if c.variant == "projection" else units
    scale, hidden = (
        c.scale(-6, -4),
        c.quant(2**-7 * c.ratio(), 0 if c.variant == "projection" else None),
    )
    x = c.input((steps, batch, depth) if time_major else (batch, steps, depth), c.quant(scale))

    def weights(*shape, dtype=np.int8):
        values = c.rng.uniform(-1, 1, shape) * (size := c.ratio(2 * shape[-1] ** -0.5))
        if c.real:
            return c.constant(values.astype(np.float32))
        step = size / code_range(np.dtype(dtype))[1]
        return c.constant(np.rint(values / step).astype(dtype), Quantization(step))

    def bias(size, matrix, input_scale):
        if c.real:
            return weights(size)
        step = c.writer.graph.tensors[matrix].quantization.scale[0] * input_scale
        return c.constant(c.rng.integers(-2000, 2000, size, np.int32), Quantization(step))

    inputs = [x, *(weights(units, size) for size in (depth, results) for _ in range(4))]
    inputs += [weights(units, dtype=np.int16) if c.variant == "peepholes" else -1 for _ in range(3)]
    inputs += [bias(units, matrix, scale) for matrix in inputs[1:5]] + [-1, -1]
    if c.variant == "projection":
        inputs[16] = weights(results, units)
        inputs[17] = bias(results, inputs[16], hidden and hidden.scale)
    if c.variant == "coupled":
        inputs[1] = inputs[5] = inputs[12] = -1
    cell = (np.float32, None) if c.real else (np.int16, Quantization(2.0 ** c.size(-14, -10)))
    inputs.append(c.writer.tensor((batch, results), c.dtype, hidden, isVariable=True))
    inputs.append(c.writer.tensor((batch, units), *cell, isVariable=True))
    fields = {"fusedActivationFunction": 4, "cellClip": c.pick(0, 0.8, 10), "timeMajor": time_major}
    operator = c.add(name, inputs + [-1] * 4, hidden, "UnidirectionalSequenceLSTM", **fields)
    if not c.real:
        operator.intermediates = [c.writer.tensor((0,), np.float32) for _ in range(4)]
        operator.intermediates.append(c.writer.tensor((0,), c.dtype, hidden))


@case("TFLite_Detection_PostProcess", "TFLite_Detection_PostProcess regular")
def _(c, name):
    boxes, classes = c.pick(5, 16, 300), c.pick(1, 4, 20)
    encodings = c.input((1, boxes, c.pick(4, 6)), c.quant(2**-5))
    scores = c.input((1, boxes, classes + c.size(0, 1)), c.quant(2**-8, 0))
    anchors = c.rng.integers(20, 200, (boxes, 4)).astype(c.dtype) / (256 if c.real else 1)
    anchors = c.constant(anchors.astype(c.dtype), c.quant(2**-8, 0))
    c.writer.add(
        name,
        [encodings, scores, anchors],
        [c.output(None, np.float32) for _ in range(4)],
        max_detections=c.pick(3, 25),
        # Among equal scores, the peers' order of a box's classes depends on their C++ library.
        max_classes_per_detection=c.pick(1, 3) if c.real and classes > 2 and not c.variant else 1,
        detections_per_class=c.pick(1, 2, 100),
        use_regular_nms=bool(c.variant),
        nms_score_threshold=c.pick(1e-8, 0.5, 0.9),
        nms_iou_threshold=c.pick(0.1, 0.6),
        num_classes=classes,
        **{"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 6.0},
    )
