"""Whole models from .tflite and .onnx files."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from zeropoint.compiler.explanation import Explanation
from zeropoint.loaders import ModelFile, ModelLike
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Array, Shape
from zeropoint.runtime.gpu.array import DeviceArray

from . import feeds
from .array import QArray
from .devices import Options, device_of, to_device
from .versions import Recipe, Version, Versions


def load(
    model: ModelLike,
    *,
    device: str = "cpu",
    target: str | None = None,
    threads: int | None = None,
    arithmetic: str = "default",
    signature: str | None = None,
) -> "Model":
    """Read a .tflite or .onnx model from a path or from bytes, and compile it.

    `arithmetic` selects whose rounding to copy: "default", "litert" or "tflite-micro".
    `signature` selects one of a .tflite file's named ways in, with its names for the tensors.
    """
    recipe = Recipe(ModelFile.open(model), Options(device, target, threads), arithmetic, signature)
    versions = Versions(recipe)
    return Model(versions, versions.warm_up())


class Model:
    """A loaded model. Any number of threads may run it at once, unless it is stateful."""

    def __init__(self, versions: Versions, latest: Version | None = None) -> None:
        """Use `zp.load`."""
        self.versions = versions
        self._latest = latest
        self._states: Sequence[Array]
        self.reset()

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.versions.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.versions.outputs

    @property
    def signatures(self) -> tuple[str, ...]:
        """The names that `load` accepts as `signature`."""
        return self.versions.signatures

    @property
    def stateful(self) -> bool:
        """Whether a call leaves state behind for the next one."""
        return bool(self._version().initial_states)

    def run(self, *inputs: Any, dequantize: bool = False) -> list[Array]:
        """The outputs for these inputs, given in order or as one dict by name.

        Inputs and outputs have the types that the file declares; `dequantize` turns quantized
        outputs into real values. If an input is on a GPU, the outputs stay there.
        """
        if not inputs or type(inputs[0]) is not ndarray:
            inputs = feeds.accept(self.versions.inputs, inputs)
        # The native entry checks the arrays itself, so the usual call does no more than this.
        version, results = self._latest, []
        if version is not None:
            for shape, dtype in version.results:
                results.append(version.empty(shape, dtype))
        if version is None or not version.try_run(*inputs, *self._states, *results):
            version, results = self._run_any(feeds.accept(self.versions.inputs, inputs))
        if self._states:
            count = len(self._states)
            results, self._states = results[:-count], results[-count:]
        return version.dequantize(results) if dequantize else results

    def _run_any(self, arrays: Sequence[Array]) -> tuple[Version, list[Array]]:
        """Run on arrays of any shape and layout, on any device, and beside other threads."""
        for array in arrays:
            if type(array) is not ndarray:
                self.versions.recipe.options.check_arrays(arrays)
        version = self._version(tuple([array.shape for array in arrays]), arrays)
        results = version.executable(*arrays, *self._states)
        if self._states and isinstance(results[0], DeviceArray) and device_of(*arrays) == "cpu":
            results = [to_device(result, "cpu") for result in results]
        return version, results

    def prepare(self, *shapes: Any) -> None:
        """Compile for these input shapes or example arrays now, and not in the first such call."""
        self._version(self.versions.complete(shapes))

    def explain(self, *shapes: Any) -> Explanation:
        """The steps of a run, for these input shapes or example arrays, or else of the last."""
        version = self.versions.get(self.versions.complete(shapes)) if shapes else self._version()
        return version.executable.steps

    def trace(self, *inputs: Any) -> dict[str, QArray | Array]:
        """Every tensor of a run by its name in the file, even those that fusion would remove.

        The state of a stateful model is read but not advanced.
        """
        arrays = feeds.accept(self.inputs, inputs)
        recorder = self.versions.recorder(arrays)
        states = self._states_like(recorder.initial_states)
        return recorder([to_device(x, "cpu") for x in (*arrays, *states)])

    def reset(self) -> None:
        """Put a stateful model back in the state that it was loaded with."""
        self._states = () if self._latest is None else self._latest.initial_states

    def clone(self) -> "Model":
        """A model that shares this one's code and weights, with a fresh state of its own."""
        return Model(self.versions, self._latest)

    def _version(
        self, shapes: tuple[Shape, ...] | None = None, arrays: Sequence[Array] = ()
    ) -> Version:
        """Make the version for these shapes the current one; without shapes, keep that."""
        if shapes is None and self._latest is not None:
            return self._latest
        version = self.versions.get(shapes or self.versions.default_shapes, arrays)
        self._latest = version
        if version.initial_states:
            self._states = self._states_like(version.initial_states)
        return version

    def _states_like(self, initial: Sequence[Array]) -> Sequence[Array]:
        """The present state, or the initial one where new input shapes change its own."""
        same = [state.shape for state in self._states] == [state.shape for state in initial]
        return self._states if same else initial

    def __copy__(self) -> "Model":
        twin = self.clone()
        twin._states = self._states
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.versions.recipe, self._states)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"<zeropoint.Model {self.versions.recipe.file.name}: {inputs} -> {outputs}>"


def _restore(recipe: Recipe, states: Sequence[Array]) -> Model:
    """Machine code does not travel: the first call compiles for the machine that it is on."""
    model = Model(Versions(recipe))
    model._states = states
    return model
