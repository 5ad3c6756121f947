"""Choose a kernel for each node from a table of candidates, and fuse what follows into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from zeropoint.errors import UnsupportedError
from zeropoint.ir import Graph, Node, Tensor
from zeropoint.kernels.candidate import Candidate
from zeropoint.kernels.site import Site

from .explanation import Step
from .views import Views

L = TypeVar("L")


@dataclass(frozen=True)
class Choice(Generic[L]):
    site: Site[Any]
    candidate: Candidate[L]

    def plan(self) -> Sequence[L]:
        launches = self.candidate.plan(self.site)
        return launches if isinstance(launches, Sequence) else [launches]

    def step(self) -> Step:
        site = self.site
        nodes = tuple(name for node in (site.node, *site.fused) for name in node.op.names)
        techniques = (node.op.technique for node in site.fused if node.op.technique)
        reason = "; then ".join([self.candidate.reason, *techniques])
        reason = "; slower: ".join([reason, *sorted(site.caveats)])
        return Step(self.candidate.name, nodes, reason, site.result.name, site.result.spec)


def select(
    graph: Graph,
    views: Views,
    table: Sequence[Candidate[L]],
    make_site: Callable[[Node], Site[Any]],
) -> list[Choice[L]]:
    """The steps that compute the graph, in order. One error lists every node without a kernel."""
    readers, producers = graph.readers(), graph.producers()
    edges = {*graph.inputs, *graph.outputs}
    exposed = frozenset(t for t in (*graph.inputs, *producers) if views.home(t)[0] in edges)
    done: set[Node] = set()
    choices, missing = [], []

    def ready(tensor: Tensor) -> bool:
        node = producers.get(tensor)
        return node is None or node in done or (node in views.free and all(map(ready, node.inputs)))

    def follower(result: Tensor) -> Node | None:
        """The only reader of the result, if it needs nothing else that is still to come."""
        if len(readers[result]) != 1 or result in edges:
            return None
        (node,) = readers[result]
        return node if all(map(ready, node.inputs)) else None

    for node in graph.nodes:
        if node in done or node in views.free:
            continue
        done.add(node)
        if node.output.spec.size == 0:
            continue
        site = make_site(node)
        site.exposed = exposed
        chosen = next((c for c in table if isinstance(node.op, c.op) and c.when(site)), None)
        if chosen is None:
            inputs = ", ".join(str(tensor.spec) for tensor in node.inputs)
            missing.append(f"{node}: no kernel takes {inputs} to {node.output.spec}")
            continue
        while chosen.fuses and (after := follower(site.result)) and chosen.fuses(site, after):
            site.fused += (after,)
            done.add(after)
        choices.append(Choice(site, chosen))
    if missing:
        raise UnsupportedError(*missing)
    return choices
