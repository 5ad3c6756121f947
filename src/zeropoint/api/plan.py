"""A traced function, ready to run on arrays of one description."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.runtime.gpu.array import DeviceArray

from .array import Operable, QArray
from .devices import Options
from .tracing import Trace, as_operand, spec_of, stored

_new = object.__new__


class Plan:
    __slots__ = (
        "container",
        "empty",
        "ends",
        "executable",
        "input_keys",
        "names",
        "only",
        "options",
        "try_run",
    )

    def __init__(
        self, trace: Trace, returned: Any, options: Options, *, specialised: bool = True
    ) -> None:
        """`returned` is what the traced function gave: an array, or a tuple, list or dict."""
        #: The type that holds several results, and for a dict their names.
        self.container = next((t for t in (tuple, list, dict) if isinstance(returned, t)), None)
        self.names = list(returned) if self.container is dict else []
        results = self._unpack(returned)
        if not results or not all(isinstance(x, Operable | ndarray) for x in results):
            raise InvalidTypeError(
                "the function must return an array, or a tuple, list or dict of arrays, "
                f"got {returned!r:.200}"
            )
        graph = trace.graph.computing(trace.adopt(x).tensor for x in results)
        graph.inputs = [tensor for tensor in graph.inputs if tensor not in trace.frozen]
        self.executable = options.prepare(graph, specialised=specialised)
        self.options = options
        self.try_run, self.empty = self.executable.try_run, self.executable.empty
        #: The meaning of each input's quantization, which the native entry cannot check.
        self.input_keys = [tensor.quant and tensor.quant.key for tensor in graph.inputs]
        #: A lone result's shape, type and quantization.
        first = graph.outputs[0]
        self.only = None if self.container else (first.shape, first.dtype, first.quant)
        #: The input keys, followed by that of a lone result.
        self.ends = self.only and (*self.input_keys, first.quant and first.quant.key)

    def attempt(self, arrays: Sequence[Any], out: Any) -> Any:
        """The quick way for one result and contiguous arrays. Anything unusual gives None."""
        if self.only is None:
            return None
        shape, dtype, quant = self.only
        if quant is None:
            result = self.empty(shape, dtype) if out is None else out
            return result if self.try_run(*arrays, result) else None
        if out is None:
            out = _new(QArray)
            out.codes, out.quant = self.empty(shape, dtype), quant
        elif type(out) is not QArray or out.quant.key != quant.key:
            return None
        return out if self.try_run(*arrays, out.codes) else None

    def run(self, arrays: Sequence[Any], out: Any) -> Any:
        """The results for plain arrays that match the inputs' description."""
        targets = [] if out is None else self._targets(out)
        self.options.check_arrays([*arrays, *targets])
        if out is not None:
            if not self.try_run(*arrays, *targets):
                self.executable.run(arrays, targets)
            return out
        results: list[Any] = [
            array if spec.quant is None else QArray(array, spec.quant)
            for array, spec in zip(self.executable(*arrays), self.executable.outputs, strict=True)
        ]
        if self.container is dict:
            return dict(zip(self.names, results, strict=True))
        return self.container(results) if self.container else results[0]

    def _unpack(self, results: Any) -> list[Any]:
        if self.container is dict and isinstance(results, dict):
            return [results.get(name) for name in self.names]
        return list(results) if self.container and isinstance(results, tuple | list) else [results]

    def _targets(self, out: Any) -> list[Any]:
        given, wanted = self._unpack(out), self.executable.outputs
        if len(given) != len(wanted):
            raise InvalidValueError(f"out must hold {len(wanted)} arrays, got {len(given)}")
        targets = []
        for array, spec in zip(given, wanted, strict=True):
            if not hasattr(array, "__dlpack__"):
                raise InvalidTypeError(f"out must be an array of {spec}, got {array!r:.80}")
            target = as_operand("out", array)
            found, target = spec_of(target), stored(target)
            if found != spec or not getattr(array.dtype, "isnative", True):
                shown = found if found != spec else array.dtype
                raise InvalidValueError(f"out is {shown}, but the result is {spec}")
            if not isinstance(target, DeviceArray) and not target.flags.writeable:
                raise InvalidValueError(f"out={found} is read-only")
            targets.append(target)
        return targets
