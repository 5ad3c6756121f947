"""ONNX Runtime's Python interface: `import zeropoint.compat.onnxruntime as ort`.

Options that only steer how ONNX Runtime arranges its work, such as the optimization level or
the memory arena, are accepted: no result here depends on them. Any other option is either
honoured or an error.
"""

import enum
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from zeropoint.api.model import Model, load
from zeropoint.errors import DeviceError, InvalidValueError, ModelError, UnsupportedError
from zeropoint.loaders import ModelLike
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Array
from zeropoint.runtime.gpu.device import find_device

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class _MissingError(UnsupportedError, AttributeError):
    """A part of ONNX Runtime's interface that has no counterpart here."""


class _Subset:
    __slots__ = ()

    def __getattr__(self, name: str) -> NoReturn:
        raise _MissingError(f"{type(self).__name__}.{name} is not supported")


@dataclass(slots=True)
class SessionOptions(_Subset):
    #: The threads of a run; 0 takes the default of `zp.load`.
    intra_op_num_threads: int = 0

    # These change no result.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    # A session refuses these, unless they keep their defaults.
    enable_profiling: bool = False
    optimized_model_filepath: str = ""

    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size


@dataclass(slots=True)
class RunOptions(_Subset):
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    #: A run checks this when it starts.
    terminate: bool = False


@dataclass(frozen=True)
class NodeArg:
    name: str
    #: As ONNX writes it: "tensor(float)".
    type: str
    #: A free dimension is its name in the file, or None.
    shape: list[int | str | None]


class InferenceSession(_Subset):
    """Any number of threads may call `run` at once."""

    #: The model behind the session, for `explain` and `trace`.
    model: Model

    def __init__(
        self,
        path_or_bytes: ModelLike,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **others: Any,
    ) -> None:
        options = sess_options or SessionOptions()
        refused = ("enable_profiling", "optimized_model_filepath")
        if names := [*others, *(name for name in refused if getattr(options, name))]:
            raise UnsupportedError(*(f"the option {name} is not supported" for name in names))
        self._source, self._options = path_or_bytes, options
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model with the first provider that can run it, and warn of those before."""
        *preferred, last = _with_options(providers or [_CPU], provider_options)
        for name, settings in preferred:
            try:
                return self._load(name, settings)
            except (DeviceError, UnsupportedError) as error:
                if name == _CPU:
                    raise
                warnings.warn(f"passing over {name}: {error}", stacklevel=2)
        return self._load(*last)

    def _load(self, provider: str, settings: Mapping[str, Any]) -> None:
        threads = self._options.intra_op_num_threads or None
        model = load(self._source, device=_device(provider, settings), threads=threads)
        if model.versions.recipe.file.format != "onnx":
            raise ModelError("an InferenceSession takes ONNX files; use zp.load for this one")
        self.model = model
        self._providers = {provider: {key: str(value) for key, value in settings.items()}}
        self._providers.setdefault(_CPU, {})
        self._input_names = [info.name for info in model.inputs]
        self._positions = {info.name: i for i, info in enumerate(model.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The named outputs, or all of them."""
        if run_options is not None and run_options.terminate:
            raise InvalidValueError("the run was cancelled: its options have terminate set")
        arrays = []
        for name in self._input_names:
            arrays.append(array := input_feed.get(name))
            if type(array) is not np.ndarray or len(input_feed) != len(self._input_names):
                results = self.model.run(self._converted(input_feed))
                break
        else:
            results = self.model.run(*arrays)
        if not output_names:
            return results
        try:
            return [results[self._positions[name]] for name in output_names]
        except KeyError as error:
            raise InvalidValueError(
                f"the model has no output {error}; it has {list(self._positions)}"
            ) from None

    def _converted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Lists take the input's own type."""
        types = {info.name: info.dtype for info in self.model.inputs}
        return {
            name: np.asarray(value, types.get(name)) if isinstance(value, list) else value
            for name, value in feed.items()
        }

    @functools.cached_property
    def _descriptions(self) -> tuple[dict[str, tuple[str, ...]], dict[str, Any]]:
        """The names of free axes, and the metadata."""

        def read() -> tuple[dict[str, tuple[str, ...]], dict[str, Any]]:
            source: Any = self.model.versions.recipe.file.parse()
            return source.file.axis_names, asdict(source.file.metadata)

        return self.model.versions.remembered("onnxruntime", read)

    def get_inputs(self) -> list[NodeArg]:
        return [self._describe(info) for info in self.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [self._describe(info) for info in self.model.outputs]

    def _describe(self, info: TensorInfo) -> NodeArg:
        names = dict(enumerate(self._descriptions[0][info.name]))
        shape: list[int | str | None] = list(info.shape)
        for axis, size in enumerate(shape):
            if size is None and (name := names.get(axis)):
                shape[axis] = self._options._sizes.get(name, name)
        element = _TYPE_NAMES.get(info.dtype.name, info.dtype.name)
        return NodeArg(info.name, f"tensor({element})", shape)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: initializers are always constants."""
        return []

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**self._descriptions[1])

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._providers

    def get_session_options(self) -> SessionOptions:
        return self._options


def _with_options(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        raise InvalidValueError(f"providers must be a list, got {providers!r}")
    if not options:
        return [(entry, {}) if isinstance(entry, str) else entry for entry in providers]
    names = [entry for entry in providers if isinstance(entry, str)]
    if not len(names) == len(providers) == len(options):
        raise InvalidValueError("provider_options needs providers to be a list of as many names")
    return list(zip(names, options, strict=True))


def _device(provider: str, settings: Mapping[str, Any]) -> str:
    if provider not in (_CPU, _CUDA):
        raise UnsupportedError(f"{provider} is not supported, only {_CPU} and {_CUDA}")
    if unknown := settings.keys() - ({"device_id"} if provider == _CUDA else set()):
        raise InvalidValueError(f"{provider}: the options {sorted(unknown)} are not supported")
    return "cpu" if provider == _CPU else f"cuda:{settings.get('device_id', 0)}"


def get_available_providers() -> list[str]:
    """The providers that this machine can run, in the order of preference."""
    try:
        find_device("cuda")
    except DeviceError:
        return [_CPU]
    return [_CUDA, _CPU]


def get_device() -> str:
    return "GPU" if _CUDA in get_available_providers() else "CPU"


def set_default_logger_severity(level: int) -> None:
    """Nothing is ever logged, which meets every level."""
