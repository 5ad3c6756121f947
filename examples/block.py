"""A MobileNetV3 block built from operators: quantize it, compile it, and check it against floats.

    python examples/block.py

The weights are random. One function defines the block for real values and for codes alike.
"""

import timeit

import numpy as np

import zeropoint as zp

CHANNELS, WIDE, SQUEEZED, SIDE = 40, 120, 32, 28


def block(x, layer):
    """An inverted residual with squeeze and excitation.

    `layer(name, operator, *arrays, **options)` calls an operator with the weights and the result's
    quantization that belong to the name. The other operators choose their own.
    """
    wide = zp.hard_swish(layer("expand", zp.conv2d, x))
    wide = zp.hard_swish(layer("depthwise", zp.conv2d, wide, padding="same", groups=WIDE))
    summary = zp.mean(wide, axis=(1, 2), keepdims=True)
    gate = layer("excite", zp.conv2d, zp.relu(layer("squeeze", zp.conv2d, summary)))
    gated = layer("gate", zp.multiply, wide, zp.hard_sigmoid(gate))
    return layer("residual", zp.add, x, layer("project", zp.conv2d, gated))


def random_parameters(rng):
    """The OHWI weights and the bias of each convolution."""
    shapes = {
        "expand": (WIDE, 1, 1, CHANNELS),
        "depthwise": (WIDE, 5, 5, 1),
        "squeeze": (SQUEEZED, 1, 1, WIDE),
        "excite": (WIDE, 1, 1, SQUEEZED),
        "project": (CHANNELS, 1, 1, WIDE),
    }
    return {
        name: (
            rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32),
            rng.normal(0, 0.1, shape[0]).astype(np.float32),
        )
        for name, shape in shapes.items()
    }


def main():
    rng = np.random.default_rng(0)
    parameters = random_parameters(rng)
    sample = rng.standard_normal((1, SIDE, SIDE, CHANNELS), np.float32)

    # A run in float32 shows the range of each layer's result.
    quants = {}

    def float_layer(name, operator, *arrays, **options):
        y = operator(*arrays, *parameters.get(name, ()), **options)
        quants[name] = zp.quantize(y).quant
        return y

    expected = block(sample, float_layer)

    # Weights get a scale for each filter. A bias may stay in real values.
    quantized = {
        name: (zp.quantize(weights, axis=0, symmetric=True), bias)
        for name, (weights, bias) in parameters.items()
    }

    def int8_layer(name, operator, *arrays, **options):
        return operator(*arrays, *quantized.get(name, ()), **options, quant=quants[name])

    x = zp.quantize(sample)
    program = zp.compile(lambda x: block(x, int8_layer), x)
    y = program(x)
    print(program.explain())

    same = np.array_equal(y.codes, block(x, int8_layer).codes)
    error = np.abs(y.dequantize() - expected).mean() / y.quant.scale
    seconds = min(timeit.repeat(lambda: program(x, out=y), number=20, repeat=5)) / 20
    print(f"\nThe same bytes as the separate calls: {same}")
    print(f"Mean distance from float32: {error:.2f} steps")
    print(f"One call: {seconds * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
