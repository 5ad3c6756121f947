"""Quantizing and dequantizing."""

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import REQUANTIZE, Builder, from_front, refuse, require
from zeropoint.loaders.onnx.lowering import NARROW_TYPES, Codes, Parameter, lowers
from zeropoint.loaders.onnx.tensors import TYPES, element_type
from zeropoint.ops.movement import Gather, reshape
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import CODE_TYPES, DType, Quantization


def quantization(
    graph: Builder, scale: Tensor, zero_point: Tensor | None, axis: int | None = None
) -> Quantization:
    """For the operators whose scales and zero points must be known at compile time."""
    if not _are_constant(graph, scale, zero_point):
        refuse("a scale or zero point is computed at run time, but must be a constant")
    scales = graph.value(scale).ravel()
    zero_points = None if zero_point is None else graph.value(zero_point).ravel()
    if axis is None:
        count = max(scales.size, 1 if zero_points is None else zero_points.size)
        require(count == 1, f"needs one scale and zero point here, got {count}")
    return Quantization(scales, zero_points, axis)


def labelled(
    graph: Builder, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int | None = None
) -> Tensor:
    """The codes `x` with their quantization."""
    check_zero_point(x.dtype, zero_point)
    return graph.label(x, quantization(graph, scale, zero_point, axis))


def check_zero_point(dtype: DType, zero_point: Tensor | None) -> None:
    if zero_point is not None and zero_point.dtype != dtype:
        require(False, f"the codes are {dtype}, but their zero point is {zero_point.dtype}")


def _are_constant(graph: Builder, *tensors: Tensor | None) -> bool:
    return all(tensor is None or graph.is_constant(tensor) for tensor in tensors)


def _is_simple(graph: Builder, scale: Tensor, zero_point: Tensor | None, block_size: int) -> bool:
    """Whether a `Quantization` can express these. If not, the formula is spelt out in floats."""
    return scale.dtype == np.float32 and not block_size and _are_constant(graph, scale, zero_point)


def _spread(graph: Builder, values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    values = graph.label(values, None)
    if values.spec.size == 1:
        return reshape(graph, values, ())
    axis = from_front(axis, len(x.shape))
    if not block_size:
        return reshape(graph, values, [x.shape[axis]] + [1] * (len(x.shape) - 1 - axis))
    require(block_size > 0, f"block_size={block_size} must not be negative")
    blocks = (*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :])
    require(values.shape == blocks, f"{blocks} blocks do not match parameters {values.shape}")
    return graph.add(Gather(axis), values, constant(np.arange(x.shape[axis]) // block_size))


def _float_type(code: int, default: DType) -> DType:
    dtype = element_type(code) if code else default
    if dtype not in TYPES or dtype.kind != "f":
        refuse(f"{dtype} is not supported")
    return dtype


@lowers(
    "QuantizeLinear",
    "com.microsoft.QuantizeLinear",
    role="light",
    note="to 8- or 16-bit integers; blocked or float16 scales leave their neighbours in float",
)
def quantize_linear(
    graph: Builder,
    x: Tensor,
    scale: Parameter,
    zero_point: Parameter | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = np.dtype(np.uint8) if zero_point is None else zero_point.dtype
    if output_dtype:
        dtype = element_type(output_dtype)
        check_zero_point(dtype, zero_point)
    if dtype not in (*CODE_TYPES, np.int32):
        refuse(f"{dtype} is not supported")
    real = _float_type(precision, scale.dtype)
    x, scale = graph.cast(x, real), graph.cast(scale, real)
    if _is_simple(graph, scale, zero_point, block_size):
        quant = quantization(graph, scale, zero_point, axis)
        return graph.add(REQUANTIZE, x, dtype=dtype, quant=quant)
    steps = graph.binary("divide", x, _spread(graph, scale, x, axis, block_size))
    steps = graph.unary("round", graph.cast(steps, np.float32))
    if zero_point is not None:
        offset = graph.cast(_spread(graph, zero_point, x, axis, block_size), np.float32)
        steps = graph.binary("add", steps, offset)
    return graph.cast(steps, dtype)


@lowers(
    "DequantizeLinear",
    "com.microsoft.DequantizeLinear",
    role="light",
    note="from 8-, 16- or 32-bit integers, and from constant 2- or 4-bit ones",
    narrow=True,
)
def dequantize_linear(
    graph: Builder,
    x: Codes,
    scale: Parameter,
    zero_point: Parameter | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    check_zero_point(x.dtype, zero_point)
    if wider := NARROW_TYPES.get(x.dtype.name):
        x = constant(x.values.astype(wider))
        zero_point = zero_point and constant(zero_point.values.astype(wider))
    require(x.dtype in (*CODE_TYPES, np.int32), f"cannot dequantize {x.dtype}")
    real = _float_type(output_dtype, scale.dtype)
    if _is_simple(graph, scale, zero_point, block_size):
        if x.data is not None and scale.spec.size > 1:
            x, scale = _without_dead_channels(graph, x, scale, zero_point, axis)
        codes = labelled(graph, x, scale, zero_point, axis)
        return graph.cast(graph.add(REQUANTIZE, codes, dtype=np.float32), real)
    steps = graph.cast(graph.label(x, None), np.float32)
    if zero_point is not None:
        offset = graph.cast(_spread(graph, zero_point, x, axis, block_size), np.float32)
        steps = graph.binary("subtract", steps, offset)
    factor = graph.cast(_spread(graph, scale, x, axis, block_size), np.float32)
    return graph.cast(graph.binary("multiply", steps, factor), real)


def _without_dead_channels(
    graph: Builder, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int
) -> tuple[Tensor, Tensor]:
    """Some quantizers give a channel of zeros the scale 0. Say the same with a positive one."""
    scales = graph.value(scale)
    if scales.all() or not scales.any():
        return x, scale
    dead = graph.value(_spread(graph, scale, x, axis, 0)) == 0
    zeros = 0 if zero_point is None else graph.value(_spread(graph, zero_point, x, axis, 0))
    smallest = scales[scales != 0].min()
    return constant(np.where(dead, zeros, x.values)), constant(np.where(scales, scales, smallest))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize_linear(graph: Builder, x: Tensor) -> list[Tensor]:
    require(x.dtype == np.float32, f"x must be float32, got {x.dtype}")
    every_axis = tuple(range(len(x.shape)))
    lowest = graph.unary("clip", graph.add(Reduce("min", every_axis), x), -np.inf, 0)
    highest = graph.unary("clip", graph.add(Reduce("max", every_axis), x), 0, np.inf)
    scale = graph.binary("divide", graph.binary("subtract", highest, lowest), 255)
    # All zeros take the scale 1.
    scale = graph.binary("add", scale, graph.unary("linear", graph.unary("sign", scale), -1, 1))
    zero_point = quantize_linear(graph, graph.unary("negative", lowest), scale)
    zero_point = graph.label(zero_point, None)
    return [quantize_linear(graph, x, scale, zero_point), scale, zero_point]
