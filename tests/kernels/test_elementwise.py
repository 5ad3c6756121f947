import numpy as np
import pytest

from tests.support import build, check_kernels, new_input, random_array, random_quant
from zeropoint.arith.pair_sum import find_fit
from zeropoint.arith.slopes import find_slopes
from zeropoint.ir import Graph, constant, evaluate
from zeropoint.kernels.site import Site
from zeropoint.ops.elementwise import Binary, Cast, Unary, every_code
from zeropoint.ops.functions import BINARY, ON_INTEGERS, TRANSCENDENTAL, UNARY
from zeropoint.quant import Quantization, Spec

BYTES = [np.int8, np.uint8]
PARAMETERS = {
    "clip": (-1.25, 2.5),
    "linear": (0.7, -0.3),
    "leaky_relu": (0.1,),
    "hard_sigmoid": (0.2, 0.5),
    "swish": (1.5,),
    "elu": (0.8,),
}
SPECIAL = [0, -0.0, 0.5, -1.5, 2.5, 1e-40, 1e-7, 88.5, -100, 1e4, 3e38, np.inf, -np.inf, np.nan]


def unary(function):
    return Unary(function, PARAMETERS.get(function, ()))


def one_node(op, inputs, dtype, quant=None):
    """A graph of one operator, on inputs given as (shape, dtype, quant)."""
    graph = Graph()
    tensors = [new_input(graph, *spec) for spec in inputs]
    graph.outputs = [graph.add(op, *tensors, dtype=dtype, quant=quant)]
    return graph


def floats(rng, size, dtype=np.float32):
    with np.errstate(over="ignore"):
        return np.concatenate([SPECIAL, rng.standard_normal(size - len(SPECIAL)) * 3]).astype(dtype)


def every_pair(a, b):
    return [np.repeat(every_code(np.dtype(a)), 256), np.tile(every_code(np.dtype(b)), 256)]


@pytest.mark.parametrize("dtype", BYTES)
def test_lengths_around_each_vector_width(target, rng, dtype):
    quants = [random_quant(rng, dtype, scale) for scale in (0.02, 0.03, 0.05, 0.04)]
    for size in (1, 15, 16, 17, 31, 33, 63, 64, 65, 129, 2047, 2049, 100_001):
        graph = Graph()
        a, b = (new_input(graph, (size,), dtype, quant) for quant in quants[:2])
        y = graph.add(Binary("add"), a, b, quant=quants[2])
        graph.outputs = [graph.add(Unary("hard_swish"), y, quant=quants[3])]
        assert len(check_kernels(graph, target, rng, threads=2)) == 1


@pytest.mark.parametrize("function", BINARY)
def test_binary_functions_on_every_pair_of_bytes(target, rng, function):
    types = [BYTES[i] for i in rng.integers(2, size=3)]
    for scale in (0.07, 2.0**-4, 1e-30, 1e30):
        inputs = [((65536,), dtype, random_quant(rng, dtype, 2.0**-5)) for dtype in types[:2]]
        graph = one_node(Binary(function), inputs, types[2], random_quant(rng, types[2], scale))
        check_kernels(graph, target, rng, arrays=every_pair(*types[:2]), specialised=False)


@pytest.mark.parametrize("function", ["add", "subtract", "multiply", "prelu"])
@pytest.mark.parametrize("dtype", BYTES)
def test_arithmetic_at_ordinary_scales_on_every_pair_of_bytes(target, rng, function, dtype):
    types = dtype, np.uint8
    for i in range(12):
        inputs = [((65536,), t, random_quant(rng, t, rng.uniform(0.01, 0.1))) for t in types]
        graph = one_node(Binary(function), inputs, dtype, random_quant(rng, dtype, 0.08))
        check_kernels(graph, target, rng, arrays=every_pair(*types), specialised=i % 3 > 0)


@pytest.mark.parametrize("function", ["add", "subtract"])
def test_sums_at_round_scales_on_every_pair_of_bytes(target, rng, function):
    for scales in ((0.05, 0.07), (0.07, 0.05), (0.1, 0.1)):
        inputs = [((65536,), np.int8, random_quant(rng, np.int8, scale)) for scale in scales]
        graph = one_node(Binary(function), inputs, np.int8, Quantization(0.2, 1))
        check_kernels(graph, target, rng, arrays=every_pair(np.int8, np.int8))


