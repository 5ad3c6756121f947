"""Data movement and shape arithmetic. Shapes are constants, so the latter folds away."""

import math
from collections.abc import Iterable

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops import blocks, movement
from zeropoint.ops.elementwise import Binary, Cast
from zeropoint.ops.movement import Broadcast, Gather, GatherND, move, take_slices
from zeropoint.ops.window import Pair
from zeropoint.quant import Shape, Spec

from .elementwise import activate
from .exact import tables
from .file import MAX_OPERANDS
from .layer import Layer, converter, describe, is_index

_INDICES = "A negative index counts from the end, and one out of range takes the nearest end."


def _pairs(layer: Layer, position: int, count: int) -> list[Pair]:
    values = layer.integers(position, 2 * count)
    if min(values, default=0) < 0:
        layer.invalid(f"input {position} must not be negative, got {values}")
    return list(zip(values[::2], values[1::2], strict=True))


def _shape_constant(layer: Layer, values: object) -> Tensor:
    if not is_index(layer.out):
        layer.unsupported(f"it gives {describe(layer.out)}")
    return constant(np.array(values, np.int64).astype(layer.out.dtype))


@converter("SHAPE")
def _shape(layer: Layer) -> Tensor:
    return _shape_constant(layer, layer.input().shape)


@converter("RANK")
def _rank(layer: Layer) -> Tensor:
    return _shape_constant(layer, len(layer.input().shape))


@converter("BROADCAST_ARGS")
def _broadcast_shapes(layer: Layer) -> Tensor:
    first, second = (Spec(layer.integers(i), np.int32) for i in range(2))
    return _shape_constant(layer, Binary("add").infer(first, second))


@converter("RANGE", note="Its bounds must be known before the model runs.")
def _range(layer: Layer) -> Tensor:
    bounds = [layer.operand(i, integers=True) for i in range(3)]
    if any(x.data is None or x.spec.size != 1 or x.quant for x in bounds):
        layer.unsupported("its bounds must be plain numbers, known before the model runs")
    start, stop, step = (x.values.item() for x in bounds)
    if step == 0 or not 0 <= (stop - start) / step <= MAX_OPERANDS**2:
        layer.invalid(f"cannot count from {start} to {stop} in steps of {step}")
    start, stop, step = (x.values.reshape(()) for x in bounds)
    terms = np.full(math.ceil((stop - start) / step), step)
    terms[:1] = start
    # Floats round after each step, as in LiteRT.
    return constant(terms.cumsum(dtype=terms.dtype))


@converter("FILL")
def _fill(layer: Layer) -> Tensor:
    value = layer.reshape(layer.input(1), ())
    return move(layer.graph, Broadcast(tuple(layer.integers(0))), value)


@converter("ZEROS_LIKE")
def _zeros_like(layer: Layer) -> Tensor:
    x = layer.input()
    return move(layer.graph, Broadcast(x.shape), constant(np.zeros((), x.dtype)))


@converter("BROADCAST_TO")
def _broadcast_to(layer: Layer) -> Tensor:
    return move(layer.graph, Broadcast(tuple(layer.integers(1))), layer.input())


def _shape_in_file(layer: Layer) -> Shape:
    return layer.input().shape[: -1 if layer.complex else None]


def _reshaped(layer: Layer, shape: Iterable[int]) -> Tensor:
    return layer.reshape(layer.input(), (*shape, 2) if layer.complex else shape)


def _baked_batch(layer: Layer) -> int:
    """The batch, where a leading 1 could also be meant as it stands, but hardly is.

    A converter that knew the batch to be free would not have written it as a number.
    """
    signature = layer.declared_input(0).shape_signature
    return layer.batch() if len(signature) > 2 and signature[0] == 1 else 1


@converter("RESHAPE", also="complex64", note="A batch of 1 in its shape follows the real batch.")
def _reshape(layer: Layer) -> Tensor:
    shape = layer.optional(1)
    if shape is not None and len(shape.shape) == 1:
        sizes = layer.integers(1)
    else:
        # Old files keep the shape in the options, and write a scalar's as [0].
        sizes = list(layer.options["new_shape"] or ())
        sizes = [] if sizes == [0] else sizes
    if sizes[:1] == [1] and math.prod(sizes) != layer.input().spec.size:
        sizes[0] = _baked_batch(layer) if -1 in sizes else layer.batch()
    return _reshaped(layer, sizes)


@converter("SQUEEZE", also="complex64")
def _squeeze(layer: Layer) -> Tensor:
    shape = _shape_in_file(layer)
    dropped = {layer.axis(axis, len(shape)) for axis in layer.options["squeeze_dims"] or ()}
    if any(shape[axis] != 1 for axis in dropped):
        layer.invalid(f"cannot drop the axes {sorted(dropped)} of shape {shape}")
    dropped = dropped or {axis for axis, size in enumerate(shape) if size == 1}
    return _reshaped(layer, (size for axis, size in enumerate(shape) if axis not in dropped))


