"""Write small ONNX models, and run them in ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from zeropoint.ir import Graph, evaluate
from zeropoint.loaders.onnx import read_onnx


class Writer:
    """`w.Relu(x)` adds a node and returns its output's name. Other values become initializers."""

    def __init__(self, opset=21):
        self.opset, self.nodes, self.inputs, self.constants = opset, [], [], []
        self._numbers = itertools.count()

    def input(self, shape, dtype=np.float32, name=None):
        name = name or f"x{len(self.inputs)}"
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def tensor(self, value):
        """Python floats are float32."""
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"c{next(self._numbers)}"))
        return self.constants[-1].name

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{kind.lower()}{next(self._numbers)}" for _ in range(outputs)]
            domain = attributes.pop("domain", "" if onnx.defs.has(kind) else "com.microsoft")
            operands = map(self.tensor, inputs)
            self.nodes.append(helper.make_node(kind, operands, names, domain=domain, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def qdq(self, x, scale, zero_point, **attributes):
        """`x` quantized and dequantized again."""
        codes = self.QuantizeLinear(x, scale, zero_point, **attributes)
        return self.DequantizeLinear(codes, scale, zero_point, **attributes)

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def bytes(self, *outputs):
        return self.model(*outputs).SerializeToString()


def run_unoptimised(data, arrays, names=None):
    """ONNX Runtime's values of the named tensors, by default the outputs."""
    ort = pytest.importorskip("onnxruntime")
    model = onnx.load_from_string(data)
    outputs = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names or () if n not in outputs)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Without VNNI, its products of uint8 and int8 otherwise saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = ort.InferenceSession(model.SerializeToString(), options)
    feed = {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)}
    return session.run(names, feed)


def layers(data, arrays):
    """(name, our value, ONNX Runtime's) for each tensor, every layer fed the latter's inputs."""
    source = read_onnx(data, None)
    network = source.build([x.shape for x in arrays], [arrays[i] for i in source.fixed_inputs])
    graph = network.graph
    names = {t: name for name, t in reversed(network.tensors.items()) if t not in graph.inputs}
    theirs = dict(zip(names, run_unoptimised(data, arrays, list(names.values())), strict=True))
    known = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        inputs = [tensor for tensor in dict.fromkeys(node.inputs) if tensor.data is None]
        (ours,) = evaluate(Graph(inputs, [node.output], [node]), [known[t] for t in inputs])
        known[node.output] = theirs.get(node.output, ours)
        if node.output in theirs:
            yield names[node.output], ours, theirs[node.output]


def check_layers(data, arrays, share=0.02):
    """Codes agree within one step, and differ in at most that `share` or in one element."""
    count = 0
    for name, ours, theirs in layers(data, arrays):
        count += 1
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if ours.dtype.kind == "f":
            size = np.abs(theirs).max(initial=1e-3)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * size, err_msg=name)
        else:
            steps = np.abs(ours.astype(np.int64) - theirs)
            assert steps.max(initial=0) <= (ours.itemsize <= 2), name
            assert np.count_nonzero(steps) <= max(share * steps.size, 1), name
    assert count
