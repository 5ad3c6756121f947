"""The kernels of pooling, reductions, resize and softmax, against their references."""

from dataclasses import replace

import numpy as np
import pytest

from tests.spatial_cases import (
    LONG_RESIZES,
    Case,
    chance,
    one_of,
    pool_case,
    reduce_case,
    resize_case,
    softmax_case,
)
from tests.support import build, check_kernels, new_input, random_array, random_quant
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.ir import evaluate
from zeropoint.ops.elementwise import Binary, Unary
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import KINDS, Reduce
from zeropoint.ops.resize import MODES, Resize
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import Quantization, Spec

QUANT, FINER = Quantization(0.05, 3), Quantization(0.02, -7)
PROBABILITY = Quantization(1 / 256, -128)
WINDOW = {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1))}
both_ways = pytest.mark.parametrize("specialised", [True, False], ids=["specialised", "any size"])


def check(case, target, rng, array=None, **options):
    tolerance = 3e-3 if case.x.dtype == np.float16 else 2e-4
    return check_kernels(
        case.graph(),
        target,
        rng,
        arrays=[case.array(rng) if array is None else array],
        tolerance=None if case.x.quant else tolerance,
        threads=2,
        **options,
    )


def of_bytes(op, shape, quant=QUANT, dtype=np.int8):
    return Case(op, Spec(shape, np.int8, QUANT), np.dtype(dtype), quant)


@pytest.mark.parametrize("kind", ["max", "avg", "l2", "indices"])
def test_random_pooling(target, rng, kind):
    for i in range(6):
        check(pool_case(rng, kind), target, rng, specialised=i % 3 > 0)


@pytest.mark.parametrize("kind", KINDS)
def test_random_reductions(target, rng, kind):
    for i in range(8):
        check(reduce_case(rng, kind), target, rng, specialised=i % 3 > 0)


@pytest.mark.parametrize("mode", MODES)
def test_random_resizes(target, rng, mode):
    for i in range(8):
        check(resize_case(rng, mode, onnx=i > 5), target, rng, specialised=i % 3 > 0)


@pytest.mark.parametrize("log", [False, True])
def test_random_softmax(target, rng, log):
    for i in range(8):
        check(softmax_case(rng, log), target, rng, specialised=i % 3 > 0)


#: Every candidate, with a node for which the table must choose it.
CHOICES = [
    ("max_pool_codes", Pool("max", **WINDOW), Quantization([0.05], [3])),
    ("max_pool_requantize", Pool("max", **WINDOW), FINER),
    ("avg_pool_codes", Pool("avg", **WINDOW), QUANT),
    ("avg_pool_requantize", Pool("avg", True, **WINDOW), FINER),
    ("l2_pool", Pool("l2", **WINDOW), QUANT),
    ("reduce_blocks", Reduce("max", (3,)), FINER),
    ("reduce_short_rows", Reduce("mean", (2, 3)), FINER),
    ("reduce_rows", Reduce("mean", (1, 2, 3)), FINER),
    ("reduce_stacks", Reduce("mean", (2,)), FINER),
    ("reduce_columns", Reduce("mean", (1, 2)), FINER),
    ("reduce_short_products", Reduce("prod", (3,)), QUANT),
    ("reduce_in_order", Reduce("prod", (1,)), QUANT),
    ("resize_nearest_codes", Resize((20, 31), "nearest"), QUANT),
    ("resize_nearest_requantize", Resize((20, 31), "nearest"), FINER),
    ("resize_codes", Resize((20, 31)), QUANT),
    ("resize_requantize", Resize((20, 31)), FINER),
    ("softmax_short_rows", Softmax(), PROBABILITY),
    ("softmax_stacked", Softmax(2), PROBABILITY),
    ("softmax_columns", Softmax(1), PROBABILITY),
]


@pytest.mark.parametrize(("kernel", "op", "quant"), CHOICES, ids=[row[0] for row in CHOICES])
def test_kernel_is_chosen_and_fuses(target, rng, kernel, op, quant):
    graph = of_bytes(op, (2, 13, 29, 3), quant).graph()
    (y,) = graph.outputs
    other = new_input(graph, y.shape, np.int8, random_quant(rng, np.int8))
    y = graph.add(Binary("add"), y, other, quant=Quantization(0.2, 5))
    graph.outputs = [graph.add(Unary("hard_swish"), y)]
    (step,) = check_kernels(graph, target, rng)
    assert step.kernel == kernel


