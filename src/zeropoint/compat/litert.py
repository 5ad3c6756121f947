"""LiteRT's Python interface: `from zeropoint.compat.litert import Interpreter`."""

import enum
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np

from zeropoint.api.array import QArray
from zeropoint.api.devices import Options
from zeropoint.api.model import Model
from zeropoint.api.versions import Recipe, Versions
from zeropoint.errors import Error, InvalidValueError, ModelError
from zeropoint.loaders import ModelFile
from zeropoint.loaders.tflite import TfliteSource
from zeropoint.loaders.tflite.file import FileTensor, Signature
from zeropoint.quant import Array

Details = dict[str, Any]
#: How LiteRT reports the types that the graph has stand-ins for.
_STAND_INS = {"complex64": np.complex64, "resource": np.object_}


class InterpreterError(Error, RuntimeError):
    """Raised where LiteRT raises a `RuntimeError`."""


class OpResolverType(enum.Enum):
    """`BUILTIN_REF` selects the "litert" arithmetic, and the others the default one."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: object = None) -> NoReturn:
    raise InvalidValueError(f"zeropoint cannot use the delegate {library!r}; see zp.load(device=)")


@dataclass(frozen=True)
class _Contents:
    """What the details tell of a subgraph and its file. It holds no weights, and is cached."""

    tensors: list[FileTensor]
    constants: frozenset[int]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    signatures: dict[str, Signature]
    subgraph_count: int

    @classmethod
    def of(cls, versions: Versions) -> "_Contents":
        source = cast(TfliteSource, versions.source)
        graph = source.subgraph
        return cls(
            [
                replace(x, data=None, scales=x.scales.copy(), zero_points=x.zero_points.copy())
                for x in graph.tensors
            ],
            frozenset(index for index, x in enumerate(graph.tensors) if x.data is not None),
            graph.inputs,
            graph.outputs,
            source.file.signatures,
            source.file.subgraph_count,
        )


class _Subgraph:
    """One subgraph's model, with a buffer for each of its inputs and outputs."""

    def __init__(self, versions: Versions, preserve: bool, keeper: list["_Subgraph"]) -> None:
        """All subgraphs share `keeper`, which names the one that has used the variables."""
        self._model, self._preserve = Model(versions), preserve
        self.contents = graph = versions.remembered("details", lambda: _Contents.of(versions))
        self.tensors = graph.tensors
        self._keeper = keeper if any(x.kind == "resource" for x in graph.tensors) else None
        #: Tensor indices, in the order in which the model takes and returns them.
        self.inputs = [graph.inputs[position] for position in versions.input_order]
        self.outputs = [graph.outputs[position] for position in versions.output_order]
        self._shapes = {index: tensor.shape for index, tensor in enumerate(self.tensors)}
        #: By tensor index. There are none until allocation, nor after a resize.
        self._buffers: dict[int, Array] = {}
        self._feeds: list[Array] = []
        self._results: list[Array] = []
        self._trace: dict[str, Any] = {}
        #: Runs straight into the buffers, if that is all there is to do.
        self._quick: Callable[[], bool] | None = None

    def _tensor(self, index: int) -> FileTensor:
        if not 0 <= index < len(self.tensors):
            raise InvalidValueError(
                f"there is no tensor {index}; the model has {len(self.tensors)}"
            )
        return self.tensors[index]

    def details(self, index: int) -> Details:
        tensor, shape = self._tensor(index), self._shapes[index]
        per_tensor = len(tensor.scales) == len(tensor.zero_points) == 1
        return {
            "name": tensor.file_name,
            "index": index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(
                tensor.shape_signature if -1 in tensor.shape_signature else shape, np.int32
            ),
            "dtype": _STAND_INS.get(tensor.kind, tensor.dtype.type),
            "quantization": (
                (tensor.scales.item(), tensor.zero_points.item()) if per_tensor else (0.0, 0)
            ),
            "quantization_parameters": {
                "scales": tensor.scales.astype(np.float32),
                "zero_points": tensor.zero_points[: len(tensor.scales)].astype(np.int32),
                "quantized_dimension": tensor.axis if len(tensor.scales) else 0,
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }

    def resize(self, index: int, sizes: Sequence[int], strict: bool) -> None:
        tensor, shape = self._tensor(index), tuple(map(int, sizes))
        if index not in self.inputs:
            raise InterpreterError(f"tensor {index}, {tensor.name!r}, is not an input")
        declared = tensor.shape_signature
        if strict and (
            len(shape) != len(declared)
            or any(fixed not in (-1, size) for fixed, size in zip(declared, shape, strict=True))
        ):
            raise InterpreterError(
                f"a strict resize may only change the -1 in {list(declared)}, got {list(shape)}"
            )
        if shape != self._shapes[index]:
            self._shapes[index], self._buffers, self._trace = shape, {}, {}
            self._quick = None

    def allocate(self) -> None:
        if self._buffers:
            return
        shapes = tuple(self._shapes[index] for index in self.inputs)
        try:
            self._model.prepare(*shapes)
        except Error as error:
            raise InterpreterError(str(error)) from error
        self._model.reset()
        version = self._model.versions.get(shapes)
        for index, tensor in enumerate(self.tensors):
            self._shapes[index] = version.tensor_shapes.get(tensor.name, self._shapes[index])
        self._buffers = {
            index: np.zeros(self._shapes[index], self.tensors[index].dtype)
            for index in (*self.inputs, *self.outputs)
        }
        self._feeds = [self._buffers[index] for index in self.inputs]
        self._results = [self._buffers[index] for index in self.outputs]
        if not (self._preserve or version.initial_states) and self._keeper is None:
            self._quick = partial(version.try_run, *self._feeds, *self._results)

    def set(self, index: int, value: Any) -> None:
        buffer, value = self._buffers.get(index), np.asarray(value)
        if buffer is None or value.dtype != buffer.dtype or value.shape != buffer.shape:
            self._refuse(index, value)
        buffer[...] = value

    def _refuse(self, index: int, value: Array) -> NoReturn:
        tensor = self._tensor(index)
        if index not in self.inputs:
            problem = "it is not an input"
        elif not self._buffers:
            problem = "call allocate_tensors() first"
        else:
            problem = f"it is {tensor.dtype} {self._shapes[index]}, got {value.dtype} {value.shape}"
        raise InvalidValueError(f"cannot set tensor {index}, {tensor.name!r}: {problem}")

    def view(self, index: int) -> Array:
        if (buffer := self._buffers.get(index)) is not None:
            return buffer
        tensor = self._tensor(index)
        if index in self.contents.constants:
            source = cast(TfliteSource, self._model.versions.source)
            return cast(Array, source.subgraph.tensors[index].data)
        if (value := self._trace.get(tensor.name)) is not None:
            return cast(Array, value.codes if isinstance(value, QArray) else value)
        if not self._buffers:
            remedy = "call allocate_tensors() first"
        elif self._preserve:
            remedy = "no call of invoke() has computed it"
        else:
            remedy = "pass experimental_preserve_all_tensors=True to keep it"
        raise InvalidValueError(f"tensor {index}, {tensor.name!r}, has no data: {remedy}")

    def invoke(self) -> None:
        if self._quick is not None and self._quick():
            return
        if not self._buffers:
            raise InterpreterError("the model is not ready: call allocate_tensors() first")
        if self._keeper is not None:
            if self._keeper not in ([], [self]):
                raise InterpreterError("zeropoint cannot share variables between signatures")
            self._keeper[:] = [self]
        if self._preserve:
            self._trace = self._model.trace(*self._feeds)
        for buffer, result in zip(self._results, self._model.run(*self._feeds), strict=True):
            buffer[...] = result

    def reset(self) -> None:
        self._model.reset()


class SignatureRunner:
    """Runs one signature: `runner(name=array)` returns its outputs by name."""

    def __init__(self, graph: _Subgraph, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        self._graph, self._inputs, self._outputs = graph, inputs, outputs

    def __call__(self, /, **arrays: Array) -> dict[str, Array]:
        if arrays.keys() != self._inputs.keys():
            raise InvalidValueError(f"the inputs are {list(self._inputs)}, got {list(arrays)}")
        for name, index in self._inputs.items():
            self._graph.resize(index, np.shape(arrays[name]), strict=False)
        self._graph.allocate()
        for name, index in self._inputs.items():
            self._graph.set(index, arrays[name])
        self._graph.invoke()
        return {name: self._graph.view(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._graph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._graph.details(index) for name, index in self._outputs.items()}


class Interpreter:
    """Runs a .tflite model. As in LiteRT, it takes one call at a time."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        **experimental: object,
    ) -> None:
        for name, value in {
            "experimental_delegates": experimental_delegates,
            **experimental,
        }.items():
            if value or not name.startswith("experimental_"):
                raise InvalidValueError(f"zeropoint cannot honour {name}={value!r}")
        if bool(model_path) == bool(model_content):
            raise InvalidValueError("give either `model_path` or `model_content`")
        # By name, so that LiteRT's own enumeration serves too.
        resolver = getattr(experimental_op_resolver_type, "name", None)
        if resolver not in OpResolverType.__members__:
            raise InvalidValueError(f"unknown op resolver {experimental_op_resolver_type!r}")
        file = ModelFile.open(model_path or model_content or b"")
        if file.format != "tflite":
            raise ModelError(f"{file.name} is not a .tflite file")
        options = Options(threads=1 if num_threads is None else num_threads)
        self._recipe = Recipe(file, options, "litert" if resolver == "BUILTIN_REF" else "default")
        self._preserve = experimental_preserve_all_tensors
        self._keeper: list[_Subgraph] = []
        self._main = _Subgraph(Versions(self._recipe), self._preserve, self._keeper)
        self._signatures = self._main.contents.signatures
        self._subgraphs = {0: self._main}

    def _subgraph(self, index: int) -> _Subgraph:
        if index not in self._subgraphs:
            key = next(
                (k for k, entry in self._signatures.items() if entry.subgraph == index), None
            )
            if key is None:
                raise InvalidValueError(f"no signature leads to a subgraph {index}")
            versions = Versions(replace(self._recipe, signature=key))
            self._subgraphs[index] = _Subgraph(versions, self._preserve, self._keeper)
        return self._subgraphs[index]

    def allocate_tensors(self) -> None:
        """Compile the model for the present input shapes."""
        self._main.allocate()

    def num_subgraphs(self) -> int:
        return self._main.contents.subgraph_count

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        graph = self._subgraph(subgraph_index)
        return [graph.details(index) for index in range(len(graph.tensors))]

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy a value of exactly the input's type and shape."""
        self._main.set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of the tensor."""
        graph = self._subgraph(subgraph_index) if subgraph_index else self._main
        return graph.view(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that returns the tensor's own memory."""
        return lambda: self._main.view(tensor_index).view()

    def invoke(self) -> None:
        self._main.invoke()

    def reset_all_variables(self) -> None:
        for graph in self._subgraphs.values():
            graph.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(entry.inputs), "outputs": sorted(entry.outputs)}
            for key, entry in self._signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has just one signature."""
        keys = list(self._signatures)
        key = keys[0] if signature_key is None and len(keys) == 1 else signature_key
        if key is None or key not in keys:
            raise InvalidValueError(f"signature_key must be one of {keys}, got {signature_key!r}")
        entry = self._signatures[key]
        inputs, outputs = (dict(sorted(names.items())) for names in (entry.inputs, entry.outputs))
        return SignatureRunner(self._subgraph(entry.subgraph), inputs, outputs)
