"""Let a function on stand-ins serve both tracing and direct calls on arrays.

A direct call traces the function once for each description of its arguments, and keeps the plan.
Plans are not specialised, so a new scale or size reuses the machine code of an earlier one.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, repeat
from typing import Any, TypeVar, cast

import numpy as np
from numpy import ndarray

from zeropoint.errors import InvalidTypeError, InvalidValueError

from . import devices
from .array import QArray
from .devices import Options, device_of, to_device
from .plan import Plan
from .tracing import Operand, Trace, Traced, as_operand, spec_of, stored

F = TypeVar("F", bound=Callable[..., Any])

#: The oldest plans go when there are more than this many, or they hold more than these bytes.
MAX_PLANS, MAX_BYTES = 2048, 256 << 20


class _Store:
    """Threads that race here may plan twice, but a lock could be held across a fork."""

    def __init__(self) -> None:
        #: A plan; or, where one depends on the values of some operands, their positions.
        self.entries: dict[Hashable, Any] = {}
        self._heavy: dict[Hashable, int] = {}

    def put(self, key: Hashable, entry: Plan | list[int], size: int = 0) -> None:
        self.entries[key] = entry
        if size:
            self._heavy[key] = size
        if len(self.entries) > MAX_PLANS:
            self._drop(list(self.entries)[: MAX_PLANS // 4])
        while size and len(self._heavy) > 1 and sum(self._heavy.copy().values()) > MAX_BYTES:
            self._drop(list(self._heavy)[:1])

    def _drop(self, keys: list[Hashable]) -> None:
        for key in keys:
            self.entries.pop(key, None)
            self._heavy.pop(key, None)


_store = _Store()


class _Contents:
    """An array's bytes as a key. Comparing them all is much quicker than hashing them all."""

    def __init__(self, x: Operand) -> None:
        self.data: bytes = to_device(stored(x), "cpu").tobytes()

    def __hash__(self) -> int:
        return hash(self.data[:: 1 + len(self.data) // 61])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and self.data == other.data


def _hashable(value: Any) -> Any:
    """An argument's value in a form that later changes to the argument cannot touch."""
    if isinstance(value, list | tuple):
        return type(value), *map(_hashable, value)
    if isinstance(value, slice):
        return slice, *map(_hashable, (value.start, value.stop, value.step))
    if isinstance(value, ndarray):
        return value.shape, value.dtype, value.tobytes()
    return (type(value), value) if isinstance(value, Hashable) else object()


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Make the complaints about arguments start with the operator's name."""
    try:
        yield
    except (InvalidValueError, InvalidTypeError) as error:
        if not str(error).startswith(f"{name}:"):
            error.args = (f"{name}: {error}",)
        raise


class _Operator:
    """The thorough way to call an operator function."""

    def __init__(self, function: Callable[..., Any], operands: tuple[str, ...]) -> None:
        self.function, self.operands = function, operands
        self.name = function.__name__.lstrip("_")
        self.parameters = inspect.signature(function).parameters

    def _is_optional(self, name: str) -> bool:
        return self.parameters[name].default is None

    def _convert(
        self, args: Any, options: Any, convert: Callable[[str, Any], Any], other: Any = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `convert` applied to each array and `other` to the rest."""

        def visit(name: str, value: Any) -> Any:
            if f"*{name}" in self.operands:
                if not isinstance(value, list | tuple):
                    raise InvalidTypeError(f"{name} must be a list of arrays, got {value!r:.80}")
                return tuple(convert(name, item) for item in value)
            absent = value is None and name in self.operands and self._is_optional(name)
            number = f"{name}?" in self.operands and isinstance(value, int | float | np.number)
            if (name in self.operands or f"{name}?" in self.operands) and not (absent or number):
                return convert(name, value)
            return other(value) if other else value

        names = chain(self.parameters, repeat(""))
        return list(map(visit, names, args)), {n: visit(n, v) for n, v in options.items()}

    def __call__(self, args: Any, options: Any, out: Any) -> tuple[Any, Plan | None]:
        """The result, and the plan if it serves every call with this description."""
        found: list[Operand] = []

        def describe(name: str, x: Any) -> Hashable:
            found.append(x := as_operand(name, x))
            return x.shape, x.dtype, getattr(x, "quant", None)

        described, named = self._convert(args, options, describe, _hashable)
        traces = [x.trace for x in found if isinstance(x, Traced)]
        if traces:
            if out is not None:
                raise InvalidValueError("out has no use in a compiled function; return the result")
            return self._trace(args, options, map(traces[0].adopt, found)), None

        outs = out if isinstance(out, tuple | list) else [out]
        device = device_of(*map(stored, found), *(map(stored, outs)))
        key: tuple[Any, ...] = (self, device, devices._default_threads, *described, *named.items())
        plan, frozen = _store.entries.get(key), []
        if isinstance(plan, list):
            frozen = plan
            plan = _store.entries.get((*key, *(_Contents(found[i]) for i in frozen)))
        if plan is None:
            plan, frozen = self._plan(args, options, found, device, key)
        result = plan.run([stored(x) for i, x in enumerate(found) if i not in frozen], out)
        # A plan of several steps has working memory, which only the first key accounts for.
        lasting = device == "cpu" and not frozen and len(plan.executable.steps) <= 1
        return result, plan if lasting else None

    def _trace(self, args: Any, options: Any, stand_ins: Iterator[Traced]) -> Any:
        args, options = self._convert(args, options, lambda name, x: next(stand_ins))
        return self.function(*args, **options)

    def _plan(
        self, args: Any, options: Any, found: list[Operand], device: str, key: tuple[Any, ...]
    ) -> tuple[Plan, list[int]]:
        trace = Trace()
        inputs = [trace.input(spec_of(x)) for x in found]
        trace.arrays = dict(zip(trace.graph.inputs, found, strict=True))
        returned = self._trace(args, options, iter(inputs))
        plan = Plan(trace, returned, Options(device), specialised=False)
        frozen = [i for i, x in enumerate(inputs) if x.tensor in trace.frozen]
        size = sum(step.spec.nbytes for step in plan.executable.steps[:-1])
        if frozen:
            _store.put(key, frozen)
            key = (*key, *(_Contents(found[i]) for i in frozen))
            size += 3 * sum(inputs[i].spec.nbytes for i in frozen)
        _store.put(key, plan, size)
        return plan, frozen


def operator(*operands: str) -> Callable[[F], F]:
    """Make an operator of a function whose named parameters, which come first, are `Traced`.

    `"name?"` may also be a Python number, and `"*name"` is a list. The function declares `out`
    but never sees it.
    """

    def decorate(function: F) -> F:
        thorough, count, plans = _Operator(function, operands), len(operands), _store.entries

        @functools.wraps(function)
        def call(*args: Any, out: Any = None, **options: Any) -> Any:
            parts, arrays = [call, devices._default_threads, args[count:], *options.items()], []
            for x in args[:count]:
                if type(x) is QArray:
                    parts.append(x.quant.key)
                    x = x.codes
                if type(x) is ndarray:
                    parts += x.shape, x.dtype
                    arrays.append(x)
                else:
                    parts += type(x), x
            key: Hashable = tuple(parts)
            try:
                plan = plans.get(key)
            except TypeError:
                plan = key = None
            if plan is not None and (result := plan.attempt(arrays, out)) is not None:
                return result
            with naming(thorough.name):
                result, plan = thorough(args, options, out)
            if key is not None and plan is not None and len(plan.input_keys) == len(arrays):
                _store.put(key, plan)
            return result

        return cast(F, call)

    return decorate
