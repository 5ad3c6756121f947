"""Compile a graph into a program for a GPU: pure data, plus the kernels that it launches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.ir import Graph, Node, Tensor, constant
from zeropoint.kernels.candidate import Candidate
from zeropoint.kernels.gpu.launch import Launch
from zeropoint.kernels.gpu.table import CANDIDATES
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Value, flatten, i32, i64, u8, unsigned
from zeropoint.lang.gpu import WIDEST, GpuFunction
from zeropoint.passes.pipeline import optimise
from zeropoint.quant import Spec
from zeropoint.target.gpu import GpuTarget

from .explanation import Explanation
from .memory import Constants, plan_arena
from .selection import select
from .views import find_views, separate_outputs

#: A program's memory is in slots: these, then the inputs and outputs.
CONSTANTS, ARENA, FIRST_ARRAY = range(3)
#: Up to this many elements, 32-bit offsets leave room for the tiles that overhang a tensor.
_NARROW_LIMIT = 2**30


class Place(NamedTuple):
    slot: int
    offset: int


class Dispatch(NamedTuple):
    """One launch of a kernel."""

    #: The text that identifies the function's code.
    key: str
    function: GpuFunction
    groups: int
    #: NumPy scalars and places, in the order of `flatten`.
    arguments: tuple[Any, ...]
    #: The index of the step that the launch belongs to.
    step: int


class HostCall(NamedTuple):
    """A node that the CPU computes, as a graph of its own."""

    graph: Graph
    inputs: tuple[Place, ...]
    output: Place


@dataclass(frozen=True)
class GpuProgram:
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    steps: Explanation
    calls: list[Dispatch | HostCall]
    constants: Constants
    arena_bytes: int


class GpuSite(Site[Any]):
    def read(self, tensor: Tensor, margin: int = 0) -> Pointer:
        """No tensor is padded: a GPU masks a load at no cost."""
        return replace(self.write(tensor), constant=tensor.data is not None)

    def write(self, tensor: Tensor) -> Pointer:
        """Truth values and complex numbers move as their bits."""
        plain = tensor.dtype.kind in "iuf"
        return Pointer(None, tensor, tensor.dtype if plain else unsigned(tensor.dtype))

    def constant(self, array: ArrayLike) -> Pointer:
        contents = np.asarray(array)
        return replace(self.read(constant(contents)), handle=contents)


def compile_for_gpu(
    graph: Graph,
    target: GpuTarget,
    *,
    specialised: bool = True,
    table: Sequence[Candidate[Launch | Node]] = CANDIDATES,
) -> GpuProgram:
    # Rectified uint8 has the zero point 0, which rounds, saturates and packs in one instruction.
    graph = separate_outputs(optimise(graph, u8, specialised))
    views = find_views(graph)

    def make_site(node: Node) -> GpuSite:
        site = GpuSite(node, target, specialised)
        largest = max(tensor.spec.size for tensor in (*node.inputs, node.output))
        site.index = i32 if largest <= _NARROW_LIMIT else i64
        return site

    choices = select(graph, views, table, make_site)
    work = [(step, item) for step, choice in enumerate(choices) for item in choice.plan()]

    slots = {t: FIRST_ARRAY + i for i, t in enumerate((*graph.inputs, *graph.outputs))}
    owners = ([views.home(tensor)[0] for tensor in _tensors(item)] for _, item in work)
    offsets, arena_bytes = plan_arena(
        [t for t in tensors if t not in slots and t.data is None] for tensors in owners
    )
    constants = Constants()

    def place(what: Any) -> Place:
        if isinstance(what, np.ndarray):
            return Place(CONSTANTS, constants.place(what))
        owner, offset = views.home(what)
        if owner.data is not None:
            return Place(CONSTANTS, constants.place(owner.data) + offset)
        if owner in slots:
            return Place(slots[owner], offset)
        return Place(ARENA, offsets[owner] + offset)

    def dispatch(step: int, launch: Launch) -> Dispatch:
        arguments = tuple(
            argument.handle if isinstance(argument, Value) else place(argument.handle)
            for argument in flatten(launch.kernel)[1]
        )
        alignments = tuple(math.gcd(a.offset, WIDEST) for a in arguments if isinstance(a, Place))
        function = GpuFunction(launch.kernel, launch.threads, choices[step].site.index, alignments)
        return Dispatch(flatten(function)[0], function, launch.groups, arguments, step)

    def host_call(node: Node) -> HostCall:
        inputs = [tensor for tensor in dict.fromkeys(node.inputs) if tensor.data is None]
        alone = Graph(inputs, [node.output], [node])
        return HostCall(alone, tuple(map(place, inputs)), place(node.output))

    return GpuProgram(
        tuple(tensor.spec for tensor in graph.inputs),
        tuple(tensor.spec for tensor in graph.outputs),
        Explanation(choice.step() for choice in choices),
        [host_call(item) if isinstance(item, Node) else dispatch(i, item) for i, item in work],
        constants,
        arena_bytes,
    )


def _tensors(item: Launch | Node) -> list[Tensor]:
    if isinstance(item, Node):
        return [*item.inputs, item.output]
    return [a.handle for a in flatten(item.kernel)[1] if isinstance(a.handle, Tensor)]