@pytest.mark.parametrize("function", ["add", "subtract"])
def test_sums_of_binary_fractions_on_every_pair_of_bytes(target, rng, function):
    for ratios in [(1 / 2, 1 / 2), (3 / 4, 5), (127 / 128, 1 / 128), (63, 1 / 2)]:
        a, b, dtype = (BYTES[i] for i in rng.integers(2, size=3))
        pairs = zip((a, b), ratios, strict=True)
        inputs = [((65536,), t, random_quant(rng, t, ratio / 16)) for t, ratio in pairs]
        graph = one_node(Binary(function), inputs, dtype, random_quant(rng, dtype, 1 / 16))
        check_kernels(graph, target, rng, arrays=every_pair(a, b))


def by_channel(rng, function, scale, is_constant):
    """A graph that meets every code with every slope, and its inputs."""
    a, b, dtype = (np.dtype(BYTES[i]) for i in rng.integers(2, size=3))
    graph, quant = Graph(), random_quant(rng, b, scale)
    x = new_input(graph, (256, 256), a, random_quant(rng, a, scale and 2.0**-4))
    slopes = constant(every_code(b), quant) if is_constant else new_input(graph, (256,), b, quant)
    operands = (slopes, x) if function == "multiply" and rng.integers(2) else (x, slopes)
    gain = 1 if scale else quant.scale * rng.uniform(40, 200)
    out = random_quant(rng, dtype, x.spec.scale * gain)
    graph.outputs = [graph.add(Binary(function), *operands, dtype=dtype, quant=out)]
    return graph, [every_pair(a, b)[0].reshape(256, 256), every_code(b)][: len(graph.inputs)]


@pytest.mark.parametrize("function", ["multiply", "prelu"])
@pytest.mark.parametrize("is_constant", [True, False])
def test_products_by_channel_on_every_pair_of_bytes(target, rng, function, is_constant):
    for scale in (None, None, None, 2.0**-8, 1e-30, 1e30):
        graph, arrays = by_channel(rng, function, scale, is_constant)
        check_kernels(graph, target, rng, arrays=arrays)


@pytest.mark.parametrize("function", ["multiply", "prelu"])
def test_most_products_by_channel_become_slopes(target, rng, function):
    nodes = [by_channel(rng, function, None, True)[0].nodes[0] for _ in range(40)]
    found = [find_slopes(n, len(n.inputs[0].shape) - 1, Site(n, target, True)) for n in nodes]
    assert sum(slopes is not None for slopes in found) >= 32


def test_most_sums_become_a_dot_product(rng):
    found = 0
    for _ in range(50):
        a, b, out = (
            Spec((64,), np.int8, random_quant(rng, np.int8, rng.uniform(0.02, 0.1))) for _ in "aby"
        )
        found += find_fit(Binary("add"), a, b, out) is not None
    assert found >= 47


@pytest.mark.parametrize("function", ["add", "multiply", "squared_difference"])
def test_sixteen_bit_codes(target, rng, function):
    inputs = [((1001,), dtype, random_quant(rng, dtype, 1e-4)) for dtype in (np.int16, np.uint16)]
    graph = one_node(Binary(function), inputs, np.int16, Quantization(5e-4, 7))
    graph.outputs = [graph.add(Unary("tanh"), graph.outputs[0], quant=Quantization(2**-15))]
    check_kernels(graph, target, rng)


@pytest.mark.parametrize("function", UNARY)
def test_unary_functions_of_floats(target, rng, function):
    graph = one_node(unary(function), [((1003,), np.float32)], np.float32)
    tolerance = 2e-6 if function in TRANSCENDENTAL else None
    check_kernels(graph, target, rng, arrays=[floats(rng, 1003)], tolerance=tolerance)


