"""Compile a graph into a program for the CPU: pure data, plus the kernels that it calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.ir import Graph, Tensor
from zeropoint.kernels.candidate import Candidate
from zeropoint.kernels.cpu.launch import Launch
from zeropoint.kernels.cpu.table import CANDIDATES
from zeropoint.kernels.site import ALIGNMENT, MARGIN, Scratch, Site
from zeropoint.lang import CpuKernel, Pointer, Value, flatten, round_up
from zeropoint.ops.elementwise import Elementwise
from zeropoint.passes.pipeline import optimise
from zeropoint.quant import Spec
from zeropoint.target import Target

from .explanation import Explanation
from .memory import Constants, plan_arena
from .schedule import Rectangle, divide
from .selection import select
from .views import find_views, separate_outputs

#: A kernel finds all memory through a table of base addresses: these, then inputs and outputs.
CONSTANTS, ARENA, SCRATCH, FIRST_ARRAY = range(4)


class Call(NamedTuple):
    #: The kernel's key in `CpuProgram.kernels`.
    kernel: str
    #: The index of its first argument in `CpuProgram.words`.
    words: int
    rectangle: Rectangle
    #: The index of the step that the call belongs to.
    step: int


#: Lists of calls that different threads may make at once. All end before the next phase starts.
Phase = list[list[Call]]


@dataclass(frozen=True)
class CpuProgram:
    target: Target
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    steps: Explanation
    kernels: dict[str, CpuKernel]
    words: list[int]
    phases: list[Phase]
    constants: Constants
    arena_bytes: int
    scratch_bytes: int
    #: Readable bytes that the constants, the arena and each scratch need before and after them.
    margin: int
    #: Whether an output may be the very memory of an input.
    in_place: bool
    cycles: float


def compile_for_cpu(
    graph: Graph,
    target: Target,
    threads: int,
    *,
    specialised: bool = True,
    table: Sequence[Candidate[Launch]] = CANDIDATES,
) -> CpuProgram:
    preferred = target.dot.activation if target.dot.activation.itemsize == 1 else None
    graph = separate_outputs(optimise(graph, preferred, specialised))
    views = find_views(graph)
    choices = select(graph, views, table, lambda node: Site(node, target, specialised))
    plans = [[(launch, *flatten(launch.kernel)) for launch in c.plan()] for c in choices]

    slots = {t: FIRST_ARRAY + i for i, t in enumerate((*graph.inputs, *graph.outputs))}
    used = (
        [views.home(a.handle)[0] for *_, args in plan for a in args if isinstance(a.handle, Tensor)]
        for plan in plans
    )
    offsets, arena_bytes = plan_arena(
        [t for t in tensors if t not in slots and t.data is None] for tensors in used
    )
    constants = Constants()

    def encode(argument: Value | Pointer) -> tuple[int, ...]:
        place = argument.handle
        if isinstance(argument, Value):
            return (int.from_bytes(place.tobytes(), "little", signed=True),)
        if isinstance(place, Scratch):
            return SCRATCH, place.offset
        if isinstance(place, np.ndarray):
            return CONSTANTS, constants.place(place)
        owner, offset = views.home(place)
        if owner.data is not None:
            return CONSTANTS, constants.place(owner.data) + offset
        return (slots[owner], offset) if owner in slots else (ARENA, offsets[owner] + offset)

    kernels: dict[str, CpuKernel] = {}
    words: list[int] = []
    phases: list[Phase] = []
    for step, plan in enumerate(plans):
        for launch, key, arguments in plan:
            kernels.setdefault(key, launch.kernel)
            phase = [[Call(key, len(words), part, step)] for part in divide(launch, threads)]
            words += [word for argument in arguments for word in encode(argument)]
            if len(phase) == 1 and phases and len(phases[-1]) == 1:
                phases[-1][0] += phase[0]
            else:
                phases.append(phase)

    sites = [choice.site for choice in choices]
    return CpuProgram(
        target,
        tuple(tensor.spec for tensor in graph.inputs),
        tuple(tensor.spec for tensor in graph.outputs),
        Explanation(choice.step() for choice in choices),
        kernels,
        words,
        phases,
        constants,
        arena_bytes,
        max((site.scratch_bytes for site in sites), default=0),
        round_up(max((site.margin for site in sites), default=MARGIN), ALIGNMENT),
        len(sites) == 1 and _works_in_place(sites[0]),
        sum(launch.cycles for plan in plans for launch, *_ in plan),
    )


def _works_in_place(site: Site[Elementwise]) -> bool:
    """An elementwise step reads each element before it writes it, and never again."""
    operands = (t for node in (site.node, *site.fused) for t in node.inputs if t.data is None)
    size, width = site.result.spec.size, site.result.dtype.itemsize
    return isinstance(site.op, Elementwise) and all(
        (tensor.spec.size, tensor.dtype.itemsize) == (size, width) for tensor in operands
    )
