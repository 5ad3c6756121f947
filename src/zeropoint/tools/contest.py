"""Race one model against other runtimes: same file, same inputs, same number of threads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from zeropoint.api.model import Model
from zeropoint.api.versions import Versions
from zeropoint.errors import Error
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Array, Shape, code_range

from .peers import Peer, Runner
from .timing import Timing, race

OURS = "zeropoint"
#: Runtimes round differently, and one step in an early layer grows. Results count as the same
#: while their mean difference is below this share of their range.
_TOLERANCE = 0.05


@dataclass
class Contest:
    """Our timing under `OURS`, and each peer's under its title."""

    timings: dict[str, Timing] = field(default_factory=dict)
    #: Why a peer is missing, or why its result is in doubt.
    notes: dict[str, str] = field(default_factory=dict)


def sample_inputs(infos: Sequence[TensorInfo], shapes: Sequence[Shape]) -> list[Array]:
    """Seeded random inputs. Plain integers may be indices or masks, so they are 0 or 1."""
    rng = np.random.default_rng(0)

    def sample(info: TensorInfo, shape: Shape) -> Array:
        if info.dtype.kind == "f":
            return rng.uniform(-1, 1, shape).astype(info.dtype)
        is_signal = info.quant is not None or info.dtype in (np.int8, np.uint8)
        lowest, highest = code_range(info.dtype) if is_signal else (0, 1)
        return rng.integers(lowest, highest, shape, info.dtype, endpoint=True)

    return [sample(info, shape) for info, shape in zip(infos, shapes, strict=True)]


def with_batch(shapes: Sequence[Shape], batch: int | None) -> list[Shape]:
    return [(batch, *shape[1:]) if batch and shape else shape for shape in shapes]


def hold_contest(
    model: Model,
    inputs: Sequence[Array],
    peers: Sequence[Peer],
    threads: int,
    seconds: float,
    ours: Runner | None = None,
) -> Contest:
    """Check the results, then time `ours`, or else `model.run`, and the peers that run the file."""
    file = model.versions.recipe.file
    runners: dict[str, Runner] = {OURS: ours or (lambda: model.run(*inputs))}
    contest, results, confirmed = Contest(), runners[OURS](), False
    for peer in (peer for peer in peers if file.format in peer.formats):
        peer.library()
        try:
            runner = peer.runner(Path(file.path or ""), inputs, threads)
            agrees = _agree(results, runner())
        except Exception as error:  # Each runtime has its own kinds.
            reason = " ".join(str(error).split())
            contest.notes[peer.title] = f"cannot run it: {reason[-160:]}"
            continue
        runners[peer.title], confirmed = runner, confirmed or agrees
        if not agrees:
            contest.notes[peer.title] = "gives other results"
    if peers and not confirmed:
        recipe = model.versions.recipe.changed(device="reference")
        if not _agree(results, Model(Versions(recipe)).run(*inputs)):
            raise Error(f"{file.name}: the results differ from device='reference'")
    contest.timings = race(runners, seconds)
    return contest


def _agree(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    def close(a: Array, b: Array) -> bool:
        if a.shape != b.shape or a.size == 0:
            return a.shape == b.shape
        a, b = a.astype(np.float64), b.astype(np.float64)
        return bool(np.abs(a - b).mean() <= _TOLERANCE * np.ptp([a, b]))

    return len(ours) == len(theirs) and all(map(close, ours, theirs))
