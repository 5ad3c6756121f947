"""The life of a compiled function, fusion, and what direct calls reuse."""

import collections
import functools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zeropoint as zp
from tests.arrays import BYTES, assert_same, every_way, i8, random_codes
from zeropoint.api import direct
from zeropoint.api.program import MAX_VERSIONS

Q = zp.Quantization
SPEC = zp.Spec((1, 9, 9, 19), np.int8, Q(0.05, 3))
WEIGHTS = random_codes(np.random.default_rng(0), (19, 3, 3, 19), quant=Q(0.001))


def block(x):
    return zp.mean(zp.hard_swish(zp.max_pool2d(x, 3, stride=2)), axis=(1, 2))


def test_validate_gives_the_reasons_for_which_compile_fails():
    assert zp.validate(block, SPEC) == []
    for function, spec, options, words in [
        (block, zp.Spec((1, 2, 2, 3), np.int8, Q(1)), {}, "max_pool2d: window=(3, 3)"),
        (block, SPEC, {"target": "z80"}, "z80"),
        (block, (1, 9, 9, 19), {}, "argument 0 must be a zp.Spec"),
        (lambda x: x.codes, SPEC, {}, "unknown while a function is compiled"),
        (lambda x: None, SPEC, {}, "must return an array"),
        (lambda x, y: x, SPEC, {}, "argument"),
    ]:
        (reason,) = zp.validate(function, spec, **options)
        assert words in reason
        with pytest.raises(zp.Error):
            zp.compile(function, spec, **options)


def test_explain_lists_the_steps():
    steps = zp.compile(block, SPEC).explain()
    assert [step.nodes for step in steps] == [("max_pool2d", "hard_swish"), ("mean",)]
    header, first, _ = str(steps).splitlines()
    assert header.split() == ["#", "kernel", "nodes", "result", "reason"]
    assert steps[0].kernel in first
    assert first.endswith(steps[0].reason)


def test_results_belong_to_the_caller(rng):
    a, b = (random_codes(rng, SPEC.shape, quant=SPEC.quant) for _ in "ab")
    program = zp.compile(lambda x: (x, block(x)), SPEC)
    same, first = program(a)
    program(b)
    assert_same(first, block(a))
    assert_same(same, a)
    assert not np.shares_memory(same.codes, a.codes)


@pytest.mark.parametrize("container", [tuple, list, lambda ys: dict(zip("ab", ys, strict=True))])
def test_several_arguments_and_results(rng, container):
    def function(a, b):
        return container([a + b, zp.argmax(a, 1)])

    def listed(results):
        return list(results.values() if isinstance(results, dict) else results)

    a, b = random_codes(rng, (4, 70)), random_codes(rng, (70,), np.uint8)
    program, expected = zp.compile(function, a, b), function(a, b)
    out = program(zp.QArray(~a.codes, a.quant), b)
    assert type(out) is type(expected)
    assert program(a, b, out=out) is out
    for pair in zip(listed(out), listed(expected), strict=True):
        assert_same(*pair)


def test_a_program_copies_constants_and_a_direct_call_sees_them_change(rng):
    x, weights = random_codes(rng, SPEC.shape), WEIGHTS.copy()
    convolve = functools.partial(zp.conv2d, weights=weights, dtype=np.int32)
    program, before = zp.compile(convolve, x), convolve(x)
    weights.codes[3, 1, 1, 5] ^= 1
    assert_same(program(x), before)
    assert_same(convolve(x), zp.compile(convolve, x)(x))
    assert (convolve(x) != before).any()


@pytest.mark.parametrize("change", ["contents", "array", "number", "table"])
def test_a_program_never_follows_a_function_that_has_changed(change):
    used = {"array": i8([1, 2]), "number": 2, "table": np.abs}

    def function(x):
        scaled = zp.linear(zp.apply(x, used["table"], quant=Q(1)), used["number"], quant=Q(1))
        return zp.add(scaled, used["array"], quant=Q(1))

    x, batch = i8([10, -20]), i8([[10, -20]])
    program = zp.compile(function, x)
    if change == "contents":
        used["array"].codes[0] = 9
    else:
        used[change] = {"array": i8([9, 2]), "number": 3, "table": np.negative}[change]
    for trace_again in (
        lambda: program(batch),
        lambda: pickle.dumps(program),
        lambda: zp.compile(program, x),
    ):
        with pytest.raises(zp.InvalidValueError, match="has changed since"):
            trace_again()
    assert program(x).codes.tolist() == [21, 42]