@converter("EXPAND_DIMS", also="complex64")
def _expand_dims(layer: Layer) -> Tensor:
    shape = _shape_in_file(layer)
    axis = layer.axis(layer.integers(1, 1)[0], len(shape) + 1)
    return _reshaped(layer, (*shape[:axis], 1, *shape[axis:]))


@converter("DENSIFY", note="Sparse weights are unpacked when loading.")
def _densify(layer: Layer) -> Tensor:
    return layer.input()


@converter("TRANSPOSE")
def _transpose(layer: Layer) -> Tensor:
    return movement.transpose(layer.graph, layer.input(), layer.integers(1))


@converter("REVERSE_V2")
def _reverse(layer: Layer) -> Tensor:
    x = layer.input()
    axes = {layer.axis(axis, len(x.shape)) for axis in layer.integers(1)}
    steps = [slice(None, None, -1 if axis in axes else 1) for axis in range(len(x.shape))]
    return take_slices(layer.graph, x, steps)


@converter("SLICE")
def _slice(layer: Layer) -> Tensor:
    x = layer.input()
    sizes = layer.integers(2, len(x.shape))
    if layer.input(1).data is None and -1 not in sizes:
        for axis, first in layer.starts(1, x, tuple(sizes)):
            steps = constant(np.arange(sizes[axis], dtype=first.dtype))
            x = move(layer.graph, Gather(axis), x, layer.graph.add(Binary("add"), steps, first))
        return x
    starts, slices = layer.integers(1, len(x.shape)), []
    if starts[:1] + sizes[:1] == [0, 1]:
        sizes[0] = _baked_batch(layer)
    for start, size, whole in zip(starts, sizes, x.shape, strict=True):
        stop = whole if size == -1 else start + size
        if not 0 <= start <= stop <= whole:
            layer.invalid(f"sizes {sizes} from {starts} do not lie within shape {x.shape}")
        slices.append(slice(start, stop))
    return take_slices(layer.graph, x, slices)


@converter("STRIDED_SLICE")
def _strided_slice(layer: Layer) -> Tensor:
    x, starts = layer.input(), layer.integers(1)
    stops, steps = (layer.integers(i, len(starts)) for i in (2, 3))
    if 0 in steps:
        layer.invalid(f"strides {steps} must not be zero")
    if starts[:1] + stops[:1] + steps[:1] == [0, 1, 1]:
        stops[0] = _baked_batch(layer)

    def flagged(mask: str, entry: int) -> bool:
        return bool(layer.options[f"{mask}_mask"] >> entry & 1)

    slices: list[slice] = []
    shape: list[int] = []
    for entry, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        left = x.shape[len(slices) :]
        if flagged("ellipsis", entry):
            later = sum(not flagged("new_axis", i) for i in range(entry + 1, len(starts)))
            kept = left[: max(len(left) - later, 0)]
            slices += [slice(None)] * len(kept)
            shape += kept
        elif flagged("new_axis", entry):
            shape.append(1)
        elif not left:
            layer.invalid(f"{len(starts)} entries are too many for shape {x.shape}")
        elif flagged("shrink_axis", entry):
            index = 0 if flagged("begin", entry) else start
            if not -left[0] <= index < left[0]:
                layer.invalid(f"index {index} lies outside axis {len(slices)} of {x.shape}")
            slices.append(slice(index, index + 1 or None))
        else:
            part = slice(None if flagged("begin", entry) else start, None, step)
            if layer.options["offset"]:
                stop += part.indices(left[0])[0]
            slices.append(slice(part.start, None if flagged("end", entry) else stop, step))
            shape.append(len(range(left[0])[slices[-1]]))
    shape += x.shape[len(slices) :]
    return layer.reshape(take_slices(layer.graph, x, slices), shape)


