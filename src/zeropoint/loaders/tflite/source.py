"""A .tflite file as a `Source`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from zeropoint.errors import Error
from zeropoint.loaders.source import Network, Signature, Source, TensorInfo
from zeropoint.quant import Array, Shape

from .file import File
from .network import build_network


class TfliteSource(Source):
    """One subgraph of a file."""

    resizable = True

    def __init__(self, file: File, arithmetic: str, index: int = 0) -> None:
        self.file, self._arithmetic, self.index = file, arithmetic, index
        self.subgraph = file.subgraph(index)
        self.inputs = tuple(map(self._info, self.subgraph.inputs))
        self.outputs = tuple(map(self._info, self.subgraph.outputs))
        # Converters do not know what shapes a custom operator gives, and declare scalars.
        if not all(info.shape for info in self.outputs):
            with contextlib.suppress(Error):
                self.outputs = self._completed(self.outputs)

    def _completed(self, outputs: tuple[TensorInfo, ...]) -> tuple[TensorInfo, ...]:
        results = self.build(self.default_shapes).graph.outputs
        free_batch = any(info.shape[:1] == (None,) for info in self.inputs)
        shapes = [(None, *y.shape[1:]) if free_batch and y.shape else y.shape for y in results]
        return tuple(
            replace(info, shape=info.shape or shape)
            for info, shape in zip(outputs, shapes, strict=False)
        )

    def _info(self, index: int) -> TensorInfo:
        tensor = self.subgraph.tensors[index]
        sizes = zip(tensor.shape, tensor.shape_signature, strict=True)
        shape = tuple(None if promised < 0 else size for size, promised in sizes)
        return TensorInfo(tensor.name, shape, tensor.dtype, tensor.quant)

    @property
    def default_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.subgraph.tensors[index].shape for index in self.subgraph.inputs)

    @property
    def signatures(self) -> dict[str, Signature]:
        sources, signatures = {self.index: self}, {}
        for key, entry in self.file.signatures.items():
            if entry.subgraph not in sources:
                sources[entry.subgraph] = TfliteSource(self.file, self._arithmetic, entry.subgraph)
            source = sources[entry.subgraph]
            signatures[key] = Signature(
                source,
                {name: source.subgraph.inputs.index(i) for name, i in entry.inputs.items()},
                {name: source.subgraph.outputs.index(i) for name, i in entry.outputs.items()},
            )
        return signatures

    def build(self, shapes: Sequence[Shape], values: Sequence[Array] = ()) -> Network:
        return build_network(self.file, self.index, self._arithmetic, shapes)


def read_tflite(data: bytes, arithmetic: str = "default") -> TfliteSource:
    """Parse and check a file. Its operators are checked when a network is built."""
    return TfliteSource(File(data), arithmetic)
