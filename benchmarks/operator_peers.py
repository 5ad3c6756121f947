"""One quantized operator in LiteRT, ONNX Runtime, PyTorch and OpenCV, ready to be called."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import zeropoint as zp
from zeropoint.tools.peers import import_peer

# The writers of one-operator model files belong to the tests.
sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import onnx_writer, tflite_writer

ort, torch, cv2 = map(import_peer, ("onnxruntime", "torch", "cv2"))
warnings.filterwarnings("ignore", module="torch|operator_peers")


def stored(x):
    return getattr(x, "codes", x)


@dataclass(frozen=True)
class Problem:
    """The uint8 or float32 inputs of an operator, and zeropoint's result."""

    inputs: list
    result: object
    threads: int

    @property
    def quant(self):
        return getattr(self.result, "quant", None)

    @property
    def codes(self):
        return stored(self.result)


def _signed(quant):
    return quant and zp.Quantization(quant.scale, quant.zero_point - 128)


def litert(name, *constants, options=None, **fields):
    """The operator on int8, which LiteRT favours. Only `invoke` is timed, without any copy."""

    def prepare(problem):
        writer, expected = tflite_writer.Writer(), problem.codes
        arrays = [
            (x.codes ^ 128).view(np.int8) if x.dtype == np.uint8 else x for x in problem.inputs
        ]
        operands = [
            writer.input(x.shape, array.dtype, _signed(getattr(x, "quant", None)))
            for x, array in zip(problem.inputs, arrays, strict=True)
        ]
        operands += [c(writer, problem) if callable(c) else writer.constant(c) for c in constants]
        dtype = np.int8 if problem.quant else expected.dtype
        y = writer.tensor(expected.shape, dtype, _signed(problem.quant))
        writer.add(name, operands, [y], options, **fields)
        interpreter = tflite_writer.litert.Interpreter(
            model_content=writer.finish(y), num_threads=problem.threads
        )
        interpreter.allocate_tensors()
        (result,) = tflite_writer.invoke(interpreter, arrays)
        return interpreter.invoke, result.view(np.uint8) ^ 128 if problem.quant else result

    return "LiteRT", prepare


def result_size(writer, problem):
    """For `litert`: the height and width of the result."""
    return writer.constant(problem.codes.shape[1:3])


def _session(problem, writer, output):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = problem.threads, 3
    session = ort.InferenceSession(writer.bytes(output), options)
    feeds = {f"x{i}": stored(x) for i, x in enumerate(problem.inputs)}
    return lambda: session.run(None, feeds), session.run(None, feeds)[0]


def _encoding(quant):
    return np.float32(quant.scale), np.uint8(quant.zero_point)


def encodings(problem):
    """The scale and zero point of the first input, then of the result."""
    return *_encoding(problem.inputs[0].quant), *_encoding(problem.quant)


def onnx(build, on="reals"):
    """`build(writer, problem, *inputs)` between dequantizing and quantizing nodes.

    ONNX Runtime turns that into its quantized operator where it has one. With `on="codes"` the
    graph is bare.
    """

    def prepare(problem):
        w = onnx_writer.Writer(opset=20)
        operands = [w.input(x.shape, x.dtype) for x in problem.inputs]
        if on == "reals":
            pairs = zip(operands, problem.inputs, strict=True)
            operands = [w.DequantizeLinear(name, *_encoding(x.quant)) for name, x in pairs]
        y = build(w, problem, *operands)
        if on == "reals" and problem.quant:
            y = w.QuantizeLinear(y, *_encoding(problem.quant))
        return _session(problem, w, y)

    return "ONNX Runtime", prepare


def pytorch(function, on="quantized", channels_first=False):
    """`function(problem, *tensors)` on quantized tensors, on bare codes, or on their reals.

    Reals are for operators without a quantized form, so converting is part of the time.
    """

    def prepare(problem):
        torch.set_num_threads(problem.threads)
        tensors = [torch.from_numpy(stored(x)) for x in problem.inputs]
        if on != "codes":
            tensors = [
                torch._make_per_tensor_quantized_tensor(t, x.quant.scale, x.quant.zero_point)
                for t, x in zip(tensors, problem.inputs, strict=True)
            ]
        if channels_first:
            tensors = [t.permute(0, 3, 1, 2) for t in tensors]

        def through_reals():
            y = function(problem, *(t.dequantize() for t in tensors))
            return torch.quantize_per_tensor(y, *torch_encoding(problem), torch.quint8)

        call = through_reals if on == "reals" else lambda: function(problem, *tensors)
        y = call()
        y = y.int_repr() if y.is_quantized else y
        return call, (y.permute(0, 2, 3, 1) if channels_first else y).numpy()

    return "PyTorch", prepare


def torch_encoding(problem):
    return problem.quant.scale, problem.quant.zero_point


def opencv(build):
    """`build(problem, *images)` gives the call. An image is the batch's first."""

    def prepare(problem):
        cv2.setNumThreads(problem.threads)
        call = build(problem, *(x.codes[0] for x in problem.inputs))
        return call, call()

    return "OpenCV", prepare
