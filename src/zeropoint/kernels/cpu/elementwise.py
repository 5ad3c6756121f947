"""Elementwise nodes that have no other kernel to fuse into."""

from dataclasses import dataclass
from typing import Any

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, CpuKernel, Span, u8
from zeropoint.ops.elementwise import Elementwise
from zeropoint.ops.movement import Reshape

from .epilogue import Aligned, Epilogue, Piece, in_epilogue
from .launch import Launch


@dataclass(frozen=True)
class Map(CpuKernel):
    """Rows are elements. With no `x`, the epilogue's first stage reads all its inputs."""

    x: Aligned | None
    y: Epilogue

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        lanes = k.lanes(u8)
        for offset, count in k.strides(*rows, lanes):
            piece = Piece(offset, lanes, count)
            self.y.store(k, self.x.load(piece) if self.x else None, piece)


def _launch(site: Site[Any], kernel: Map) -> Launch:
    size = site.result.spec.size
    return Launch(kernel, size, cycles=size * (1 + 2 * len(kernel.y.stages)) / 32, grain=256)


@candidate(Elementwise, when=lambda site: in_epilogue(site, site.node), fuses=in_epilogue)
def elementwise_map(site: Site[Elementwise]) -> Launch:
    """One pass over the elements."""
    return _launch(site, Map(None, Epilogue.of(site, (site.node, *site.fused))))


@candidate(Reshape)
def copy(site: Site[Reshape]) -> Launch:
    """The result needs memory of its own."""
    x = site.read(site.inputs[0])
    return _launch(site, Map(Aligned(x), Epilogue.of(site)))


CANDIDATES = (elementwise_map, copy)
