"""A candidate: one way to compute an operator, and when it applies."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from zeropoint.ir import Node, Op

from .site import Site

O = TypeVar("O", bound=Op)  # noqa: E741
L = TypeVar("L")


@dataclass(frozen=True)
class Candidate(Generic[L]):
    """`plan` turns a site into launches, of the device's own type `L`, which run in order."""

    name: str
    op: type[Op]
    when: Callable[[Site[Any]], bool]
    plan: Callable[[Site[Any]], L | Sequence[L]]
    #: Why this kernel suits the node, as `explain()` shows it.
    reason: str
    #: Says whether the kernel can also apply an elementwise node to the given tensor.
    fuses: Callable[[Site[Any], Node], bool] | None


def candidate(
    op: type[O],
    when: Callable[[Site[O]], bool] = lambda site: True,
    fuses: Callable[[Site[O], Node], bool] | None = None,
) -> Callable[[Callable[[Site[O]], L | Sequence[L]]], Candidate[L]]:
    """Make a planning function a candidate. Its docstring's first line is the reason."""

    def wrap(plan: Callable[[Site[O]], L | Sequence[L]]) -> Candidate[L]:
        reason = (inspect.getdoc(plan) or "").partition("\n")[0].rstrip(".")
        return Candidate(plan.__name__, op, when, plan, reason, fuses)

    return wrap
