"""Let a function on stand-ins serve both tracing and direct calls on arrays.

A direct call traces the function once for each description of its arguments, and keeps the plan.
Plans are not specialised, so a new scale or size reuses the machine code of an earlier one.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, repeat
from typing import Any, TypeVar, cast

import numpy as np
from numpy import ndarray

from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.quant import Quantization
from zeropoint.runtime.gpu.array import DeviceArray

from . import devices
from .array import QArray
from .devices import Options, device_of, to_device
from .plan import Plan
from .tracing import Operand, Trace, Traced, as_operand, spec_of, stored

F = TypeVar("F", bound=Callable[..., Any])

#: The oldest plans go when there are more than this many, or they hold more than these bytes.
MAX_PLANS, MAX_BYTES = 2048, 256 << 20
#: A plan below this many bytes does not count, so that a large one cannot push it out.
_LIGHT = 16 << 10
#: Their two zeros are equal but give different results, so a key holds a zero as text.
_FLOATS = frozenset((float, np.float16, np.float32, np.float64))


class _Store:
    """Threads that race here may plan twice, but a lock could be held across a fork."""

    def __init__(self) -> None:
        #: A plan; or, where one depends on the values of some operands, their positions.
        self.entries: dict[Hashable, Any] = {}
        self._heavy: dict[Hashable, float] = {}

    def put(self, key: Hashable, entry: Any, size: float = 0) -> None:
        self.entries[key] = entry
        if size >= _LIGHT:
            self._heavy[key] = size
            while len(self._heavy) > 1 and sum(self._heavy.copy().values()) > MAX_BYTES:
                self._drop(list(self._heavy)[:1])
        if len(self.entries) > MAX_PLANS:
            self._drop(list(self.entries)[: MAX_PLANS // 4])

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


class _Guarded:
    """A plan that holds the values of some operands, such as weights, while those last."""

    def __init__(self, plan: Plan, contents: dict[int, _Contents]) -> None:
        self.plan, self.contents = plan, contents

    def attempt(self, arrays: list[Any], out: Any) -> Any:
        for i, contents in self.contents.items():
            # This compares an array of the same size without copying it.
            if not contents.data.startswith(np.ascontiguousarray(arrays[i]).data):
                return None
        return self.plan.attempt([x for i, x in enumerate(arrays) if i not in self.contents], out)


def _bytes_in(key: Any) -> int:
    """About what a key keeps alive: it may hold weights, indices or the results for a table."""
    if isinstance(key, tuple):
        return sum(map(_bytes_in, key))
    return len(key) if isinstance(key, bytes) else len(key.data) if type(key) is _Contents else 8


def _held(plan: Plan, key: Hashable) -> float:
    """The bytes that a plan and its key keep."""
    own, given = sum(plan.executable.memory().values()), _bytes_in(key)
    if own == math.inf:
        # A GPU does not tell. It has the tensors between the steps, and the operands packed.
        own = sum(step.spec.nbytes for step in plan.executable.steps[:-1]) + 2 * given
    return own + given


def _tupled(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_tupled(item) if type(item) is list else item for item in items])


def _hashable(value: Any) -> Any:
    """An argument's value in a form that later changes to the argument cannot touch."""
    if isinstance(value, list | tuple):
        return type(value), *map(_hashable, value)
    if isinstance(value, slice):
        return slice, *map(_hashable, (value.start, value.stop, value.step))
    if isinstance(value, ndarray):
        return value.shape, value.dtype, value.tobytes()
    if type(value) in _FLOATS:
        return type(value), value or str(value)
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


