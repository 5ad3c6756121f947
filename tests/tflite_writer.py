"""Write small .tflite files, and run them in LiteRT and TFLite Micro.

    writer = Writer()
    x = writer.input((1, 4, 4, 3), np.int8, Quantization(0.5, 3))
    y = writer.tensor((1, 2, 2, 3), np.int8, Quantization(0.5, 3))
    writer.add("MAX_POOL_2D", [x], [y], "Pool2D", strideW=2, strideH=2, ...)
    (result,) = run_litert(writer.finish(y), [codes])

The files are packed by LiteRT's own schema classes, so they also check the loader's reading of
the schema. `writer.model` and `writer.graph` may be edited freely before `finish`.
"""

from contextlib import contextmanager

import flatbuffers
import numpy as np
import pytest

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")


class Writer:
    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def tensor(self, shape, dtype, quant=None, *, name=None, **fields):
        """Declare a tensor and return its index. A size of None is free."""
        index = len(self.graph.tensors)
        tensor = schema.TensorT(
            shape=[1 if size is None else size for size in shape],
            type=getattr(schema.TensorType, np.dtype(dtype).name.upper()),
            name=f"t{index}" if name is None else name,
            **fields,
        )
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        if quant is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.atleast_1d(quant.scale).tolist(),
                zeroPoint=np.atleast_1d(quant.zero_point).tolist(),
                quantizedDimension=quant.axis or 0,
            )
        self.graph.tensors.append(tensor)
        return index

    def input(self, shape, dtype, quant=None, **fields):
        self.graph.inputs.append(self.tensor(shape, dtype, quant, **fields))
        return self.graph.inputs[-1]

    def constant(self, values, quant=None, **fields):
        """Python integers become int32."""
        if not isinstance(values, np.ndarray | np.generic):
            values = np.array(values, np.int32)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        buffer = len(self.model.buffers) - 1
        return self.tensor(values.shape, values.dtype, quant, buffer=buffer, **fields)

    def nibbles(self, values, quant):
        """A constant of 4-bit codes."""
        pairs = np.resize(values.astype(np.int8), (-(-values.size // 2), 2))
        index = self.constant(pairs[:, 0] & 15 | pairs[:, 1] << 4, quant)
        self.graph.tensors[index].shape = list(values.shape)
        self.graph.tensors[index].type = schema.TensorType.INT4
        return index

    def variable(self, name):
        """The handle of a variable."""
        handle = self.tensor((), np.uint8)
        self.graph.tensors[handle].type = schema.TensorType.RESOURCE
        self.add("VAR_HANDLE", [], [handle], "VarHandle", container="", sharedName=name)
        return handle

    def add(self, name, inputs, outputs, options=None, **fields):
        """Append an operator. `options` names its table, such as "Conv2D", and `fields` fill it.

        A name that is not built in makes a custom operator, with `fields` as its options.
        """
        builtin = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(builtinCode=builtin, deprecatedBuiltinCode=min(builtin, 127))
        operator = schema.OperatorT(len(self.model.operatorCodes), list(inputs), list(outputs))
        if builtin == schema.BuiltinOperator.CUSTOM:
            from flatbuffers import flexbuffers

            code.customCode = name
            operator.customOptions = list(flexbuffers.Dumps(fields))
        elif options is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return operator

    @contextmanager
    def subgraph(self):
        """Write to a new subgraph for a while. Gives its index."""
        main, self.graph = self.graph, Writer().graph
        self.model.subgraphs.append(self.graph)
        yield len(self.model.subgraphs) - 1
        self.graph = main

    def signature(self, key, inputs, outputs, subgraph=0):
        """`inputs` and `outputs` map names to tensors."""
        maps = ([schema.TensorMapT(*item) for item in edge.items()] for edge in (inputs, outputs))
        signature = schema.SignatureDefT(*maps, signatureKey=key, subgraphIndex=subgraph)
        self.model.signatureDefs = [*(self.model.signatureDefs or []), signature]

    def finish(self, *outputs):
        """The file's bytes."""
        self.graph.outputs = list(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def reference_interpreter(data):
    """LiteRT with its reference kernels, keeping every tensor."""
    interpreter = litert.Interpreter(
        model_content=data,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, arrays):
    """The outputs of a LiteRT interpreter, resized to the arrays if need be."""
    pairs = list(zip(interpreter.get_input_details(), arrays, strict=True))
    if any(tuple(detail["shape"]) != array.shape for detail, array in pairs):
        for detail, array in pairs:
            interpreter.resize_tensor_input(detail["index"], array.shape)
        interpreter.allocate_tensors()
    for detail, array in pairs:
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def run_litert(data, arrays):
    """The outputs of LiteRT's reference kernels."""
    return invoke(reference_interpreter(data), arrays)


def run_litert_default(data, arrays):
    """The outputs of LiteRT's usual kernels, which know a few more operators."""
    interpreter = litert.Interpreter(model_content=data)
    interpreter.allocate_tensors()
    return invoke(interpreter, arrays)


def run_micro(data, *calls, outputs=1):
    """The outputs of TFLite Micro after one call for each list of arrays."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=1 << 26)
    for arrays in calls:
        for i, array in enumerate(arrays):
            interpreter.set_input(array, i)
        interpreter.invoke()
    return [interpreter.get_output(i) for i in range(outputs)]
