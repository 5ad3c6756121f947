"""Data movement and shape arithmetic."""

import numpy as np

from tests.support import random_array
from zeropoint.quant import Quantization, Spec

from .case import case


def moved(c, name, shape, *constants, options=None, **fields):
    quant = c.quant(c.scale())
    c.add(name, [c.input(shape, quant), *map(c.constant, constants)], quant, options, **fields)


@case("RESHAPE")
def _(c, name):
    shape = c.pick([6, 20], [-1], [2, -1, 5], [1, 120, 1])
    if c.pick(False, True):
        moved(c, name, (2, 3, 20), shape)
    else:
        moved(c, name, (2, 3, 20), options="Reshape", newShape=shape)


@case("SQUEEZE")
def _(c, name):
    moved(c, name, (1, 3, 1, 5), options="Squeeze", squeezeDims=c.pick([], [0], [-2], [2, 0]))


@case("EXPAND_DIMS")
def _(c, name):
    moved(c, name, (3, 5), c.size(-3, 2))


@case("TRANSPOSE")
def _(c, name):
    moved(c, name, (2, 3, 4, 5, 18), c.rng.permutation(5).tolist())


@case("REVERSE_V2")
def _(c, name):
    moved(c, name, (3, 4, 21), c.pick([0], [2], [1, 2]))


@case("TILE")
def _(c, name):
    moved(c, name, (3, 1, 7), [c.size(1, 3) for _ in range(3)])


@case("BROADCAST_TO")
def _(c, name):
    moved(c, name, (3, 1, 7), c.pick([3, 4, 7], [2, 3, 1, 7]))
    c.writer.model.operatorCodes[0].version = 3


@case("SLICE", "SLICE at run time")
def _(c, name):
    quant, starts = c.quant(c.scale()), [c.size(0, 2) for _ in range(3)]
    x = c.input((5, 6, 30), quant)
    if c.variant:
        inputs = [c.input((3,), None, np.int32, starts), c.constant([3, 1, 20])]
    else:
        inputs = [c.constant(starts), c.constant([c.pick(-1, 1, 3) for _ in range(3)])]
    c.add(name, [x, *inputs], quant)


@case("STRIDED_SLICE", "STRIDED_SLICE with new axes")
def _(c, name):
    steps = [c.pick(1, 1, 2, -1, -3) for _ in range(3)]
    ends = [(c.pick(0, 1, -5), c.pick(3, -1, 99))[:: 1 if step > 0 else -1] for step in steps]
    masks = {"beginMask": c.size(0, 7), "endMask": c.size(0, 7)}
    if c.variant:
        masks["ellipsisMask"], masks["newAxisMask"] = c.pick((1, 0), (2, 4), (0, 2), (4, 1))
    elif steps[1] > 0:
        masks["shrinkAxisMask"] = 2
    starts, stops = map(list, zip(*ends, strict=True))
    moved(
        c,
        name,
        (5, 6, 7, 6)[: 4 if c.variant else 3],
        starts,
        stops,
        steps,
        options="StridedSlice",
        **masks,
    )


@case("PAD", "PADV2", "MIRROR_PAD")
def _(c, name):
    quant = c.quant(c.scale())
    inputs = [c.input((3, 4, 5, 6), quant), c.constant(c.rng.integers(0, 3, (4, 2)).tolist())]
    if name == "PADV2":
        inputs.append(c.constant(c.dtype.type(c.size(0, 127)), quant))
    c.add(name, inputs, quant, "MirrorPad" if name == "MIRROR_PAD" else None, mode=c.size(0, 1))


@case("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _(c, name):
    options = name.title().replace("_", "")
    moved(c, name, (2, 6, 12, 36), options=options, blockSize=c.size(1, 3))


@case("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def _(c, name):
    if c.pick(False, True):
        moved(c, name, (6, 5, 7, 3), [2, 3], [[0, 1], [2, 0]])
    else:
        moved(c, name, (6, 5, 4), [3], [[1, 0]])


@case("SPLIT", "SPLIT_V", "UNPACK")
def _(c, name):
    quant, axis = c.quant(c.scale()), c.size(-3, 2)
    x, count = c.input((6, 6, 6), quant), 6 if name == "UNPACK" else 3
    outputs = [c.output(quant) for _ in range(count)]
    if name == "SPLIT":
        c.writer.add(name, [c.constant(axis), x], outputs, "Split", numSplits=count)
    elif name == "SPLIT_V":
        inputs = [x, c.constant([1, c.pick(-1, 3), 2]), c.constant(axis)]
        c.writer.add(name, inputs, outputs, "SplitV", numSplits=count)
    else:
        c.writer.add(name, [x], outputs, "Unpack", num=count, axis=axis)


@case("PACK")
def _(c, name):
    quant = c.quant(c.scale())
    inputs = [c.input((4, 9), quant) for _ in range(3)]
    c.add(name, inputs, quant, "Pack", valuesCount=3, axis=c.size(-3, 2))


def indices(c, size, *shape):
    values = c.rng.integers(0, size, shape, np.int32)
    return c.pick(c.constant, lambda v: c.input(shape, None, np.int32, v))(values)


@case("GATHER", "GATHER_ND")
def _(c, name):
    x = c.input((3, 5, 5, 9), quant := c.quant(c.scale()))
    if name == "GATHER":
        fields = {"axis": c.pick(1, 2, -1), "batchDims": c.size(0, 1)}
        c.add(name, [x, indices(c, 5, 3, 4)], quant, "Gather", **fields)
    else:
        c.add(name, [x, indices(c, 3, 2, 4, c.size(1, 4))], quant)


@case("EMBEDDING_LOOKUP", "EMBEDDING_LOOKUP of codes")
def _(c, name):
    quant = c.quant(c.scale(), 0)
    table, stored = random_array(c.rng, Spec((20, 33), np.int8 if c.variant else c.dtype)), quant
    if c.variant:
        stored = Quantization([c.scale() for _ in range(c.pick(1, 20))], 0, 0)
    rows = c.input((7,), None, np.int32, c.rng.integers(0, 20, 7))
    c.add(name, [rows, c.constant(table, stored)], quant)


@case("DYNAMIC_UPDATE_SLICE")
def _(c, name):
    quant = c.quant(c.scale())
    inputs = [c.input((4, 6, 20), quant), c.input((c.pick(1, 4), 2, c.pick(7, 20)), quant)]
    c.add(name, [*inputs, indices(c, 9, 3)], quant)


@case("SHAPE", "RANK")
def _(c, name):
    x = c.input((4, 6, 2), c.quant(1))
    c.add(name, [x], None, name.title(), np.int32, **({"outType": 2} if name == "SHAPE" else {}))


@case("ZEROS_LIKE")
def _(c, name):
    moved(c, name, (3, 4))


@case("FILL")
def _(c, name):
    c.add(name, [c.constant([3, 25]), c.input((), quant := c.quant(c.scale()))], quant)


@case("RANGE", "BROADCAST_ARGS")
def _(c, name):
    """The result is added to an input, since a model must have one."""
    if name == "RANGE":
        step = c.pick(-3, 2) * (0.1 if c.real else 1)
        operands = [c.dtype.type(number) for number in (5, 5 + 3.5 * step, step)]
    else:
        operands = [[3, 1, 7], [2, 1, 5, 1]]
    known = c.writer.tensor((4,), c.dtype)
    c.writer.add(name, list(map(c.constant, operands)), [known])
    c.add("ADD", [c.input((1,), None, values=[1]), known], None, "Add")
