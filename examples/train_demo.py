"""Train a small network to tell shapes apart, quantize it to 8 bits and write it as ONNX.

    python examples/train_demo.py build/demo

This writes shapes.onnx, labels.txt and sample.png, and takes some seconds in plain NumPy.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageDraw

import zeropoint as zp

SIDE, STEPS, BATCH = 32, 450, 32
#: Each shape's distance from its centre, at corners evenly spread around it.
SHAPES = {
    "circle": [0.85] * 32,
    "triangle": [1.1] * 3,
    "square": [1] * 4,
    "star": [1.1, 0.45] * 5,
    "cross": [1.05, 0.4, 1.05] * 4,
}


def draw_shape(rng, label, side):
    """A bright shape on a dark ground, of any colour, size, place and angle."""
    radii = np.array(list(SHAPES.values())[label]) * rng.uniform(0.28, 0.4) * side
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False) + rng.uniform(0, 2 * np.pi)
    x, y = rng.uniform(0.42, 0.58, 2) * side
    corners = zip(x + radii * np.cos(angles), y + radii * np.sin(angles), strict=True)
    picture = Image.new("RGB", (side, side), tuple(rng.integers(0, 80, 3)))
    ImageDraw.Draw(picture).polygon(list(corners), tuple(rng.integers(130, 256, 3)))
    return picture


def make_pictures(rng, count):
    labels = rng.integers(len(SHAPES), size=count)
    pictures = [draw_shape(rng, label, 3 * SIDE).resize((SIDE, SIDE)) for label in labels]
    return np.array(pictures), labels


def real(pixels):
    return (pixels.astype(np.float32) - 128) / 64


# Layers work on NHWC floats. `forward` keeps what `backward` needs, and `write` adds the layer
# to an ONNX graph.


class Conv:
    def __init__(self, rng, inputs, outputs, size=3, stride=1):
        self.size, self.stride = size, stride
        spread = np.sqrt(3 / (size * size * inputs))
        self.weights = rng.normal(0, spread, (size, size, inputs, outputs)).astype(np.float32)
        self.bias = np.zeros(outputs, np.float32)

    def patches(self, x, stride):
        margin = (self.size // 2,) * 2
        padded = np.pad(x, ((0, 0), margin, margin, (0, 0)))
        windows = sliding_window_view(padded, (self.size, self.size), (1, 2))
        return np.ascontiguousarray(windows[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3))

    def forward(self, x):
        self.seen = self.patches(x, self.stride)
        return np.tensordot(self.seen, self.weights, 3) + self.bias

    def backward(self, slope):
        """Only the first layer has a stride, and nothing comes before it."""
        self.slopes = np.tensordot(self.seen, slope, ((0, 1, 2),) * 2), slope.sum((0, 1, 2))
        if self.stride > 1:
            return None
        return np.tensordot(self.patches(slope, 1), self.weights[::-1, ::-1].swapaxes(2, 3), 3)

    def write(self, graph, x):
        weights = self.weights.transpose(3, 2, 0, 1)
        scales = np.abs(weights).max((1, 2, 3)) / 127
        operands = (
            graph.codes(np.rint(weights / scales[:, None, None, None]).astype(np.int8), scales),
            graph.codes(
                np.rint(self.bias / (scales * graph.scale)).astype(np.int32), scales * graph.scale
            ),
        )
        pads, strides = [self.size // 2] * 4, [self.stride] * 2
        return graph.node("Conv", x, *operands, pads=pads, strides=strides)


class HardSwish:
    def forward(self, x):
        self.x, self.gate = x, np.clip(x / 6 + 0.5, 0, 1)
        return x * self.gate

    def backward(self, slope):
        return slope * (self.gate + (np.abs(self.x) < 3) * self.x / 6)

    def write(self, graph, x):
        return graph.node("HardSwish", x)


class MaxPool:
    def forward(self, x):
        batch, height, width, channels = self.shape = x.shape
        blocks = x.reshape(batch, height // 2, 2, width // 2, 2, channels)
        highest = blocks.max((2, 4), keepdims=True)
        self.winners = blocks == highest
        return highest.squeeze((2, 4))

    def backward(self, slope):
        return (slope[:, :, None, :, None] * self.winners).reshape(self.shape)

    def write(self, graph, x):
        return graph.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])


class Mean:
    def forward(self, x):
        self.shape = x.shape
        return x.mean((1, 2), keepdims=True)

    def backward(self, slope):
        return np.broadcast_to(slope / (self.shape[1] * self.shape[2]), self.shape)

    def write(self, graph, x):
        return graph.node("ReduceMean", x, axes=[2, 3])


def train(rng, pixels, labels):
    """Adam on the cross-entropy, with a rate that falls to zero."""
    layers = [
        *(Conv(rng, 3, 16, stride=2), HardSwish()),
        *(Conv(rng, 16, 16), MaxPool(), HardSwish()),
        *(Conv(rng, 16, 48), HardSwish()),
        *(Mean(), Conv(rng, 48, len(SHAPES), size=1)),
    ]
    convs = [layer for layer in layers if isinstance(layer, Conv)]
    parameters = [array for conv in convs for array in (conv.weights, conv.bias)]
    moments = [np.zeros((2, *array.shape), np.float32) for array in parameters]
    for step in range(1, STEPS + 1):
        chosen = rng.integers(len(labels), size=BATCH)
        x = real(pixels[chosen])
        for layer in layers:
            x = layer.forward(x)
        slope = np.exp(x - x.max(3, keepdims=True))
        slope /= slope.sum(3, keepdims=True)
        slope[np.arange(BATCH), 0, 0, labels[chosen]] -= 1
        for layer in reversed(layers):
            slope = layer.backward(slope)
        rate = 0.012 * min(1, step / 50) * (1 - step / STEPS)
        slopes = [array for conv in convs for array in conv.slopes]
        for array, slope, (mean, square) in zip(parameters, slopes, moments, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope**2 - square)
            array -= rate * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
    return layers


class QdqGraph:
    """An ONNX graph in which every tensor passes through 8-bit codes."""

    def __init__(self):
        self.nodes, self.constants = [], []
        #: The scale of the latest activation.
        self.scale = None

    def node(self, operator, *inputs, **attributes):
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def codes(self, codes, scales):
        operands = map(self.constant, (codes, scales, np.zeros(len(codes), codes.dtype)))
        return self.node("DequantizeLinear", *operands, axis=0)

    def activation(self, x, quant):
        self.scale = np.float32(quant.scale)
        operands = self.constant(self.scale), self.constant(np.uint8(quant.zero_point))
        if x != "picture":
            x = self.node("QuantizeLinear", x, *operands)
        return self.node("DequantizeLinear", x, *operands)


def quantize(layers, pixels):
    """Each activation gets the range that it spans on these pictures."""
    graph, values, quant = QdqGraph(), real(pixels), zp.Quantization(1 / 64, 128)
    x = graph.activation("picture", quant)
    x = graph.activation(graph.node("Transpose", x, perm=[0, 3, 1, 2]), quant)
    for layer in layers:
        values = layer.forward(values)
        if not isinstance(layer, MaxPool):
            quant = zp.quantize(values, dtype=np.uint8).quant
        x = graph.activation(layer.write(graph, x), quant)
    x = graph.activation(graph.node("Flatten", x), quant)
    graph.activation(graph.node("Softmax", x), zp.Quantization(1 / 256))
    graph.nodes[-1].output[0] = "probabilities"
    inputs = [helper.make_tensor_value_info("picture", TensorProto.UINT8, ["N", SIDE, SIDE, 3])]
    outputs = [
        helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["N", len(SHAPES)])
    ]
    proto = helper.make_graph(graph.nodes, "shapes", inputs, outputs, graph.constants)
    return helper.make_model_gen_version(proto, opset_imports=[helper.make_opsetid("", 17)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rng = np.random.default_rng(0)
    pixels, labels = make_pictures(rng, 4000)
    model = quantize(train(rng, pixels, labels), pixels[:200])

    pixels, labels = make_pictures(rng, 500)
    (probabilities,) = zp.load(model.SerializeToString()).run(pixels)
    accuracy = np.mean(probabilities.argmax(1) == labels)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.txt").write_text("\n".join(SHAPES) + "\n")
    draw_shape(rng, list(SHAPES).index("star"), 256).save(folder / "sample.png")
    onnx.save(model, folder / "shapes.onnx")
    print(
        f"{folder / 'shapes.onnx'}: {model.ByteSize():,} bytes, {accuracy:.1%} right on new shapes"
    )


if __name__ == "__main__":
    main()