@pytest.mark.parametrize("function", BINARY)
def test_binary_functions_of_floats(target, rng, function):
    special = np.array([*SPECIAL, 1, -1, 2, -3], np.float32)
    arrays = [np.repeat(special, len(special)), np.tile(special, len(special))]
    arrays = [np.concatenate([array, floats(rng, 100)]) for array in arrays]
    graph = one_node(Binary(function), [(arrays[0].shape, np.float32)] * 2, np.float32)
    check_kernels(graph, target, rng, arrays=arrays)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_float_types(target, rng, dtype):
    graph = one_node(Unary("hard_swish"), [((77,), dtype)], dtype)
    graph.outputs.append(graph.add(Unary("requantize"), graph.outputs[0], dtype=np.float32))
    check_kernels(graph, target, rng, arrays=[floats(rng, 77, dtype)])


@pytest.mark.parametrize("specialised", [True, False])
def test_quantizing_rounds_like_a_division_next_to_every_tie(target, rng, specialised):
    awkward = [1e-42, 1e-30, 1e30, np.nextafter(np.float32(2), 0), 1 / 255, 0.5]
    for scale in np.array([*awkward, *2 ** rng.uniform(-12, 4, 20)], np.float32):
        ties = ((np.arange(-33000, 33000, 7) + 0.5) * scale).astype(np.float32)
        values = np.concatenate([ties, *(np.nextafter(ties, to) for to in (-np.inf, np.inf))])
        values = np.concatenate([values, floats(rng, 20)])
        inputs = [(values.shape, np.float32)]
        graph = one_node(Unary("requantize"), inputs, np.int16, Quantization(scale, 3))
        check_kernels(graph, target, rng, arrays=[values], specialised=specialised)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32])
@pytest.mark.parametrize("axis", [None, 1, 2])
def test_quantize_and_dequantize(target, rng, dtype, axis):
    shape = (3, 19, 5)
    count = 1 if axis is None else shape[axis]
    quant = Quantization(rng.uniform(0.01, 0.1, count), rng.integers(1, 99, count), axis)
    graph = one_node(Unary("requantize"), [(shape, np.float32)], dtype, quant)
    check_kernels(graph, target, rng, arrays=[floats(rng, 285).reshape(shape)])
    check_kernels(one_node(Unary("requantize"), [(shape, dtype, quant)], np.float32), target, rng)


@pytest.mark.parametrize("function", ["sigmoid", "log", "erf", "cos"])
def test_per_channel_codes_match_without_a_table(target, rng, function):
    quant = Quantization(rng.uniform(0.01, 0.1, 7), rng.integers(-9, 9, 7), 1)
    inputs = [((300, 7), np.int8, quant)]
    check_kernels(one_node(Unary(function), inputs, np.int16, Quantization(2**-13)), target, rng)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_plain_integers_wrap_and_never_trap(target, rng, dtype):
    info = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 3, 7, -1, -2, -7, info.min, info.max]).astype(dtype)
    graph = Graph()
    a, b = (new_input(graph, (100,), dtype) for _ in "ab")
    graph.outputs = [graph.add(Binary(function), a, b) for function in BINARY]
    graph.outputs += [graph.add(unary(function), a) for function in sorted(ON_INTEGERS)]
    check_kernels(graph, target, rng, arrays=[np.repeat(edges, 10), np.tile(edges, 10)])
    check_kernels(graph, target, rng)


@pytest.mark.parametrize("source", [np.float32, np.int8, np.int64])
def test_casts(target, rng, source):
    graph = Graph()
    x = new_input(graph, (70,), source)
    types = np.uint8, np.int32, np.int64, np.float16, np.float32
    graph.outputs = [graph.add(Cast(), x, dtype=dtype) for dtype in types]
    check_kernels(graph, target, rng, arrays=[floats(rng, 70)] if source == np.float32 else None)