def test_constants_may_depend_on_the_shape():
    program = zp.compile(lambda x: zp.add(x, np.arange(len(x)) / 1, quant=Q(1)), i8([5]))
    assert program(i8([5, 5, 5])).codes.tolist() == [5, 6, 7]


def test_a_named_tuple_keeps_its_names():
    pair = collections.namedtuple("Pair", "low high")
    result = zp.compile(lambda x: pair(zp.min(x), zp.max(x)), i8([0, 0]))(i8([0, -7]))
    assert (float(result.low), float(result.high)) == (-7, 0)
    assert result.low
    assert not result.high


def test_a_part_of_the_input_is_not_computed_in_place(rng):
    """Its elements move towards the start, over those that another thread has yet to read."""
    x = random_codes(rng, (1 << 20,))
    program = zp.compile(lambda x: zp.relu(x[70:]), x, threads=2)
    expected, out = program(x), x[:-70]
    assert not program._latest.try_run(x.codes, out.codes)
    assert_same(program(x, out=out), expected)


def test_a_spec_may_have_either_byte_order():
    values = np.array([-1, 2.1], np.dtype(np.float32).newbyteorder())
    program = zp.compile(zp.relu, zp.Spec(values.shape, values.dtype))
    assert_same(program(values), np.float32([0, 2.1]))


@pytest.mark.parametrize("dtype", [object, "U1", np.complex128])
def test_elements_that_no_kernel_can_move_are_refused(dtype):
    with pytest.raises(zp.InvalidTypeError, match="numbers"):
        zp.compile(zp.transpose, zp.Spec((2, 2), dtype))
    with pytest.raises(zp.InvalidTypeError, match=r"transpose: .* numbers"):
        zp.transpose(np.zeros((2, 2), dtype))


def test_sizes_beyond_any_memory_are_refused():
    with pytest.raises(zp.InvalidValueError, match="too large"):
        zp.compile(zp.relu, zp.Spec((2**40, 2**40), np.float32))
    with pytest.raises(zp.InvalidValueError, match=r"conv2d: .* too large"):
        zp.conv2d(WEIGHTS, WEIGHTS, padding=2**62, quant=Q(1))


@pytest.mark.parametrize("kind", [float, np.float32])
def test_direct_calls_tell_the_two_zeros_apart(kind):
    for zero in map(kind, (0.0, -0.0, 0.0)):
        assert np.signbit(zp.multiply(np.float32([1]), zero)) == np.signbit(zero)
        assert np.signbit(zp.pad(np.float32([1]), 1, zero)[0]) == np.signbit(zero)


def test_a_default_range_holds_what_an_infinite_bound_lets_through():
    x = i8([100, -100])
    assert zp.minimum(x, [np.inf, -120]).dequantize().tolist() == [100, -120]
    assert zp.maximum(x, [120, -np.inf]).dequantize().tolist() == [120, -100]


def test_a_default_range_holds_a_narrow_dip_of_wide_channels():
    x = zp.QArray(np.int16([-50, 0]), Q([0.03, 0.031], axis=0))
    y = zp.hard_swish(x)
    assert y.dequantize()[0] == pytest.approx(-0.375, abs=y.quant.scale)


def test_a_default_range_follows_a_plain_operand_that_changes():
    x, gains = i8([100, 100]), np.float32([1, 1])
    assert (x * gains).dequantize().tolist() == [100, 100]
    gains[1] = 4
    assert (x * gains).dequantize().tolist() == [100, 400]


def test_apply_asks_its_function_at_each_direct_call():
    gains = [1]
    function = functools.partial(zp.apply, i8([3]), lambda x: x * gains[0], quant=Q(1))
    assert function().codes == 3
    gains[0] = 2
    assert function().codes == 6