@pytest.mark.parametrize(("kernel", "op", "quant"), CHOICES, ids=[row[0] for row in CHOICES])
def test_one_kernel_serves_every_size_and_scale(target, kernel, op, quant):
    def kernels(shape, gain, shift):
        x, out = (Quantization(q.scale * gain, q.zero_point + shift) for q in (QUANT, quant))
        out = quant if isinstance(op, Softmax) else out
        graph = Case(op, Spec(shape, np.int8, x), np.int8, out).graph()
        return set(compile_for_cpu(graph, target, 1, specialised=False).kernels)

    first = kernels((1, 1, 2, 3), 1, 0)
    assert kernels((3, 20, 31, 3), 7.3, -3) == first
    assert kernels((1, 700, 901, 3), 1e-4, 100) == first


@pytest.mark.parametrize("kind", KINDS)
def test_short_rows(target, rng, kind):
    """Code for any size holds this kernel too, so it can afford every length."""
    for dtype, specialised, lengths in [
        (one_of(rng, ["int8", "uint8"]), False, [5, 15, 16, 17, 32, 33, 112, 113, 127, 128, 129]),
        ("int8", True, [one_of(rng, [9, 21, 72])]),
        ("uint8", True, [one_of(rng, [10, 19, 127])]),
    ]:
        op, indexes = Reduce(kind, (1,), last_index=chance(rng)), kind.startswith("arg")
        kernel = "reduce_short_products" if kind == "prod" else "reduce_short_rows"
        for length in lengths:
            shape = one_of(rng, [8, 63, 64, 65, 131]), length
            x = Spec(shape, dtype, Quantization(0.02, 127 if dtype == "uint8" else -3))
            case = Case(op, x, np.int64 if indexes else np.float32, None)
            check(
                case, target, rng, specialised=specialised, kernel=kernel if specialised else None
            )


@pytest.mark.parametrize(
    ("op", "quant"),
    [
        (Softmax(), PROBABILITY),
        (Softmax(), Quantization(1 / 255, -128)),
        (Softmax(log=True), FINER),
    ],
)
def test_softmax_of_many_short_rows(target, rng, op, quant):
    for length in (5, 15, 16, 17, 33, 56, 57):
        case = of_bytes(op, (one_of(rng, [128, 129, 191, 700]), length), quant)
        check(case, target, rng, specialised=False)
    check(of_bytes(op, (333, 21), quant), target, rng, kernel="softmax_transposed")


@pytest.mark.parametrize("kind", [*KINDS, "softmax", "log_softmax"])
def test_few_elements_within_the_axis(target, rng, kind):
    for i in range(4):
        case = softmax_case(rng, "log" in kind) if "softmax" in kind else reduce_case(rng, kind)
        axis = {"axis": 1} if "softmax" in kind else {"axes": (1,)}
        shape = (
            one_of(rng, [9, 131]),
            one_of(rng, [3, 9, 21, 64, 99]),
            one_of(rng, [2, 3, 5, 8, 19]),
        )
        case = case._replace(op=replace(case.op, **axis), x=case.x.with_shape(shape))
        check(case, target, rng, specialised=i > 0)


