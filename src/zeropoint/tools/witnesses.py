"""The other side of a comparison: every tensor of a run, from wherever the user asks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zeropoint.api.array import QArray
from zeropoint.api.model import Model
from zeropoint.api.versions import Versions
from zeropoint.errors import Error, InvalidValueError
from zeropoint.loaders import ARITHMETICS
from zeropoint.loaders.tflite import TfliteSource
from zeropoint.quant import Array
from zeropoint.target.targets import TARGETS

from .peers import PEERS, litert_interpreter
from .samples import read_arrays, read_bytes

#: LiteRT's op resolvers.
_LITERT = {
    "litert": "BUILTIN_REF",
    "litert-reference": "BUILTIN_REF",
    "litert-builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
}


def other_side(model: Model, inputs: Sequence[Array], against: str) -> tuple[str, dict[str, Array]]:
    """A description of `against`, and its tensors by their names in the model."""
    if against in _LITERT or against == "onnxruntime":
        return _from_peer(model, inputs, against)
    if against.lower().endswith(".npz"):
        return against, _from_dump(model, Path(against))
    named, _, value = against.rpartition("=")
    option = named or _option_of(value)
    if option not in ("arithmetic", "target", "device"):
        raise InvalidValueError(
            f"cannot compare against {against!r}: name {', '.join(_LITERT)}, onnxruntime, a .npz "
            "file, or arithmetic=NAME, target=NAME or device=NAME"
        )
    changes: dict[str, Any] = {"device": "cpu"} if option == "target" else {}
    other = Model(Versions(model.versions.recipe.changed(**changes, **{option: value})))
    tensors = other.trace(*inputs)
    codes = {name: x.codes if isinstance(x, QArray) else x for name, x in tensors.items()}
    return f"{option} {value}", codes


def _option_of(value: str) -> str | None:
    if value in ARITHMETICS:
        return "arithmetic"
    if value in (target.name for target in TARGETS):
        return "target"
    return "device" if value.partition(":")[0] in ("cpu", "reference", "cuda", "opencl") else None


def _from_dump(model: Model, path: Path) -> dict[str, Array]:
    """Firmware rarely keeps names, so the tensors of a .tflite file may go by their index."""
    arrays = read_arrays(read_bytes(path))
    if not isinstance(arrays, dict):
        raise InvalidValueError(f"{path} is not a .npz file")
    source = model.versions.source
    names = [t.name for t in source.subgraph.tensors] if isinstance(source, TfliteSource) else []
    if arrays.keys() & set(names):
        return arrays
    by_index = {str(index): name for index, name in enumerate(names)}
    return {by_index.get(key, key): array for key, array in arrays.items()}


def _from_peer(model: Model, inputs: Sequence[Array], name: str) -> tuple[str, dict[str, Array]]:
    recipe, peer = model.versions.recipe, PEERS["litert" if name in _LITERT else name]
    if recipe.file.format not in peer.formats or recipe.file.path is None:
        raise InvalidValueError(
            f"{peer.title} runs .{peer.formats[0]} files, not {recipe.file.name}"
        )
    if recipe.signature is not None:
        raise InvalidValueError(f"cannot compare a signature with {peer.title}")
    library, source = peer.library(), model.versions.source
    try:
        if isinstance(source, TfliteSource):
            how = _LITERT[name]
            tensors = _from_litert(library, recipe.file.path, source, inputs, how)
        else:
            how, tensors = (
                "unoptimised",
                _from_onnxruntime(library, recipe.file.path, model, inputs),
            )
    except Error:
        raise
    except Exception as error:  # Each runtime has its own kinds.
        raise InvalidValueError(f"{peer.title} cannot run {recipe.file.name}: {error}") from error
    return f"{peer.title} {peer.version} ({how})", tensors


def _from_litert(
    litert: Any, path: Path, source: TfliteSource, inputs: Sequence[Array], resolver: str
) -> dict[str, Array]:
    interpreter = litert_interpreter(
        litert,
        path,
        inputs,
        experimental_op_resolver_type=litert.OpResolverType[resolver],
        experimental_preserve_all_tensors=True,
    )
    graph = source.subgraph
    for index, array in zip(graph.inputs, inputs, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    # LiteRT does not preserve what enters a loop, nor the results of one that nothing reads.
    read = {*graph.outputs, *(index for operator in graph.operators for index in operator.inputs)}
    loops = [operator for operator in graph.operators if operator.name == "WHILE"]
    lost = {index for loop in loops for index in (*loop.inputs, *set(loop.outputs) - read)}
    return {
        graph.tensors[index].name: interpreter.get_tensor(index)
        for operator in graph.operators
        for index in operator.outputs
        if index not in lost and not graph.tensors[index].stand_in
    }


def _from_onnxruntime(
    ort: Any, path: Path, model: Model, inputs: Sequence[Array]
) -> dict[str, Array]:
    """ONNX Runtime shows only outputs, so every tensor of interest becomes one."""
    import onnx

    proto = onnx.load(path, format="protobuf")
    wanted = model.versions.network([array.shape for array in inputs], inputs).tensors
    names = [name for node in proto.graph.node for name in node.output if name in wanted]
    del proto.graph.output[:]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = {info.name: array for info, array in zip(model.inputs, inputs, strict=True)}
    return dict(zip(names, map(np.asarray, session.run(names, feeds)), strict=True))
