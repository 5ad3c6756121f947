"""A model's code, compiled for each set of input shapes that it meets."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from zeropoint.errors import InvalidValueError, ModelError, UnsupportedError
from zeropoint.ir import Graph, Tensor
from zeropoint.loaders import ModelFile
from zeropoint.loaders.source import Network, Source, TensorInfo
from zeropoint.ops.elementwise import Unary
from zeropoint.quant import CODE_TYPES, Array, Shape, dequantize
from zeropoint.runtime import cache
from zeropoint.runtime.code import target_key
from zeropoint.runtime.executable import Executable
from zeropoint.runtime.gpu.array import DeviceArray
from zeropoint.runtime.native import trim_heap

from . import feeds
from .devices import Options, to_device
from .recording import Recorder

T = TypeVar("T")

#: A model keeps compiled the sets of input shapes that it met last: at least the first number,
#: and up to the second while they hold little memory, as a server's batch sizes do.
MIN_VERSIONS, MAX_VERSIONS = 8, 64
_LITTLE_MEMORY = 256 << 20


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


@dataclass(frozen=True)
class _Outline:
    """What a model tells about itself, entered by a signature or by none."""

    signatures: tuple[str, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    #: The positions of `inputs` and `outputs` in the source; a signature has its own order.
    input_order: Sequence[int]
    output_order: Sequence[int]
    default_shapes: tuple[Shape, ...]
    fixed_inputs: tuple[int, ...]


class Version:
    """A model compiled for one set of input shapes."""

    def __init__(
        self,
        executable: Executable,
        initial_states: tuple[Array, ...],
        tensor_shapes: dict[str, Shape],
        options: Options,
        *,
        trusts_values: bool,
    ) -> None:
        """`trusts_values` says that the code holds for particular values of some inputs only."""
        self.executable, self.initial_states = executable, initial_states
        #: The shape of each tensor by its name in the file.
        self.tensor_shapes = tensor_shapes
        #: The shape and type of each output, then of each next state.
        self.results = tuple((spec.shape, spec.dtype) for spec in executable.outputs)
        self.empty = executable.empty
        # The native entry checks shapes and types, but no values.
        self.try_run = Executable.try_run if trusts_values else executable.try_run
        self._options = options
        #: By an output's position, and whether it is on a GPU.
        self._converters: dict[tuple[int, bool], Executable] = {}

    def dequantize(self, outputs: list[Any]) -> list[Array]:
        """Replace each quantized output by its real values."""
        for i, codes in enumerate(outputs):
            spec, on_gpu = self.executable.outputs[i], type(codes) is DeviceArray
            if spec.quant is None:
                continue
            if spec.dtype in CODE_TYPES:
                converter = self._converters.get((i, on_gpu)) or self._converter(i, on_gpu)
                (outputs[i],) = converter(codes)
            else:
                values = dequantize(to_device(codes, "cpu"), spec)
                outputs[i] = to_device(values, codes.device)
        return outputs

    def _converter(self, position: int, on_gpu: bool) -> Executable:
        options, graph = self._options, Graph([Tensor(self.executable.outputs[position])])
        if not on_gpu and options.device != "reference":
            options = replace(options, device="cpu")
        graph.outputs = [graph.add(Unary("requantize"), *graph.inputs, dtype=np.float32)]
        converter = self._converters[position, on_gpu] = options.prepare(graph, specialised=False)
        return converter


class Versions:
    """What the clones of a model share.

    All that comes of a file on disk goes into the cache, so that the next load need not parse it.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._parsed: Source | None = None
        outline = self.remembered("outline", self._outline)
        self.signatures = outline.signatures
        self.inputs, self.outputs = outline.inputs, outline.outputs
        self.input_order, self.output_order = outline.input_order, outline.output_order
        self.default_shapes, self.fixed_inputs = outline.default_shapes, outline.fixed_inputs
        #: Each version with the time of its last use.
        self._compiled: dict[Hashable, tuple[int, Version]] = {}
        self._clock = itertools.count()
        #: A lock for each process, since a forked child may inherit one that is held.
        self._compiling: dict[int, threading.RLock] = {}
        self._recorder: tuple[Hashable, Recorder] | None = None

    def _file(self) -> Source:
        """The parsed file. It holds the weights, so it is only kept until the next compilation."""
        parsed = self._parsed = self._parsed or self.recipe.file.parse(self.recipe.arithmetic)
        return parsed

    @property
    def source(self) -> Source:
        name = self.recipe.signature
        return self._file() if name is None else self._file().signatures[name].source

    def _outline(self) -> _Outline:
        source, name = self._file(), self.recipe.signature
        signatures, inputs, outputs = tuple(source.signatures), source.inputs, source.outputs
        orders: list[Sequence[int]] = [range(len(inputs)), range(len(outputs))]
        if name is not None:
            if name not in signatures:
                raise InvalidValueError(
                    f"{self.recipe.file.name} has no signature {name!r}; it has {list(signatures)}"
                )
            signature = source.signatures[name]
            source = signature.source
            orders = [list(signature.inputs.values()), list(signature.outputs.values())]
            if sorted(orders[0]) != list(range(len(source.inputs))):
                raise ModelError(f"signature {name!r} does not name each input once")
            inputs = _renamed(source.inputs, signature.inputs)
            outputs = _renamed(source.outputs, signature.outputs)
        shapes = tuple(source.default_shapes[i] for i in orders[0])
        return _Outline(
            signatures, inputs, outputs, orders[0], orders[1], shapes, source.fixed_inputs
        )

    def remembered(self, topic: object, work_out: Callable[[], T]) -> T:
        """A fact about the model: from the cache, or else worked out and left there.

        The `repr` of `topic` names it. A model given as bytes may be a secret, so nothing of it
        goes to disk.
        """
        recipe, file = self.recipe, self.recipe.file
        if file.path is None:
            return work_out()
        key = file.content.digest, recipe.arithmetic, recipe.signature, topic
        known: tuple[dict[str, bytes], T] | None = cache.recall(key)
        if known is not None and file.has_companions(known[0]):
            return known[1]
        fact = work_out()
        cache.remember(key, ({at: part.digest for at, part in file.companions.items()}, fact))
        return fact

    def complete(self, shapes: Sequence[Any]) -> tuple[Shape, ...]:
        """The shapes or example arrays that a user gave, checked; by default the file's own."""
        if shapes and len(shapes) != len(self.inputs):
            raise InvalidValueError(
                f"the model has {len(self.inputs)} input(s), got {len(shapes)} shape(s)"
            )
        return tuple(map(feeds.shape_of, self.inputs, shapes)) or self.default_shapes

    @property
    def _awaits_a_call(self) -> bool:
        """Whether more than the batch is open: an image size, or a value that shapes the graph."""
        return bool(self.fixed_inputs) or any(None in i.shape[1:] for i in self.inputs)

    def check(self) -> None:
        """Refuse a model that cannot run, as far as that shows without compiling it."""
        excused = (InvalidValueError, ModelError) if self._awaits_a_call else ()

        def build() -> None:
            with contextlib.suppress(*excused):
                self.network(self.default_shapes)

        self.remembered("checked", build)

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
        source = self.source
        for info, shape in zip(self.inputs, shapes, strict=True):
            feeds.check_shape(info, shape, source.resizable)
        ordered = [shape for _, shape in sorted(zip(self.input_order, shapes, strict=True))]
        values = [array.copy() for array in self._fixed(arrays)]
        try:
            network = source.build(ordered, values)
        except (InvalidValueError, ModelError, UnsupportedError) as error:
            for info, shape in zip(self.inputs, shapes, strict=True):
                if 0 in shape and 0 not in info.shape:
                    raise InvalidValueError(f"input {info.name!r} is empty: {shape}") from error
                if not feeds.fits(info, shape):
                    problem = f"{feeds.mismatch(info, shape)}, which does not work: {error}"
                    raise InvalidValueError(problem) from error
            raise
        inputs, outputs = network.graph.inputs, network.graph.outputs
        inputs = [inputs[i] for i in self.input_order] + inputs[len(source.inputs) :]
        outputs = [outputs[i] for i in self.output_order] + outputs[len(source.outputs) :]
        return replace(network, graph=Graph(inputs, outputs, network.graph.nodes))

    def get(self, shapes: tuple[Shape, ...], arrays: Sequence[Array] = ()) -> Version:
        """The version for these shapes. Of the threads that miss it, one compiles it for all."""
        key = self._key(shapes, arrays) if self.fixed_inputs else shapes
        if (known := self._compiled.get(key)) is not None:
            self._compiled[key] = next(self._clock), known[1]
            return known[1]
        with self._compiling.setdefault(os.getpid(), threading.RLock()):
            known = self._compiled.get(key)
            version = self._compile(shapes, arrays) if known is None else known[1]
            self._compiled[key] = next(self._clock), version
            self._forget_old_versions()
        return version

    def _forget_old_versions(self) -> None:
        latest_first = sorted(self._compiled.copy().items(), key=lambda item: -item[1][0])
        held: dict[int, float] = {}
        for count, (key, (_, version)) in enumerate(latest_first, 1):
            held |= version.executable.memory()
            if count > (MAX_VERSIONS if sum(held.values()) < _LITTLE_MEMORY else MIN_VERSIONS):
                self._compiled.pop(key, None)

    def recorder(self, arrays: Sequence[Array]) -> Recorder:
        """What traces a run on these inputs. Only the latest is kept."""
        shapes = tuple(array.shape for array in arrays)
        key, known = self._key(shapes, arrays), self._recorder
        if known is None or known[0] != key:
            known = key, Recorder(self.network(shapes, arrays), self.recipe.options)
            self._recorder = known
        return known[1]

    def _key(self, shapes: tuple[Shape, ...], arrays: Sequence[Array]) -> Hashable:
        return shapes, *(array.tobytes() for array in self._fixed(arrays))

    def _fixed(self, arrays: Sequence[Array]) -> list[Array]:
        if self.fixed_inputs and not arrays:
            names = [self.inputs[i].name for i in self.fixed_inputs]
            raise InvalidValueError(f"the graph depends on the values of {names}; run it first")
        return [to_device(arrays[i], "cpu") for i in self.fixed_inputs]

    def _compile(self, shapes: tuple[Shape, ...], arrays: Sequence[Array]) -> Version:
        options = self.recipe.options

        def build() -> tuple[Executable, tuple[Array, ...], dict[str, Shape]]:
            network = self.network(shapes, arrays)
            tensor_shapes = {name: tensor.shape for name, tensor in network.tensors.items()}
            return options.prepare(network.graph), network.states, tensor_shapes

        if options.device == "cpu" and not self.fixed_inputs:
            target, threads = options.cpu()
            options = replace(options, target=target.name, threads=threads)
            built = self.remembered((shapes, target_key(target), threads), build)
        else:
            built = build()
        if self._parsed is not None:
            self._parsed = None
            trim_heap()
        return Version(*built, options, trusts_values=bool(self.fixed_inputs))


def _renamed(infos: Sequence[TensorInfo], names: dict[str, int]) -> tuple[TensorInfo, ...]:
    return tuple(replace(infos[i], name=name) for name, i in names.items())