@pytest.mark.parametrize("arity", [1, 2, 3])
def test_another_description_specialises_again(rng, arity):
    def function(*arrays):
        return zp.hard_swish(functools.reduce(zp.add, arrays), quant=Q(0.1))

    x = random_codes(rng, (5, 7))
    program = zp.compile(function, *[x] * arity)
    for last in (zp.QArray(x.codes, Q(0.01)), x, x[:1], random_codes(rng, (5, 7), np.uint8), x):
        arrays = [*[x] * (arity - 1), last]
        expected = function(*arrays)
        out = zp.QArray(np.zeros_like(expected.codes), expected.quant)
        assert_same(program(*arrays, out=out), expected)
        assert program.inputs[-1] == zp.Spec(last.shape, last.dtype, last.quant)


def test_a_program_keeps_the_versions_that_it_used_last():
    traced = []
    program = zp.compile(lambda x: traced.append(len(x)) or zp.relu(x), i8([0]))
    others = list(range(2, MAX_VERSIONS + 2))
    for size in others:
        program(i8([0] * size))
        program(i8([0]))
    program(i8([0] * 3))
    program(i8([0] * 2))
    assert traced == [1, *others, 2]


def test_a_program_checks_its_arguments():
    program = zp.compile(zp.relu, i8([0, 0]))
    with pytest.raises(zp.InvalidTypeError, match="takes 1 array"):
        program(i8([0, 0]), i8([0, 0]))
    with pytest.raises(zp.InvalidTypeError, match="plain int8"):
        program(np.int8([0, 0]))
    for out in (i8([0]), i8([0, 0], 2), np.int8([0, 0])):
        with pytest.raises(zp.InvalidValueError, match="program: out is"):
            program(i8([0, 0]), out=out)


def test_a_program_serves_inside_another_and_after_pickling(rng):
    x, inner = random_codes(rng, SPEC.shape), zp.compile(block, SPEC)
    outer = zp.compile(lambda x: zp.tanh(inner(x)), SPEC)
    assert_same(outer(x), zp.tanh(block(x)))
    assert_same(pickle.loads(pickle.dumps(outer))(x), outer(x))


def test_threads_share_a_program_and_the_operators(rng):
    arrays = [random_codes(rng, (1, 60 + i % 2, 60, 19), quant=SPEC.quant) for i in range(8)]
    program, expected = zp.compile(block, arrays[0]), [block(x) for x in arrays]
    with ThreadPoolExecutor(4) as pool:
        for function in (program, block):
            for pair in zip(pool.map(function, arrays * 10), expected * 10, strict=True):
                assert_same(*pair)


HEADS = {
    "resize": lambda x: zp.resize(x, (13, 20)),
    "planar resize": lambda x: zp.resize(x, (13, 20), layout="NCHW"),
    "max_pool2d": lambda x: zp.max_pool2d(x, 2),
    "avg_pool2d": lambda x: zp.avg_pool2d(x, 3, 2, "same"),
    "mean": lambda x: zp.mean(x, (1, 2)),
    "conv2d": lambda x: zp.conv2d(x, WEIGHTS, quant=Q(0.05, 7)),
    "add": lambda x: x + x[:1, :1, :1],
}


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_elementwise_operators_join_the_step_before_them(rng, head, dtype):
    x = random_codes(rng, SPEC.shape, dtype)
    other = random_codes(rng, head(x).shape)

    def function(x, other):
        return zp.relu(zp.tanh(zp.hard_swish(head(x))) * other)

    every_way(function, x, other)
    last = zp.compile(function, x, other).explain()[-1]
    assert last.nodes[0] in ("resize", "max_pool2d", "avg_pool2d", "mean", "conv2d", "add")
    assert {"hard_swish", "tanh", "multiply", "relu"} < set(last.nodes)


def test_two_tables_after_a_resize_are_one_step():
    (step,) = zp.compile(lambda x: zp.tanh(zp.hard_swish(zp.resize(x, 20))), SPEC).explain()
    assert step.nodes == ("resize", "hard_swish", "tanh")