def check_arguments(function: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Raise what the call would for missing or unknown arguments, as an error of our own."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        problem = str(error).replace(":", "")
        raise InvalidTypeError(
            f"{problem} for the parameters ({', '.join(signature.parameters)})"
        ) from None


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

    def __call__(self, args: Any, options: Any, out: Any, quick: Hashable, seen: int) -> Any:
        """The result. The plan is also stored under `quick`, a key that describes `seen` arrays."""
        found: list[Operand] = []

        def describe(name: str, x: Any) -> Hashable:
            found.append(x := as_operand(name, x))
            return x.shape, x.dtype, getattr(x, "quant", None)

        described, named = self._convert(args, options, describe, _hashable)
        traces = [x.trace for x in found if isinstance(x, Traced)]
        if traces:
            if out is not None:
                raise InvalidValueError("out has no use in a compiled function; return the result")
            return self._trace(args, options, map(traces[0].adopt, found))

        outs = out if isinstance(out, tuple | list) else [out]
        device = device_of(*map(stored, found), *(map(stored, outs)))
        key: tuple[Any, ...] = (self, device, devices._default_threads, *described, *named.items())
        plan, contents = _store.entries.get(key), {}
        if isinstance(plan, list):
            contents = {i: _Contents(found[i]) for i in plan}
            plan = _store.entries.get((*key, *contents.values()))
        if plan is None:
            plan, contents = self._plan(args, options, found, device, key)
        if quick is not None and seen == len(found) and (device == "cpu" or not contents):
            held = _held(plan, (quick, *contents.values()))
            _store.put(quick, _Guarded(plan, contents) if contents else plan, held)
        return plan.run([stored(x) for i, x in enumerate(found) if i not in contents], out)

    def _trace(self, args: Any, options: Any, stand_ins: Iterator[Traced]) -> Any:
        args, options = self._convert(args, options, lambda name, x: next(stand_ins))
        try:
            return self.function(*args, **options)
        except TypeError:
            check_arguments(self.function, *args, **options)
            raise

    def _plan(
        self, args: Any, options: Any, found: list[Operand], device: str, key: tuple[Any, ...]
    ) -> tuple[Plan, dict[int, _Contents]]:
        trace = Trace()
        inputs = [trace.input(spec_of(x)) for x in found]
        trace.arrays = dict(zip(trace.graph.inputs, found, strict=True))
        returned = self._trace(args, options, iter(inputs))
        plan = Plan(trace.finish(returned), returned, Options(device), specialised=False)
        contents = {i: _Contents(found[i]) for i, t in enumerate(trace.arrays) if t in trace.frozen}
        if contents:
            _store.put(key, list(contents))
        key += tuple(contents.values())
        _store.put(key, plan, _held(plan, key))
        return plan, contents


def operator(*operands: str) -> Callable[[F], F]:
    """Make an operator of a function whose named parameters, which come first, are `Traced`.

    `"name?"` may also be a Python number, and `"*name"` is a list. The function declares `out`
    but never sees it.
    """

    def decorate(function: F) -> F:
        thorough, count, plans = _Operator(function, operands), len(operands), _store.entries
        names, takes_list = [name.strip("*?") for name in operands], operands[0].startswith("*")

        # The quick way: a key that takes no checks to build, and one native call.
        @functools.wraps(function)
        def call(*args: Any, out: Any = None, **options: Any) -> Any:
            while len(args) < count and names[len(args)] in options:
                args += (options.pop(names[len(args)]),)
            listed = takes_list and args and type(args[0]) in (list, tuple)
            parts: list[Any] = [call, devices._default_threads, listed]
            arrays: list[Any] = []
            for x in args[0] if listed else args[:count]:
                if type(x) is QArray:
                    parts.append(x.quant.key)
                    x = x.codes
                if type(x) is ndarray:
                    parts += x.shape, x.dtype
                    arrays.append(x)
                elif type(x) is DeviceArray:
                    parts += x.shape, x.dtype, x.gpu
                    arrays.append(x)
                else:
                    parts += type(x), (x or str(x)) if type(x) in _FLOATS else x
            parts += options
            for x in (*args[count:], *options.values()):
                kind = type(x)
                if kind is Quantization:
                    x = x.key
                elif kind is list:
                    x = _tupled(x)
                elif kind in _FLOATS:
                    x = x or str(x)
                parts += kind, x
            key: Hashable = tuple(parts)
            try:
                plan = plans.get(key)
            except TypeError:
                plan = key = None
            if plan is not None and (result := plan.attempt(arrays, out)) is not None:
                return result
            with naming(thorough.name):
                return thorough(args, options, out, key, len(arrays))

        return cast(F, call)

    return decorate
