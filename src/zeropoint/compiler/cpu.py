"""Compile a graph into a program for the CPU: pure data, plus the kernels that it calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zeropoint.ir import Graph, Tensor
from zeropoint.kernels.candidate import Candidate
from zeropoint.kernels.cpu.launch import Launch
from zeropoint.kernels.cpu.table import CANDIDATES
from zeropoint.kernels.site import ALIGNMENT, MARGIN, Scratch, Site
from zeropoint.lang import CpuKernel, Value, flatten, round_up
from zeropoint.ops.elementwise import Elementwise
from zeropoint.passes.pipeline import optimise
from zeropoint.quant import Array, Spec
from zeropoint.target import Target

from .chains import Chain, Link, find_chains, trace
from .explanation import Explanation
from .footprint import footprints
from .memory import Constants, plan_arena
from .schedule import Rectangle, divide, useful_threads
from .selection import select
from .views import Views, find_views, separate_outputs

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
    threads: int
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
    graph = separate_outputs(optimise(graph, target.codes, specialised))
    views = find_views(graph)
    choices = select(graph, views, table, lambda node: Site(node, target, specialised))
    links = [Link(c.plan(), c.site.result, footprints(c.site)) for c in choices]
    sites = [choice.site for choice in choices]
    margin = round_up(max((site.margin for site in sites), default=MARGIN), ALIGNMENT)
    scratch_bytes = max((site.scratch_bytes for site in sites), default=0)
    cycles = sum(launch.cycles for link in links for launch in link.launches)
    threads = useful_threads(cycles, threads)
    chains = find_chains(links, views, {*graph.inputs, *graph.outputs}, threads, target)
    layout = _Layout(graph, views, links, chains, scratch_bytes)
    phases: list[Phase] = []
    for chain in chains:
        for phase in layout.banded(chain, threads) if chain.bands else layout.whole(chain, threads):
            if len(phase) == 1 and phases and len(phases[-1]) == 1:
                phases[-1][0] += phase[0]
            else:
                phases.append(phase)
    return CpuProgram(
        target,
        tuple(tensor.spec for tensor in graph.inputs),
        tuple(tensor.spec for tensor in graph.outputs),
        Explanation(choice.step() for choice in choices),
        layout.kernels,
        layout.words,
        phases,
        min(threads, max(map(len, phases), default=1)),
        layout.constants,
        layout.arena_bytes,
        layout.scratch_bytes,
        margin,
        len(sites) == 1 and _works_in_place(sites[0], graph),
        cycles,
    )


class _Layout:
    """Gives every tensor its place, and turns launches into calls with encoded arguments."""

    def __init__(
        self, graph: Graph, views: Views, links: list[Link], chains: list[Chain], scratch_bytes: int
    ) -> None:
        self.kernels: dict[str, CpuKernel] = {}
        self.words: list[int] = []
        self.constants = Constants()
        #: The kernels' own scratch comes first, then the bands of a chain's inner tensors.
        self.scratch_bytes = self._bands_start = scratch_bytes
        self._views, self._links = views, links
        self._flat = [[flatten(launch.kernel) for launch in link.launches] for link in links]
        edges = (*graph.inputs, *graph.outputs)
        self._places = {tensor: (FIRST_ARRAY + i, 0) for i, tensor in enumerate(edges)}
        kept = {*edges, *(tensor for chain in chains for tensor in self._inner(chain))}
        offsets, self.arena_bytes = plan_arena(
            [t for step in chain.steps for t in self._tensors(step) if t not in kept]
            for chain in chains
        )
        self._places |= {tensor: (ARENA, offset) for tensor, offset in offsets.items()}

    def _tensors(self, step: int) -> list[Tensor]:
        """The owners of the memory, constants aside, that a step reads or writes."""
        handles = (argument.handle for _, arguments in self._flat[step] for argument in arguments)
        owners = (self._views.home(handle)[0] for handle in handles if isinstance(handle, Tensor))
        return [owner for owner in owners if owner.data is None]

    def _inner(self, chain: Chain) -> set[Tensor]:
        return {self._views.home(self._links[step].result)[0] for step in chain.steps[:-1]}

    def whole(self, chain: Chain, threads: int) -> Iterator[Phase]:
        (step,) = chain.steps
        # No other thread reads the last step's result in this run.
        written = self._links[step].result.spec.nbytes * (step + 1 < len(self._links))
        for index, launch in enumerate(self._links[step].launches):
            key, words = self._encode(step, index)
            yield [[Call(key, words, part, step)] for part in divide(launch, threads, written)]

    def banded(self, chain: Chain, threads: int) -> Iterator[Phase]:
        links, inner = self._links[chain.steps.start : chain.steps.stop], self._inner(chain)
        bands = list(trace(links, chain.bands, self._views))
        # A band starts as far into a cache line as it would in the whole tensor.
        sizes = {t: max(b.needed[t][1] - b.needed[t][0] for b in bands) + ALIGNMENT for t in inner}
        offsets, size = plan_arena(
            ([t for t in self._tensors(step) if t in inner] for step in chain.steps),
            sizes.__getitem__,
        )
        self.scratch_bytes = max(self.scratch_bytes, self._bands_start + size)
        items: Phase = []
        for band in bands:
            for tensor, offset in offsets.items():
                skipped = band.needed[tensor][0] // ALIGNMENT * ALIGNMENT
                self._places[tensor] = SCRATCH, self._bands_start + offset - skipped
            items.append(
                [
                    Call(
                        *self._encode(step, 0), Rectangle(*rows, 0, link.launches[0].columns), step
                    )
                    for step, link, rows in zip(chain.steps, links, band.rows[::-1], strict=True)
                ]
            )
        yield items if threads > 1 else [[call for item in items for call in item]]

    def _encode(self, step: int, index: int) -> tuple[str, int]:
        """Record a launch's kernel and arguments, and return where they are."""
        (key, arguments), start = self._flat[step][index], len(self.words)
        self.kernels.setdefault(key, self._links[step].launches[index].kernel)
        for argument in arguments:
            place = argument.handle
            if isinstance(argument, Value):
                self.words.append(int.from_bytes(place.tobytes(), "little", signed=True))
            else:
                self.words += self._locate(place)
        return key, start

    def _locate(self, place: Tensor | Array | Scratch) -> tuple[int, int]:
        if isinstance(place, Scratch):
            return SCRATCH, place.offset
        if not isinstance(place, Tensor):
            return CONSTANTS, self.constants.place(place)
        owner, offset = self._views.home(place)
        base, start = self._places[owner] if owner.data is None else self._locate(owner.data)
        return base, start + offset


def _works_in_place(site: Site[Elementwise], graph: Graph) -> bool:
    """An elementwise step reads each element before it writes it, and never again.

    The inputs count too, since an operand may be a part of one that starts further on.
    """
    operands = [t for node in (site.node, *site.fused) for t in node.inputs if t.data is None]
    operands += graph.inputs
    size, width = site.result.spec.size, site.result.dtype.itemsize
    return isinstance(site.op, Elementwise) and all(
        (tensor.spec.size, tensor.dtype.itemsize) == (size, width) for tensor in operands
    )