@both_ways
@pytest.mark.parametrize(
    "case",
    [
        of_bytes(Pool("avg", **WINDOW), (1, 5, 700, 72)),
        of_bytes(PoolIndices(**WINDOW), (1, 4, 9001, 1), None, np.int64),
        of_bytes(Resize((9, 1500), border=0.5), (2, 4, 700, 21)),
        of_bytes(Resize((5, 9001)), (1, 3, 4000, 3), FINER),
        of_bytes(Resize((3, 5), "area"), (1, 400, 701, 3)),
        *LONG_RESIZES,
        of_bytes(Reduce("mean", (0, 1)), (600, 500, 3), FINER),
        of_bytes(Reduce("argmax", (0,), last_index=True), (9000, 70), None, np.int64),
        of_bytes(Reduce("sum", (0,)), (40, 20_000), Quantization(1.0)),
        of_bytes(Reduce("argmin", (1,)), (3, 70_000), None, np.int64),
        of_bytes(Reduce("prod", (1,)), (9, 300), Quantization(1e38)),
        of_bytes(Softmax(), (37, 1001), PROBABILITY),
        of_bytes(Softmax(), (2, 40_000), Quantization(1e-6, -128)),
    ],
    ids=lambda case: f"{case.op.name}{case.x.shape}",
)
def test_inputs_that_are_cut_into_strips_and_parts(target, rng, case, specialised):
    check(case, target, rng, specialised=specialised)


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "axis"),
    [
        ("sum", np.uint8, (8_500_000,), 0),
        ("sum", np.uint16, (2, 40_000), 1),
        ("sum_squares", np.uint8, (2, 40_000), 1),
        ("sum_squares", np.uint16, (300, 5), 0),
    ],
)
def test_sums_past_int32(target, rng, kind, dtype, shape, axis):
    codes, op = np.full(shape, np.iinfo(dtype).max, dtype), Reduce(kind, (axis,))
    case = Case(op, Spec(shape, dtype, Quantization(1.0)), np.dtype("float32"), None)
    assert shape[axis] * float(codes.flat[0]) ** (1 if kind == "sum" else 2) > 2**31
    check(case, target, rng, codes, specialised=False)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_extreme_among_equals(target, rng, axis, last):
    case = of_bytes(Reduce("argmax", (axis,), last_index=last), (77, 11), None, np.int64)
    check(case, target, rng, np.full((77, 11), -128, np.int8))


@pytest.mark.parametrize(
    "op",
    [
        Reduce("max", (3,)),
        Reduce("argmin", (1, 2)),
        Reduce("prod", (1,)),
        Pool("max", **WINDOW),
        PoolIndices(**WINDOW),
        Softmax(),
        Softmax(1, log=True),
    ],
    ids=lambda op: op.name,
)
def test_special_floats(target, rng, op):
    x = Spec((3, 4, 5, 19), np.float32)
    special = rng.choice(np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0]), x.shape)
    values = np.where(rng.random(x.shape) < 0.05, special, random_array(rng, x))
    indexes = isinstance(op, PoolIndices) or op.name == "argmin"
    check(Case(op, x, np.int64 if indexes else np.float32, None), target, rng, values)


@pytest.mark.parametrize("scales", [(1e-38, 3e38), (3e38, 1e-38), (3e38, 3e38), (1e-44, 1e-44)])
def test_extreme_scales(target, rng, scales):
    x, out = Spec((1, 6, 7, 5), np.int8, Quantization(scales[0], 3)), Quantization(scales[1], -5)
    reductions = (Reduce(kind, (1, 2)) for kind in ("mean", "prod", "sum_squares", "max"))
    others = Pool("avg", **WINDOW), Resize((9, 4), border=0.0), Softmax(log=True)
    for op in (*others, Reduce("prod", (3,)), *reductions):
        check(Case(op, x, np.int8, out), target, rng, specialised=False)


@both_ways
@pytest.mark.parametrize(
    ("kind", "shape", "axes", "dtype"),
    [
        ("sum", (0, 5), (0,), "int8"),
        ("prod", (5, 0), (1,), "int8"),
        ("sum_squares", (0, 3, 4), (0, 2), "int8"),
        ("mean", (), (), "int8"),
        ("sum", (9, 70), (1,), "complex64"),
        ("max", (9, 3), (1,), "bool"),
        ("sum", (9, 70), (0,), "int64"),
    ],
)
def test_unusual_reductions(target, rng, kind, shape, axes, dtype, specialised):
    x = Spec(shape, dtype, QUANT if dtype == "int8" else None)
    values = np.asarray(rng.integers(-2, 2, shape) * (1 + 2j if dtype == "complex64" else 1), dtype)
    graph = Case(Reduce(kind, axes), x, x.dtype, x.quant).graph()
    (expected,) = evaluate(graph, [values])
    result = np.empty_like(expected)
    build(graph, target, specialised=specialised).run([values], [result])
    np.testing.assert_array_equal(result, expected)
