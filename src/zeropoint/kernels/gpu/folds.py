"""Ways to fold many elements into one result, shared by pooling and reductions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from zeropoint.arith.rescale import Encoder
from zeropoint.kernels.site import Site
from zeropoint.lang import Builder, Value, f32, i32, i64, u8
from zeropoint.ops.reduce import averaging, same_encoding
from zeropoint.quant import DType, Rescaling, Spec, code_range

State = list[Value]


def element_type(spec: Spec) -> DType:
    """Truth values are bytes to a kernel."""
    return u8 if spec.dtype.kind == "b" else spec.dtype


@dataclass(frozen=True)
class Scaling:
    """Multiplies float32 sums and encodes them. The multiplier may come from elsewhere."""

    multiplier: Value
    encode: Encoder
    #: Whether a NaN may arrive, which as a code is real zero.
    guards: bool

    @classmethod
    def of(cls, site: Site[Any], rescaling: Rescaling, bound: float = np.inf) -> "Scaling":
        """`bound` limits the magnitude of the sums."""
        multiplier, out = float(rescaling.multiplier.max()), rescaling.out
        guards = site.inputs[0].dtype.kind == "f" and out.dtype.kind != "f"
        encode = Encoder.of(out, site, np.inf if guards else bound * multiplier)
        return cls(site.scalar(multiplier, f32), encode, guards)

    def __call__(self, k: Builder, sums: Value, multiplier: Value | None = None) -> Value:
        steps = sums.cast(f32) * (self.multiplier if multiplier is None else multiplier)
        return self.encode(k, k.select(steps.eq(steps), steps, 0) if self.guards else steps)


@dataclass(frozen=True)
class Recoding:
    """The kernel side of `ops.reduce.recode`."""

    zero_point: Value | int
    scaling: Scaling

    @classmethod
    def of(cls, site: Site[Any]) -> "Recoding | None":
        x, out = site.inputs[0].spec, site.output.spec
        if same_encoding(x, out):
            return None
        return cls(site.offset(x.zero_point, i32), Scaling.of(site, averaging(x, out)))

    def __call__(self, k: Builder, x: Value) -> Value:
        narrow = x.dtype.kind != "f" and x.dtype.itemsize < 4
        return self.scaling(k, x.cast(i32) - self.zero_point if narrow else x)


class Fold(ABC):
    """Keeps a state for each lane. States merge in any order, unless the fold is `ordered`."""

    ordered: ClassVar[bool] = False
    dtype: DType

    def types(self, index: DType) -> list[DType]:
        """The types of the state's members."""
        return [self.dtype]

    @abstractmethod
    def start(self, k: Builder, lanes: int) -> State: ...

    @abstractmethod
    def add(self, k: Builder, state: State, x: Value, index: Value) -> State:
        """Take in one element for each lane. `index` says which one of the fold's it is."""

    @abstractmethod
    def merge(self, k: Builder, a: State, b: State) -> State: ...

    def collapse(self, k: Builder, x: Value, index: Value) -> State:
        """The state of one lane that has taken in all lanes of `x`, a power of two of them."""
        state = self.add(k, self.start(k, x.lanes), x, index + k.iota(x.lanes, k.index))
        while (half := state[0].lanes // 2) > 0:
            state = self.merge(k, [v[:half] for v in state], [v[half:] for v in state])
        return state


@dataclass(frozen=True)
class Sum(Fold):
    """Of raw elements, or of the squares of centred ones."""

    dtype: DType
    #: For squares, the zero point.
    centre: Value | int | None = None

    @classmethod
    def of(cls, site: Site[Any], count: int, *, squares: bool = False) -> "Sum":
        x = site.inputs[0].spec
        if x.dtype.kind in "fc":
            return cls(f32, 0 if squares else None)
        fits = count * 256 ** (x.dtype.itemsize * (1 + squares)) <= 2**31
        dtype = i32 if fits and x.quant is not None else i64
        return cls(dtype, site.offset(x.zero_point, dtype) if squares else None)

    def start(self, k: Builder, lanes: int) -> State:
        return [k.value(0, self.dtype, lanes)]

    def _takes_words(self, x: Value) -> bool:
        return self.centre is None and x.dtype.itemsize == 1 and x.lanes % 4 == 0

    def add(self, k: Builder, state: State, x: Value, index: Value) -> State:
        if self._takes_words(x) and self.dtype == i32:
            # One dot product picks a byte out of its word, widens it and adds it.
            words = k.concat([word for word in x.split(4) for _ in range(4)])
            return [k.dot(state[0], words, k.constant(np.eye(4), u8).repeat(words.lanes))]
        terms = x.cast(self.dtype)
        if self.centre is not None:
            terms = (terms - self.centre) * (terms - self.centre)
        return [state[0] + terms]

    def merge(self, k: Builder, a: State, b: State) -> State:
        return [a[0] + b[0]]

    def collapse(self, k: Builder, x: Value, index: Value) -> State:
        if self._takes_words(x):
            return [k.dot(k.value(0, i32), x, k.value(1, u8, x.lanes)).cast(self.dtype)]
        return super().collapse(k, x, index)


def worst(op: str, dtype: DType) -> float:
    """The element that never wins a "min" or a "max"."""
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else code_range(dtype)
    return lowest if op == "max" else highest


@dataclass(frozen=True)
class Extreme(Fold):
    """NaN wins."""

    op: str
    dtype: DType

    def start(self, k: Builder, lanes: int) -> State:
        return [k.value(worst(self.op, self.dtype), self.dtype, lanes)]

    def add(self, k: Builder, state: State, x: Value, index: Value) -> State:
        return self.merge(k, state, [x])

    def merge(self, k: Builder, a: State, b: State) -> State:
        best = k.binary(self.op, a[0], b[0])
        return [k.select(a[0].ne(a[0]), a[0], best) if self.dtype.kind == "f" else best]


@dataclass(frozen=True)
class Leader(Fold):
    """The extreme element and its index: the first of equals, or the `last`. NaN wins."""

    op: str
    dtype: DType
    last: bool = False

    def types(self, index: DType) -> list[DType]:
        return [i32 if self.dtype.kind == "f" or self.dtype.itemsize < 4 else self.dtype, index]

    def _key(self, k: Builder, x: Value) -> Value:
        """Integers in the order of the elements, a NaN at the winning end."""
        if x.dtype.kind != "f":
            return x.cast(i32) if x.dtype.itemsize < 4 else x
        bits = x.cast(f32).view(i32)
        magnitude = bits & 2**31 - 1
        nan = 2**31 - 1 if self.op == "max" else -(2**31)
        return k.select(magnitude > 0x7F800000, nan, k.select(bits < 0, -magnitude, magnitude))

    def start(self, k: Builder, lanes: int) -> State:
        key = self._key(k, k.value(worst(self.op, self.dtype), self.dtype, lanes))
        return [key, k.value(worst("max" if self.last else "min", k.index), k.index, lanes)]

    def add(self, k: Builder, state: State, x: Value, index: Value) -> State:
        return self.merge(k, state, [self._key(k, x), index.repeat(x.lanes)])

    def merge(self, k: Builder, a: State, b: State) -> State:
        better = k.binary(">" if self.op == "max" else "<", b[0], a[0])
        wins = better | (b[0].eq(a[0]) & k.binary(">" if self.last else "<", b[1], a[1]))
        return [k.select(wins, new, old) for old, new in zip(a, b, strict=True)]
