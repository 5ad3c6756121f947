"""A model's code, compiled for each set of input shapes that it meets."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from zeropoint.errors import InvalidValueError, ModelError, UnsupportedError
from zeropoint.ir import Graph
from zeropoint.loaders import ModelFile
from zeropoint.loaders.source import Network, Source, TensorInfo
from zeropoint.quant import Array, DType, Shape, Spec
from zeropoint.runtime.executable import Executable

from . import feeds
from .devices import Options

#: The most sets of input shapes that a model keeps compiled.
MAX_VERSIONS = 8


@dataclass(frozen=True)
class Recipe:
    """All that it takes to load a model again, in any process."""

    file: ModelFile
    options: Options
    arithmetic: str = "default"
    signature: str | None = None

    def changed(self, arithmetic: str | None = None, **options: Any) -> "Recipe":
        changed = replace(self.options, **options)
        return replace(self, options=changed, arithmetic=arithmetic or self.arithmetic)


@dataclass(frozen=True, slots=True)
class Version:
    """The model compiled for one set of input shapes."""

    executable: Executable
    try_run: Callable[..., bool]
    #: The shape and type of each output, then of each next state.
    results: tuple[tuple[Shape, DType], ...]
    initial_states: tuple[Array, ...]
    #: The shape of each tensor by its name in the file.
    tensor_shapes: dict[str, Shape]


class Versions:
    """What the clones of a model share."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        source = recipe.file.parse(recipe.arithmetic)
        self.signatures = tuple(source.signatures)
        self.inputs, self.outputs = source.inputs, source.outputs
        #: The positions of `inputs` and `outputs` in the source; a signature has its own order.
        self.input_order: Sequence[int] = range(len(self.inputs))
        self.output_order: Sequence[int] = range(len(self.outputs))
        if recipe.signature is not None:
            source = self._enter(source, recipe.signature)
        self.source = source
        self.default_shapes = tuple(source.default_shapes[i] for i in self.input_order)
        #: Each version with the time of its last use.
        self._compiled: dict[Hashable, tuple[int, Version]] = {}
        self._clock = itertools.count()

    def _enter(self, source: Source, name: str) -> Source:
        if name not in self.signatures:
            raise InvalidValueError(
                f"{self.recipe.file.name} has no signature {name!r}; it has {list(self.signatures)}"
            )
        signature = source.signatures[name]
        source = signature.source
        if sorted(signature.inputs.values()) != list(range(len(source.inputs))):
            raise ModelError(f"signature {name!r} does not name each input once")

        def renamed(infos: Sequence[TensorInfo], names: dict[str, int]) -> tuple[TensorInfo, ...]:
            return tuple(replace(infos[i], name=name) for name, i in names.items())

        self.inputs = renamed(source.inputs, signature.inputs)
        self.outputs = renamed(source.outputs, signature.outputs)
        self.input_order = list(signature.inputs.values())
        self.output_order = list(signature.outputs.values())
        return source

    def complete(self, shapes: Sequence[Sequence[int]]) -> tuple[Shape, ...]:
        """The shapes that a user gave, checked; the default ones if there are none."""
        if shapes and len(shapes) != len(self.inputs):
            raise InvalidValueError(
                f"the model has {len(self.inputs)} input(s), got {len(shapes)} shape(s)"
            )
        return tuple(Spec(shape, bool).shape for shape in shapes) or self.default_shapes

    @property
    def _awaits_a_call(self) -> bool:
        """Whether more than the batch is open: an image size, or a value that shapes the graph."""
        return bool(self.source.fixed_inputs) or any(None in i.shape[1:] for i in self.inputs)

    def check(self) -> None:
        """Refuse a model that cannot run, as far as that shows without compiling it."""
        excused = (InvalidValueError, ModelError) if self._awaits_a_call else ()
        with contextlib.suppress(*excused):
            self.network(self.default_shapes)

    def warm_up(self) -> Version | None:
        """Compile for the default shapes, unless only a call can tell what to compile."""
        if self._awaits_a_call:
            self.check()
            return None
        return self.get(self.default_shapes)

    def network(self, shapes: Sequence[Shape], arrays: Sequence[Array] = ()) -> Network:
        """The file's graph for these shapes. It is not kept, since it holds unpacked weights.

        Only a source with fixed inputs needs the input `arrays`.
        """
        for info, shape in zip(self.inputs, shapes, strict=True):
            feeds.check_shape(info, shape, self.source.resizable)
        ordered = [shape for _, shape in sorted(zip(self.input_order, shapes, strict=True))]
        values = [array.copy() for array in self._fixed(arrays)]
        try:
            network = self.source.build(ordered, values) if values else self.source.build(ordered)
        except (InvalidValueError, ModelError, UnsupportedError) as error:
            for info, shape in zip(self.inputs, shapes, strict=True):
                if not feeds.fits(info, shape):
                    problem = f"{feeds.mismatch(info, shape)}, which does not work: {error}"
                    raise InvalidValueError(problem) from error
            raise
        inputs, outputs = network.graph.inputs, network.graph.outputs
        inputs = [inputs[i] for i in self.input_order] + inputs[len(self.source.inputs) :]
        outputs = [outputs[i] for i in self.output_order] + outputs[len(self.source.outputs) :]
        return replace(network, graph=Graph(inputs, outputs, network.graph.nodes))

    def get(self, shapes: tuple[Shape, ...], arrays: Sequence[Array] = ()) -> Version:
        """Threads that race here may compile twice, but a lock could be held across a fork."""
        key = shapes, *(array.tobytes() for array in self._fixed(arrays))
        known = self._compiled.get(key)
        version = self._compile(shapes, arrays) if known is None else known[1]
        self._compiled[key] = next(self._clock), version
        if len(self._compiled) > MAX_VERSIONS:
            by_last_use = sorted(self._compiled.copy().items(), key=lambda item: item[1][0])
            self._compiled = dict(by_last_use[-MAX_VERSIONS:])
        return version

    def _fixed(self, arrays: Sequence[Array]) -> list[Array]:
        if self.source.fixed_inputs and not arrays:
            names = [self.inputs[i].name for i in self.source.fixed_inputs]
            raise InvalidValueError(f"the graph depends on the values of {names}; run it first")
        return [arrays[i] for i in self.source.fixed_inputs]

    def _compile(self, shapes: tuple[Shape, ...], arrays: Sequence[Array]) -> Version:
        network = self.network(shapes, arrays)
        executable = self.recipe.options.prepare(network.graph)
        results = tuple((spec.shape, spec.dtype) for spec in executable.outputs)
        # The native entry checks shapes and types, but not that fixed inputs kept their values.
        try_run = Executable.try_run if self.source.fixed_inputs else executable.try_run
        tensor_shapes = {name: tensor.shape for name, tensor in network.tensors.items()}
        return Version(executable, try_run, results, network.states, tensor_shapes)
