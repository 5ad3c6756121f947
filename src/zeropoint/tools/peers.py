"""Other runtimes, for `bench` and `compare`. Each runs through its fastest ordinary call."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from zeropoint.errors import InvalidValueError
from zeropoint.quant import Array

#: Runs one model on fixed inputs, and returns its outputs in the file's order.
Runner: TypeAlias = Callable[[], Sequence[Array]]


def import_peer(module: str) -> ModuleType:
    """Import another runtime with its telemetry off; OpenVINO reports the import itself."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    return importlib.import_module(module)


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """LiteRT logs from native code and has no switch for it. Its errors arrive as exceptions."""
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


@_hushed()
def litert_interpreter(litert: Any, path: Path, inputs: Sequence[Array], **options: Any) -> Any:
    """An interpreter that is allocated for inputs of these shapes."""
    interpreter = litert.Interpreter(model_path=str(path), **options)
    for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    return interpreter


def _litert(
    litert: Any, path: Path, inputs: Sequence[Array], threads: int, resolver: str = "AUTO"
) -> Runner:
    interpreter = litert_interpreter(
        litert,
        path,
        inputs,
        num_threads=threads,
        experimental_op_resolver_type=litert.OpResolverType[resolver],
    )
    feeds = [(d["index"], x) for d, x in zip(interpreter.get_input_details(), inputs, strict=True)]
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def run() -> list[Array]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def _onnxruntime(ort: Any, path: Path, inputs: Sequence[Array], threads: int) -> Runner:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    feeds = {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)}
    return functools.partial(session.run, [info.name for info in session.get_outputs()], feeds)


@functools.cache
def _openvino_core(openvino: Any) -> Any:
    return openvino.Core()


def _openvino(openvino: Any, path: Path, inputs: Sequence[Array], threads: int) -> Runner:
    core = _openvino_core(openvino)
    model = core.read_model(str(path))
    shapes = [openvino.PartialShape(array.shape) for array in inputs]
    if shapes != [port.partial_shape for port in model.inputs]:
        model.reshape(dict(enumerate(shapes)))
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if "ONEDNN_MAX_CPU_ISA" in os.environ:
        # OpenVINO would still choose bfloat16, which the older instruction sets lack.
        config["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", config).create_infer_request()
    for index, array in enumerate(inputs):
        request.set_input_tensor(index, openvino.Tensor(array))
    return lambda: request.infer(share_outputs=True).to_tuple()


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    package: str
    module: str
    formats: tuple[str, ...]
    #: `prepare(module, path, inputs, threads)`
    prepare: Callable[[Any, Path, Sequence[Array], int], Runner]

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None

    @property
    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def library(self) -> ModuleType:
        if not self.installed:
            raise InvalidValueError(f"{self.title} is not installed: pip install {self.package}")
        return import_peer(self.module)

    def runner(self, path: Path, inputs: Sequence[Array], threads: int) -> Runner:
        return self.prepare(self.library(), path, inputs, threads)


_LITERT = "ai-edge-litert", "ai_edge_litert.interpreter", ("tflite",)
_litert_reference = functools.partial(_litert, resolver="BUILTIN_REF")
PEERS = {
    peer.name: peer
    for peer in (
        Peer("litert", "LiteRT", *_LITERT, _litert),
        Peer("litert-reference", "LiteRT reference", *_LITERT, _litert_reference),
        Peer("openvino", "OpenVINO", "openvino", "openvino", ("tflite", "onnx"), _openvino),
        Peer("onnxruntime", "ONNX Runtime", "onnxruntime", "onnxruntime", ("onnx",), _onnxruntime),
    )
}
#: The peers that are built for speed.
RIVALS = ("litert", "openvino", "onnxruntime")


def choose_peers(names: Sequence[str]) -> list[Peer]:
    """The peers with these names; "all" stands for the rivals that are installed."""
    chosen: list[Peer] = []
    for name in names:
        if name == "all":
            chosen += [PEERS[rival] for rival in RIVALS if PEERS[rival].installed]
        elif name in PEERS:
            chosen.append(PEERS[name])
        else:
            raise InvalidValueError(f"unknown runtime {name!r}; choose all, {', '.join(PEERS)}")
    return list(dict.fromkeys(chosen))