DIRECT = {
    "relu": lambda x, q: zp.relu(x),
    "relu6": lambda x, q: zp.relu6(x, quant=q),
    "add": lambda x, q: zp.add(x, x, quant=q),
    "broadcast": lambda x, q: zp.multiply(x, x[:, :1, :1], quant=q),
    "number": lambda x, q: x * q.scale,
    "quantize": lambda x, q: zp.quantize(x.dequantize(), q),
    "max_pool2d": lambda x, q: zp.max_pool2d(x, 3, 2, "same"),
    "avg_pool2d": lambda x, q: zp.avg_pool2d(x, 3, 2, "same", quant=q),
    "planar pool": lambda x, q: zp.l2_pool2d(x, 2, layout="NCHW"),
    "mean": lambda x, q: zp.mean(x, (1, 2), quant=q),
    "sum": lambda x, q: zp.sum(x, 2, quant=q),
    "prod": lambda x, q: zp.prod(x, 3, quant=q),
    "argmax": lambda x, q: zp.argmax(x, 3),
    "area": lambda x, q: zp.resize(x, (2, 3), "area", quant=q),
    "nearest": lambda x, q: zp.resize(x, (20, 31), "nearest"),
    "softmax": lambda x, q: zp.softmax(x),
    "log_softmax": lambda x, q: zp.log_softmax(x, 1, quant=q),
    "conv2d": lambda x, q: zp.conv2d(x, WEIGHTS, padding="same", quant=q),
    "depthwise": lambda x, q: zp.conv2d(x, WEIGHTS[..., :1], groups=19, quant=q),
    "conv_transpose2d": lambda x, q: zp.conv_transpose2d(x, WEIGHTS, stride=2, quant=q),
    "matmul": lambda x, q: zp.matmul(x, WEIGHTS[:, 0, 0], quant=q),
    "concatenate": lambda x, q: zp.concatenate([x, x], 3),
    "pad": lambda x, q: zp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]),
    "transpose": lambda x, q: zp.transpose(x, (0, 3, 1, 2)),
}


@pytest.mark.parametrize("function", DIRECT.values(), ids=DIRECT)
def test_a_new_scale_or_size_never_compiles_again(rng, compiled, function):
    function(random_codes(rng, (1, 9, 8, 19)), Q(0.11, 5))
    first = set(compiled)
    assert first
    for shape, quant in [
        ((3, 70, 131), Q(3e-5, 0)),
        ((1, 3, 3), Q(7e3, -128)),
        ((2, 5, 700), Q(1)),
    ]:
        function(random_codes(rng, (*shape, 19), quant=quant), Q(quant.scale * 1.7, 127))
        assert compiled == first, shape


def test_direct_calls_keep_a_bounded_number_of_plans(monkeypatch):
    monkeypatch.setattr(direct, "MAX_PLANS", 16)
    direct._store.entries.clear()
    for size in range(1, 40):
        assert zp.relu(i8([-1] * size)).codes.tolist() == [0] * size
    assert len(direct._store.entries) <= 16


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: zp.tanh(zp.QArray(x.codes, Q(1 + i))),
        lambda x, i: zp.apply(x, lambda values: values + i),
        lambda x, i: zp.QArray(x.codes, Q([1, 2], axis=0))[:, np.full(20_000, i)],
    ],
    ids=["table", "apply", "indices"],
)
def test_direct_calls_keep_a_bounded_amount_of_memory(monkeypatch, rng, call):
    monkeypatch.setattr(direct, "MAX_BYTES", 1 << 20)
    x = random_codes(rng, (2, 30), np.int16)
    direct._store.entries.clear()
    for i in range(30):
        call(x, i)
    assert len(direct._store.entries) < 10


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name", [name for name in DIRECT if name not in ("quantize", "conv_transpose2d")]
)
def test_working_memory_is_a_small_share_of_the_tensors(name):
    spec = zp.Spec((1, 500, 400, 19), np.int8, SPEC.quant)
    image = zp.compile(lambda x: DIRECT[name](x, Q(0.1)), spec, threads=1)._latest.executable.image
    extra = image.arena_bytes + image.scratch_bytes + image.weights.block.nbytes
    assert extra < 0.1 * (spec.nbytes + image.outputs[0].nbytes)


def test_a_program_with_out_allocates_nothing(rng):
    x = random_codes(rng, (64, 9, 9, 64))
    program = zp.compile(block, x, threads=1)
    out = program(x)
    assert peak_bytes(lambda: program(x, out=out)) < 1000
