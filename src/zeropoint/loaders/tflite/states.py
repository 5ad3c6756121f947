"""The values that a model keeps from one call to the next."""

from collections.abc import Hashable, Set
from dataclasses import dataclass, field

import numpy as np

from zeropoint.errors import InvalidValueError, UnsupportedError
from zeropoint.ir import Tensor
from zeropoint.quant import Array, Spec


@dataclass
class States:
    """Variables by any key. One that a call reads before writing it becomes a state."""

    #: The variables that no call writes, which are therefore constants.
    frozen: Set[Hashable] = frozenset()
    #: The present value of each variable that the call has touched.
    values: dict[Hashable, Tensor] = field(default_factory=dict)
    #: For each state, the graph's input and its value before the first call.
    entries: dict[Hashable, tuple[Tensor, Array]] = field(default_factory=dict)
    #: How often any variable has been written.
    writes: int = 0
    _initial: dict[Hashable, Tensor] = field(default_factory=dict)

    def read(self, key: Hashable, spec: Spec, name: str) -> Tensor:
        """A variable that the file does not initialise starts as real zeros of `spec`."""
        if key not in self.values:
            zeros = np.broadcast_to(spec.dtype.type(spec.zero_point), spec.shape)
            first = self._initial.get(key, Tensor(spec, name, zeros))
            self.values[key] = first if key in self.frozen else Tensor(first.spec, name)
            if key not in self.frozen:
                self.entries[key] = self.values[key], first.values
        return self.values[key]

    def write(self, key: Hashable, value: Tensor) -> None:
        if key in self.entries and value.spec != (before := self.entries[key][0].spec):
            raise InvalidValueError(f"it stores {value.spec} in a variable of {before}")
        self.values[key] = value
        self.writes += 1

    def settle(self) -> None:
        """Take what has been written so far as the values before the first call."""
        if any(value.data is None for value in self.values.values()):
            raise UnsupportedError("the variables' first values must be constants")
        self._initial |= self.values
        self.values = {}

    def unchanged(self) -> set[Hashable]:
        return {key for key, (entry, _) in self.entries.items() if self.values[key] is entry}
