"""The same scripts against ONNX Runtime and against the drop-in."""

import numpy as np
import pytest

import zeropoint as zp
from tests.onnx_writer import Writer
from tests.support import data_file
from zeropoint.compat import onnxruntime as drop_in

CPU = "CPUExecutionProvider"


def two_outputs():
    w = Writer()
    total = w.Add(w.input(["batch", 3], name="a"), w.input([None, 3], name="b"))
    model = w.model(total, w.QuantizeLinear(total, 0.5, np.int8(1)))
    for output, element in zip(model.graph.output, (1, 3), strict=True):
        output.type.CopyFrom(model.graph.input[0].type)
        output.type.tensor_type.elem_type = element
    model.metadata_props.add(key="labels", value="cat,dog")
    return model.SerializeToString()


def describe(session):
    return [(a.name, a.type, a.shape) for a in (*session.get_inputs(), *session.get_outputs())]


def plain(arrays):
    return type(arrays), [(type(a), a.dtype, a.shape, a.tolist()) for a in arrays]


def running(ort):
    session = ort.InferenceSession(two_outputs())
    names = [output.name for output in session.get_outputs()]
    feed = {"b": np.float32([[1, 2, 3]]), "a": np.arange(6, dtype=np.float32).reshape(3, 2).T}
    yield plain(session.run(None, feed))
    yield plain(session.run([], feed))
    yield plain(session.run(names[::-1], feed, ort.RunOptions()))
    yield plain(session.run(output_names=names[1:], input_feed=feed | {"b": [[1, 2, 4]]}))


def inspecting(ort):
    session = ort.InferenceSession(two_outputs(), providers=[(CPU, {})])
    meta = session.get_modelmeta()
    yield describe(session)
    yield session.get_providers(), session.get_provider_options()
    yield meta.graph_name, meta.producer_name, meta.description, meta.custom_metadata_map
    yield session.get_overridable_initializers(), CPU in ort.get_available_providers()


def configuring(ort):
    ort.set_default_logger_severity(2)
    options = ort.SessionOptions()
    yield options.intra_op_num_threads, int(options.graph_optimization_level)
    options.intra_op_num_threads, options.inter_op_num_threads = 2, 1
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_free_dimension_override_by_name("batch", 4)
    session = ort.InferenceSession(two_outputs(), sess_options=options, providers=[CPU])
    yield session.get_session_options().intra_op_num_threads, describe(session)


def failing(ort):
    session = ort.InferenceSession(two_outputs())
    good = np.ones((1, 3), np.float32)
    stop = ort.RunOptions()
    stop.terminate = True
    with pytest.raises(ValueError, match="'b'"):
        session.run(None, {"a": good})
    for arguments, cause in [
        ((["nonesuch"], {"a": good, "b": good}), "nonesuch"),
        ((None, {"a": good, "b": good, "extra": good}), "extra"),
        ((None, {"a": good, "b": good.astype(np.int32)}), "int32"),
        ((None, {"a": good, "b": np.ones((1, 17), np.float32)}), "17"),
        ((None, {"a": good, "b": good}, stop), "terminate"),
    ]:
        with pytest.raises(Exception, match=cause):
            session.run(*arguments)
    yield plain(session.run(None, {"a": good, "b": good}))


def classifying(ort):
    for name in ("micro_kws_qdq.onnx", "micro_kws_qoperator.onnx"):
        session = ort.InferenceSession(data_file("models", name))
        x = np.random.default_rng(0).uniform(-5, 5, (1, 1960)).astype(np.float32)
        (scores,) = session.run(None, {session.get_inputs()[0].name: x})
        yield describe(session), scores.shape, scores.dtype, scores.argmax()


@pytest.mark.parametrize("script", [running, inspecting, configuring, failing, classifying])
def test_scripts_see_the_same(script):
    assert list(script(drop_in)) == list(script(pytest.importorskip("onnxruntime")))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sess_options": drop_in.SessionOptions(enable_profiling=True)}, "enable_profiling"),
        ({"sess_options": drop_in.SessionOptions(optimized_model_filepath="x")}, "filepath"),
        ({"sess_options": drop_in.SessionOptions(intra_op_num_threads=-1)}, "threads"),
        ({"providers": ["TensorrtExecutionProvider"]}, "Tensorrt"),
        ({"providers": [CPU], "provider_options": [{"use_arena": 0}]}, "use_arena"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "provider_options"),
        ({"disabled_optimizers": ["x"]}, "disabled_optimizers"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(arguments, cause):
    with pytest.raises(zp.Error, match=cause):
        drop_in.InferenceSession(two_outputs(), **arguments)


def test_missing_methods_say_so():
    with pytest.raises(zp.Error, match="add_session_config_entry"):
        drop_in.SessionOptions().add_session_config_entry("session.set_denormal_as_zero", "1")
    assert not hasattr(drop_in.InferenceSession(two_outputs()), "io_binding")


def test_providers_are_tried_in_order():
    with pytest.warns(UserWarning, match="Tensorrt"):
        session = drop_in.InferenceSession(two_outputs(), None, ["TensorrtExecutionProvider", CPU])
    assert session.get_providers() == [CPU]


def test_threads_reach_the_model():
    session = drop_in.InferenceSession(two_outputs(), drop_in.SessionOptions(3))
    assert session.model.versions.recipe.options.threads == 3