def _split_evenly(layer: Layer, x: Tensor, axis: int) -> list[Tensor]:
    parts = len(layer.operator.outputs)
    if parts == 0 or x.shape[axis] % parts:
        layer.invalid(f"cannot split axis {axis} of {x.shape} into {parts} equal parts")
    return movement.split(layer.graph, x, [x.shape[axis] // parts] * parts, axis)


@converter("SPLIT")
def _split(layer: Layer) -> list[Tensor]:
    x = layer.input(1)
    return _split_evenly(layer, x, layer.axis(layer.integers(0, 1)[0], len(x.shape)))


@converter("SPLIT_V")
def _split_v(layer: Layer) -> list[Tensor]:
    x, sizes = layer.input(), layer.integers(1)
    axis = layer.axis(layer.integers(2, 1)[0], len(x.shape))
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return movement.split(layer.graph, x, sizes, axis)


@converter("UNPACK")
def _unpack(layer: Layer) -> list[Tensor]:
    x = layer.input()
    axis = layer.axis(layer.options["axis"], len(x.shape))
    if x.shape[axis] != len(layer.operator.outputs):
        layer.invalid(f"axis {axis} of {x.shape} does not give {len(layer.operator.outputs)} parts")
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [layer.reshape(part, shape) for part in _split_evenly(layer, x, axis)]


@converter("CONCATENATION")
def _concatenation(layer: Layer) -> Tensor:
    parts = [
        tables.joined(layer, x) if layer.exact else layer.relabel(x, layer.out)
        for x in layer.inputs()
    ]
    axis = layer.axis(layer.options["axis"], len(parts[0].shape))
    return activate(layer, movement.concatenate(layer.graph, parts, axis))


@converter("PACK")
def _pack(layer: Layer) -> Tensor:
    parts = [layer.relabel(x, layer.out) for x in layer.inputs()]
    axis = layer.axis(layer.options["axis"], len(parts[0].shape) + 1)
    return movement.stack(layer.graph, parts, axis)


@converter("PAD", "PADV2")
def _pad(layer: Layer) -> Tensor:
    x, fill, value = layer.relabel(layer.input(), layer.out), layer.optional(2), 0
    if fill is not None:
        if fill.spec.size != 1 or fill.dtype != x.dtype:
            layer.invalid(f"the value to pad with must be one {x.dtype}, got {fill.spec}")
        if fill.data is None:
            layer.unsupported("the value to pad with must be known before the model runs")
        # The value is a code of the output, whatever its own quantization says.
        value = (fill.data.item() - x.spec.zero_point) * (x.spec.scale if x.quant else 1)
    return movement.pad(layer.graph, x, _pairs(layer, 1, len(x.shape)), value=value)


@converter("MIRROR_PAD")
def _mirror_pad(layer: Layer) -> Tensor:
    x, symmetric = layer.input(), layer.options["mode"] == 1
    widths = _pairs(layer, 1, len(x.shape))
    for pair, size in zip(widths, x.shape, strict=True):
        if max(pair) > max(size - 1 + symmetric, 0):
            layer.invalid(f"cannot mirror {widths} elements of shape {x.shape}")
    return movement.pad(layer.graph, x, widths, "symmetric" if symmetric else "reflect")


@converter("TILE")
def _tile(layer: Layer) -> Tensor:
    return movement.tile(layer.graph, layer.input(), layer.integers(1))


@converter("DEPTH_TO_SPACE")
def _depth_to_space(layer: Layer) -> Tensor:
    return blocks.depth_to_space(layer.graph, layer.input(), (layer.options["block_size"],) * 2)


@converter("SPACE_TO_DEPTH")
def _space_to_depth(layer: Layer) -> Tensor:
    return blocks.space_to_depth(layer.graph, layer.input(), (layer.options["block_size"],) * 2)


@converter("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def _batch_and_space(layer: Layer) -> Tensor:
    x, block = layer.input(), layer.integers(1)
    if not 0 < len(block) < len(x.shape):
        layer.invalid(f"block {block} does not fit shape {x.shape}")
    to_batch = layer.operator.name == "SPACE_TO_BATCH_ND"
    build = blocks.space_to_batch if to_batch else blocks.batch_to_space
    x, edges = layer.relabel(x, layer.out), _pairs(layer, 2, len(block))
    if not layer.micro:
        return build(layer.graph, x, block, edges)
    # Micro pads with the code 0, whatever that means.
    codes = layer.graph.add(Cast(), x, dtype=x.dtype)
    return layer.add(Cast(), build(layer.graph, codes, block, edges))


@converter("GATHER", note=_INDICES)
def _gather(layer: Layer) -> Tensor:
    x, indices, batch = layer.input(), layer.input(1), layer.options["batch_dims"]
    batch = layer.axis(batch, len(indices.shape)) if batch < 0 else batch
    op = Gather(layer.axis(layer.options["axis"], len(x.shape)), batch)
    return move(layer.graph, op, x, indices)


@converter("EMBEDDING_LOOKUP", note=_INDICES)
def _embedding_lookup(layer: Layer) -> Tensor:
    graph, indices, table = layer.graph, layer.input(), layer.input(1)
    if table.quant is None or layer.out.quant is not None:
        return move(graph, Gather(0), table, indices)
    if table.quant.axis != 0:
        return layer.real(move(graph, Gather(0), table, indices))
    if layer.micro:
        layer.no_rule("a table with a scale for each row")
    # Each row has its own scale, which must be looked up with it.
    scale, zero_point = table.quant.broadcast(len(table.shape))
    codes, scales, zero_points = (
        graph.add(Cast(), graph.add(Gather(0), rows, indices), dtype=np.float32)
        for rows in (
            graph.add(Cast(), table, dtype=table.dtype),
            constant(scale),
            constant(zero_point),
        )
    )
    return graph.add(Binary("multiply"), graph.add(Binary("subtract"), codes, zero_points), scales)


@converter("GATHER_ND", note=_INDICES)
def _gather_nd(layer: Layer) -> Tensor:
    return move(layer.graph, GatherND(), layer.input(), layer.input(1))
