"""A traced function, ready to run on arrays of one description."""

from collections.abc import Callable, Sequence
from typing import Any

from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ir import Graph
from zeropoint.runtime.gpu.array import DeviceArray

from .array import QArray
from .devices import Options
from .tracing import as_operand, spec_of, stored, unpack

_new = object.__new__


class _Named:
    def __init__(self, names: list[Any]) -> None:
        self.names = names

    def __call__(self, results: list[Any]) -> dict[Any, Any]:
        return dict(zip(self.names, results, strict=True))


def _form_of(returned: Any) -> Callable[[list[Any]], Any] | None:
    """What packs results as these are packed; None for a lone array."""
    if isinstance(returned, dict):
        return _Named(list(returned))
    if isinstance(returned, tuple):
        return getattr(returned, "_make", tuple)
    return list if isinstance(returned, list) else None


class Plan:
    __slots__ = ("empty", "ends", "executable", "form", "input_keys", "only", "options", "try_run")

    def __init__(
        self, graph: Graph, returned: Any, options: Options, *, specialised: bool = True
    ) -> None:
        """`returned` is what the traced function gave. The results will take its form."""
        self.form = _form_of(returned)
        self.executable = options.prepare(graph, specialised=specialised)
        self.options = options
        self.try_run, self.empty = self.executable.try_run, self.executable.empty
        #: The meaning of each input's quantization, which the native entry cannot check.
        self.input_keys = [tensor.quant and tensor.quant.key for tensor in graph.inputs]
        #: A lone result's shape, type and quantization.
        first = graph.outputs[0]
        self.only = None if self.form else (first.shape, first.dtype, first.quant)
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
        return self.form(results) if self.form else results[0]

    def _targets(self, out: Any) -> list[Any]:
        given, wanted = unpack(out) if self.form else [out], self.executable.outputs
        if isinstance(self.form, _Named) and isinstance(out, dict):
            given = [out.get(name) for name in self.form.names]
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
