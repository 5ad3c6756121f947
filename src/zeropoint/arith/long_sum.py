"""Float32 sums of any length, in the order of `ops.sampling.long_sum`."""

import math
from collections.abc import Callable, Iterator

from zeropoint.lang import Builder, Size, Value, f32
from zeropoint.ops.sampling import RUN

#: Up to this many taps are worth writing out.
UNROLLED = 4


def each(k: Builder, stop: Size, start: int = 0) -> Iterator[Size]:
    """Count to `stop`: in a loop, unless the numbers are few and known."""
    if isinstance(stop, int) and stop <= UNROLLED:
        yield from range(start, stop)
        return
    with k.loop(start, stop) as i:
        yield i


def add_run(k: Builder, total: Value, run: Value) -> tuple[Value, Value]:
    """The new total, and what its rounding lost, from which the next run starts."""
    rounded = total + run
    lost = run - (rounded - total)
    return rounded, k.select(k.math("fabs", lost) < math.inf, lost, 0)


def long_sum(k: Builder, count: Size, lanes: int, term: Callable[[Size], Value]) -> Value:
    """Σ term(i) for i below `count`. A start of -0 keeps even a zero's sign."""
    total, run = (k.var(k.value(-0.0, f32, lanes)) for _ in (0, 1))
    if isinstance(count, int) and count <= RUN:
        for tap in each(k, count):
            run.set(run.get() + term(tap))
        return run.get()
    with k.loop(0, count, RUN) as first:
        with k.loop(first, k.min(first + RUN, count)) as i:
            run.set(run.get() + term(i))
        rounded, lost = add_run(k, total.get(), run.get())
        total.set(rounded)
        run.set(lost)
    return total.get()
