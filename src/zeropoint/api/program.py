"""Functions of operators, compiled as a whole."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from zeropoint.compiler.explanation import Explanation
from zeropoint.errors import Error, InvalidTypeError, InvalidValueError, UnsupportedError
from zeropoint.ir import Graph
from zeropoint.quant import CODE_TYPES, Spec

from .array import QArray
from .devices import Options
from .direct import check_arguments, naming
from .plan import Plan
from .tracing import Trace, Traced, as_operand, fingerprint, spec_of, stored

#: The most descriptions of its arguments that a program keeps compiled.
MAX_VERSIONS = 8
_ABSENT = object()


def compile(
    function: Callable[..., Any],
    *specs: Any,
    device: str = "cpu",
    target: str | None = None,
    threads: int | None = None,
) -> "Program":
    """Trace a function of operators, fuse them and generate their code.

    Give one `Spec` or example array for each argument. The function may return an array, or a
    tuple, list or dict of them. Arrays that it closes over are copied into the program.
    Other arguments are traced anew, which is an error once the function has changed.
    """
    with naming("compile"):
        if not callable(function):
            raise InvalidTypeError(f"function must be callable, got {function!r}")
        options, described = Options(device, target, threads), _describe(specs)
        check_arguments(function, *specs)
    return Program(function, described, options)


def validate(
    function: Callable[..., Any],
    *specs: Any,
    device: str = "cpu",
    target: str | None = None,
    threads: int | None = None,
) -> list[str]:
    """The reasons for which `compile` would fail on these arguments; none if it would succeed."""
    try:
        compile(function, *specs, device=device, target=target, threads=threads)
    except UnsupportedError as error:
        return list(error.reasons)
    except Error as error:
        return [str(error)]
    except Exception as error:
        return [f"the function raised {error!r}"]
    return []


def _describe(arguments: Sequence[Any]) -> tuple[Spec, ...]:
    specs = []
    for i, x in enumerate(arguments):
        if not hasattr(x, "dtype"):
            raise InvalidTypeError(f"argument {i} must be a zp.Spec or an array, got {x!r:.80}")
        spec = x if isinstance(x, Spec) else spec_of(as_operand(f"argument {i}", x))
        if spec.quant is not None and spec.dtype not in CODE_TYPES:
            raise InvalidTypeError(f"argument {i} must have 8- or 16-bit codes, got {spec}")
        specs.append(Spec(spec.shape, spec.dtype.newbyteorder("="), spec.quant))
    return tuple(specs)


def _trace(function: Callable[..., Any], specs: Sequence[Spec]) -> tuple[Graph, Any]:
    """The function's graph, and what it returned."""
    trace = Trace()
    returned = function(*map(trace.input, specs))
    return trace.finish(returned), returned


class Program:
    """A compiled function. Any number of threads may call it at once.

    Arguments of another shape, type or quantization make it specialise again.
    """

    __slots__ = ("__weakref__", "_function", "_latest", "_meaning", "_options", "_plans", "_specs")

    def __init__(
        self, function: Callable[..., Any], specs: tuple[Spec, ...], options: Options
    ) -> None:
        """Use `zp.compile`."""
        self._function, self._specs, self._options = function, specs, options
        graph, returned = _trace(function, specs)
        self._meaning = fingerprint(graph)
        self._latest = Plan(graph, returned, options)
        #: In the order of their last use.
        self._plans = {specs: self._latest}

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The arguments of the version that ran last."""
        return self._latest.executable.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self._latest.executable.outputs

    def __call__(self, a: Any = _ABSENT, b: Any = _ABSENT, /, *more: Any, out: Any = None) -> Any:
        """The function's results, in new arrays or else in `out`."""
        # The native entry checks shapes and types, which leaves only the quantization.
        # The usual cases are spelled out, since a loop would double the time of a small call.
        plan = self._latest
        if b is _ABSENT:
            if type(a) is QArray:
                if type(out) is QArray:
                    ends: tuple[Any, ...] = a.quant.key, out.quant.key
                    if plan.ends == ends and plan.try_run(a.codes, out.codes):
                        return out
                elif plan.ends == (a.quant.key, None) and plan.try_run(a.codes, out):
                    return out
            elif type(out) is QArray:
                if plan.ends == (None, out.quant.key) and plan.try_run(a, out.codes):
                    return out
            elif plan.ends == (None, None) and plan.try_run(a, out):
                return out
            arrays: tuple[Any, ...] = () if a is _ABSENT else (a,)
        else:
            if type(a) is type(b) is QArray is type(out) and not more:
                ends = a.quant.key, b.quant.key, out.quant.key
                if plan.ends == ends and plan.try_run(a.codes, b.codes, out.codes):
                    return out
            arrays = a, b, *more
        keys, plain = [], []
        for x in arrays:
            keys.append(x.quant.key if type(x) is QArray else None)
            plain.append(x.codes if type(x) is QArray else x)
        if keys == plan.input_keys and (result := plan.attempt(plain, out)) is not None:
            return result
        return self._call(arrays, out)

    def _call(self, arrays: Sequence[Any], out: Any) -> Any:
        if out is None and any(isinstance(x, Traced) for x in arrays):
            self._check_unchanged()
            return self._function(*arrays)
        with naming("program"):
            operands = [as_operand(f"argument {i}", x) for i, x in enumerate(arrays)]
        plan = self._latest
        described = [(x.shape, x.dtype, getattr(x, "quant", None)) for x in operands]
        if described != [(spec.shape, spec.dtype, spec.quant) for spec in plan.executable.inputs]:
            plan = self._latest = self._plan(_describe(operands))
        with naming("program"):
            return plan.run(list(map(stored, operands)), out)

    def explain(self, *specs: Any) -> Explanation:
        """The steps of a call, for these arguments or else for those of the last call."""
        return (self._plan(_describe(specs)) if specs else self._latest).executable.steps

    def _plan(self, specs: tuple[Spec, ...]) -> Plan:
        """Threads that race here may compile twice, but a lock could be held across a fork."""
        if len(specs) != len(self._specs):
            raise InvalidTypeError(f"program: takes {len(self._specs)} array(s), got {len(specs)}")
        plan = self._plans.pop(specs, None)
        if plan is None:
            graph, returned = _trace(self._function, specs)
            if fingerprint(graph) != self._meaning:
                self._check_unchanged()
            plan = Plan(graph, returned, self._options)
        self._plans[specs] = plan
        for oldest in list(self._plans)[:-MAX_VERSIONS]:
            self._plans.pop(oldest, None)
        return plan

    def _check_unchanged(self) -> None:
        """Python reads a closure's variables late, but all versions must be one program."""
        if fingerprint(_trace(self._function, self._specs)[0]) != self._meaning:
            raise InvalidValueError(
                "program: an array or variable that the function uses has changed since "
                "zp.compile, so it cannot be traced again for other arguments or for pickling; "
                "compile it anew, or bind copies to it with functools.partial"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code does not travel: it is generated for the machine that unpickles."""
        import cloudpickle  # Unlike pickle, it takes lambdas and closures.

        self._check_unchanged()
        return _restore, (cloudpickle.dumps(self._function), self._specs, self._options)

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<zeropoint.Program {name}: {inputs} -> {outputs}>"


def _restore(function: bytes, specs: tuple[Spec, ...], options: Options) -> Program:
    return Program(pickle.loads(function), specs, options)
