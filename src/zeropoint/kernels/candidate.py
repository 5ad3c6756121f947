"""A candidate: one way to compute an operator, and when it applies."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, overload

from zeropoint.ir import Node, Op

from .site import Site

O = TypeVar("O", bound=Op)  # noqa: E741
O_co = TypeVar("O_co", bound=Op, covariant=True)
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


class _Decorator(Protocol[O_co]):
    """As one signature with a union, a plan of several launches would be ambiguous."""

    @overload
    def __call__(self, plan: Callable[[Site[O_co]], Sequence[L]], /) -> Candidate[L]: ...
    @overload
    def __call__(self, plan: Callable[[Site[O_co]], L | Sequence[L]], /) -> Candidate[L]: ...


def candidate(
    op: type[O],
    when: Callable[[Site[O]], bool] = lambda site: True,
    fuses: Callable[[Site[O], Node], bool] | None = None,
) -> _Decorator[O]:
    """Make a planning function a candidate. Its docstring's first line is the reason."""

    def wrap(plan: Callable[[Site[O]], Any]) -> Candidate[Any]:
        reason = (inspect.getdoc(plan) or "").partition("\n")[0].rstrip(".")
        return Candidate(plan.__name__, op, when, plan, reason, fuses)

    return wrap
