"""Each script runs against LiteRT and against the drop-in, and must see the same."""

import functools

import numpy as np
import pytest

import zeropoint as zp
from tests import small_models, tflite_writer
from tests.support import data_file, random_array
from zeropoint.compat import litert as drop_in

A, B = np.int8([1, 2]), np.int8([3, 5])
MODELS = ["hello_world_int8", "mlperf_kws_int8", "mobilenet_v1_0.25_128_uint8", "dtln_lstm_int8"]
pytestmark = pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")


def exactly(value):
    """A form that compares types and order as well as values."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), [(key, exactly(item)) for key, item in items]
    return type(value), value


def on_both(script):
    """Make a test of a generator that takes the module, and yields what it observes."""

    @functools.wraps(script)
    def test(**arguments):
        ours, theirs = (
            [exactly(seen) for seen in script(**arguments | {"litert": module})]
            for module in (drop_in, tflite_writer.litert)
        )
        assert ours == theirs != []

    return test


@pytest.fixture
def litert():
    """A place for `on_both` to fill."""


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except (ValueError, RuntimeError) as error:
        return "ValueError" if isinstance(error, ValueError) else "RuntimeError"


def reference(litert, **options):
    resolver = litert.OpResolverType.BUILTIN_REF
    return litert.Interpreter(experimental_op_resolver_type=resolver, **options)


def feed(interpreter, seed=0):
    for details in interpreter.get_input_details():
        spec = zp.Spec(details["shape"], details["dtype"])
        interpreter.set_tensor(details["index"], random_array(np.random.default_rng(seed), spec))


def results(interpreter):
    interpreter.invoke()
    return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]


@pytest.mark.parametrize("name", [*MODELS, "ssd_mobilenet_v1_300_uint8"])
@on_both
def test_details(litert, name):
    # LiteRT's default delegate would repeat a layer's one scale for each of its channels.
    interpreter = litert.Interpreter(
        str(data_file("models", f"{name}.tflite")),
        num_threads=2,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    for _ in ("before allocation", "after it"):
        yield interpreter.get_input_details(), interpreter.get_output_details()
        yield interpreter.get_signature_list(), interpreter.num_subgraphs()
        # LiteRT adds nameless tensors for its kernels' scratch memory.
        yield [details for details in interpreter.get_tensor_details() if details["name"]]
        interpreter.allocate_tensors()


@pytest.mark.parametrize("name", MODELS)
@on_both
def test_the_reference_resolver_gives_the_same_bytes(litert, name):
    interpreter = reference(litert, model_path=data_file("models", f"{name}.tflite"))
    interpreter.allocate_tensors()
    for seed in range(4):
        if seed == 2:
            interpreter.reset_all_variables()
        feed(interpreter, seed)
        yield results(interpreter)


@on_both
def test_preserved_tensors(litert):
    data = small_models.convolutions()
    interpreter = reference(litert, model_content=data, experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    for seed in range(2):
        feed(interpreter, seed)
        interpreter.invoke()
        yield [interpreter.get_tensor(index) for index in range(11)]


@on_both
def test_resizing(litert):
    interpreter = reference(litert, model_content=small_models.convolutions())
    for shape, strict in (([3, 8, 8, 8], True), ([1, 5, 6, 8], True), ([1, 5, 6, 8], False)):
        yield outcome(interpreter.resize_tensor_input, 0, shape, strict=strict)
        yield interpreter.get_input_details(), outcome(interpreter.invoke)
        interpreter.allocate_tensors()
        feed(interpreter)
        yield results(interpreter), interpreter.get_tensor_details()[:11]


@on_both
def test_views_and_copies(litert):
    interpreter = litert.Interpreter(model_content=small_models.adder())
    interpreter.allocate_tensors()
    a, total, b = interpreter.tensor(0), interpreter.tensor(2), B.copy()
    interpreter.set_tensor(1, b)
    b[:] = 0
    a()[:] = A
    first = results(interpreter)
    a()[:] = B
    interpreter.set_tensor(1, B)
    interpreter.invoke()
    yield first, total().copy()


@on_both
def test_signatures(litert):
    interpreter = litert.Interpreter(model_content=small_models.adder((None,)))
    yield interpreter.get_signature_list(), outcome(interpreter.get_signature_runner, "forward")
    runner = interpreter.get_signature_runner()
    yield runner(left=A, right=B), runner.get_input_details(), runner.get_output_details()
    yield outcome(runner, left=A), outcome(runner, left=A, other=B)


@on_both
def test_a_signature_in_another_subgraph(litert):
    writer = tflite_writer.Writer()
    for subgraph, (key, operator) in enumerate([("negate", "NEG"), ("magnitude", "ABS")]):
        if subgraph:
            writer.graph.outputs = [1]
            writer.graph = tflite_writer.Writer().graph
            writer.model.subgraphs.append(writer.graph)
        x, y = writer.input((2,), np.float32), writer.tensor((2,), np.float32)
        writer.add(operator, [x], [y])
        writer.signature(key, {"x": x}, {"y": y}, subgraph)
    interpreter = litert.Interpreter(model_content=writer.finish(y))
    for key in interpreter.get_signature_list():
        yield key, interpreter.get_signature_runner(key)(x=np.float32([-1, 2]))
    yield interpreter.get_tensor_details(1), interpreter.get_tensor(y, 1)


@on_both
def test_misuse(litert):
    data = small_models.adder()
    yield outcome(litert.Interpreter), outcome(litert.Interpreter, "missing.tflite")
    yield outcome(litert.Interpreter, model_content=b"not a model at all")
    yield outcome(litert.Interpreter, model_content=data, num_threads=0)
    yield outcome(litert.Interpreter(model_content=small_models.unsupported()).allocate_tensors)
    interpreter = litert.Interpreter(model_content=data)
    yield outcome(interpreter.invoke), outcome(interpreter.set_tensor, 0, A)
    yield outcome(interpreter.get_tensor, 2)
    interpreter.allocate_tensors()
    yield [outcome(interpreter.set_tensor, 0, x) for x in (A / 1, A[None], A[:1], [1, 2])]
    yield outcome(interpreter.get_tensor, 99), outcome(interpreter.set_tensor, 99, A)


@on_both
def test_variables(litert):
    interpreter = reference(litert, model_content=small_models.streaming())
    interpreter.allocate_tensors()
    yield [(d["name"], d["dtype"]) for d in interpreter.get_tensor_details()]
    for seed in range(3):
        feed(interpreter, seed)
        yield results(interpreter)


def test_signatures_cannot_share_variables():
    writer = tflite_writer.Writer()

    def store(key, subgraph):
        x = writer.input((2,), np.float32)
        writer.add("ASSIGN_VARIABLE", [writer.variable("shared"), x], [])
        writer.signature(key, {"x": x}, {"y": x}, subgraph)
        writer.graph.outputs = [x]

    store("first", 0)
    with writer.subgraph() as index:
        store("second", index)
    interpreter = drop_in.Interpreter(model_content=writer.finish(0))
    interpreter.get_signature_runner("second")(x=np.float32([1, 2]))
    with pytest.raises(RuntimeError, match="cannot share variables"):
        interpreter.get_signature_runner("first")(x=np.float32([1, 2]))


def test_the_default_resolver_is_the_default_arithmetic():
    data = small_models.convolutions()
    interpreter = drop_in.Interpreter(model_content=data)
    interpreter.allocate_tensors()
    feed(interpreter)
    np.testing.assert_array_equal(
        results(interpreter), zp.load(data).run(interpreter.get_tensor(0))
    )
    with pytest.raises(zp.Error, match="experimental_preserve_all_tensors"):
        interpreter.get_tensor(3)


@pytest.mark.parametrize(
    "option", ["experimental_delegates", "experimental_disable_delegate_clustering", "threads"]
)
def test_an_option_that_cannot_be_honoured_is_an_error(option):
    with pytest.raises(zp.Error, match=option):
        drop_in.Interpreter(model_content=small_models.adder(), **{option: [True]})