BROADCASTS = [
    ((2, 9, 11, 3), (2, 1, 1, 3)),
    ((1, 28, 28, 72), (72,)),
    ((3, 5, 4500), (3, 1, 4500)),
    ((2, 19, 7, 7), (19, 1, 1)),
    ((1, 50, 50, 3), (1, 50, 50, 1)),
    ((2, 3, 9000), (2, 3, 1)),
    ((37, 1), (1, 41)),
    ((2, 1, 3, 1, 5), (4, 1, 6, 1)),
    ((5, 1, 1), (1, 3, 4)),
]


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_broadcasting(target, rng, dtype):
    quant = Quantization(0.1, 3) if dtype == np.int8 else None
    for shapes in BROADCASTS:
        graph = one_node(Binary("subtract"), [(s, dtype, quant) for s in shapes], dtype, quant)
        check_kernels(graph, target, rng, kernel="elementwise_broadcast", threads=2)


@pytest.mark.parametrize(
    "shapes",
    [((7, 43, 3), (7, 43, 1)), ((101, 1, 3), (101, 2, 1)), ((1, 3, 1), (77, 3, 2)), ((5, 1), (4,))],
)
def test_broadcasting_within_tiny_blocks(target, rng, shapes):
    inputs = [(shape, np.int8, random_quant(rng, np.int8)) for shape in shapes]
    graph = one_node(Binary("subtract"), inputs, np.int8, Quantization(0.2))
    check_kernels(graph, target, rng, threads=2, kernel="elementwise_pattern")


@pytest.mark.parametrize("dtype", BYTES)
def test_requantizing_relu_matches_by_table_or_arithmetic(target, rng, dtype):
    for _ in range(6):
        inputs = [((256,), dtype, random_quant(rng, dtype))]
        graph = one_node(Unary("clip", (0, 6)), inputs, np.int8, random_quant(rng, np.int8))
        check_kernels(graph, target, rng, arrays=[every_code(np.dtype(dtype))])


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("function", ["leaky_relu", "requantize", "abs", "linear", "hard_sigmoid"])
def test_straight_lines_match_their_table(target, rng, function, dtype):
    codes = np.resize(every_code(np.dtype(dtype)), 256 + 7)
    for _ in range(8):
        inputs, out = [(codes.shape, dtype, random_quant(rng, dtype))], BYTES[rng.integers(2)]
        graph = one_node(unary(function), inputs, out, random_quant(rng, out))
        check_kernels(graph, target, rng, arrays=[codes])


def test_a_subgraph_with_one_source_is_one_table(target, rng):
    graph = Graph()
    x = new_input(graph, (4, 64), np.uint8, Quantization(0.05, 120))
    real = graph.add(Unary("requantize"), x, dtype=np.float32)
    shifted = graph.add(Binary("add"), real, constant(np.float32(3)))
    gate = graph.add(Unary("sigmoid"), shifted, dtype=np.uint8, quant=Quantization(1 / 256))
    graph.outputs = [graph.add(Binary("multiply"), x, gate, quant=Quantization(0.03, 20))]
    (step,) = check_kernels(graph, target, rng, arrays=[every_code(x.dtype).reshape(4, 64)])
    assert step.kernel == "lookup_table"


def test_a_stored_result_is_the_source_of_the_next_table(target, rng):
    graph = one_node(Unary("tanh"), [((99,), np.int8, Quantization(0.1))], np.int8, Quantization(1))
    graph.outputs.append(graph.add(Unary("clip", (0, np.inf)), graph.outputs[0]))
    steps = check_kernels(graph, target, rng)
    assert [step.kernel for step in steps] == ["lookup_table", "clamp_codes"]


def test_a_clamp_stays_one_beside_a_change_of_sign(target, rng):
    inputs = [((99,), np.uint8, Quantization(0.1, 130))]
    graph = one_node(Unary("clip", (0, 6)), inputs, np.int8, Quantization(0.1, 2))
    (step,) = check_kernels(graph, target, rng)
    assert step.kernel == "clamp_codes"


def test_a_misaligned_result_in_the_memory_of_its_input(target, rng):
    spec = Spec((5000,), np.int8, Quantization(0.05, 3))
    graph = one_node(Unary("hard_swish"), [(spec.shape, spec.dtype, spec.quant)], None)
    x = random_array(rng, spec.with_shape((5007,)))[7:]
    (expected,) = evaluate(graph, [x])
    assert build(graph, target).try_run(x, x)
    np.testing.assert_array_equal(x, expected)
