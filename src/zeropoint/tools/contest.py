"""Race one model against other runtimes: same file, same inputs, same number of threads."""

import functools
import textwrap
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
    model.reset()
    runners: dict[str, Runner] = {OURS: ours or functools.partial(model.run, *inputs)}
    contest, results, differences = Contest(), runners[OURS](), []
    for peer in (peer for peer in peers if file.format in peer.formats):
        peer.library()
        try:
            runner = peer.runner(Path(file.path or ""), inputs, threads)
            differences.append(_difference(results, runner()))
        except Exception as error:  # Each runtime has its own kinds.
            contest.notes[peer.title] = excuse(error)
            continue
        runners[peer.title] = runner
        if differences[-1] > _TOLERANCE:
            contest.notes[peer.title] = (
                f"differs by {differences[-1]:.0%} of an output's range on this random input; "
                f"{OURS} agrees with its reference"
            )
    if peers and max(differences, default=1) > _TOLERANCE:
        recipe = model.versions.recipe.changed(device="reference")
        if _difference(results, Model(Versions(recipe)).run(*inputs)) > _TOLERANCE:
            raise Error(f"{file.name}: the results differ from device='reference'")
    contest.timings = race(runners, seconds)
    return contest


def excuse(error: Exception) -> str:
    """Why a peer cannot run a file. The cause comes last, after the places it passed through."""
    last_line = str(error).strip().rpartition("\n")[2]
    return f"cannot run it: {textwrap.shorten(last_line, 120, placeholder=' …')}"


def _difference(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The mean difference as a share of the range, for the output where that is largest."""

    def share(a: Array, b: Array) -> float:
        if a.size == 0:
            return 0
        pair = np.nan_to_num(np.array([a, b], np.float64), posinf=0, neginf=0)
        return float(np.abs(pair[0] - pair[1]).mean() / (np.ptp(pair) or 1))

    if [array.shape for array in ours] != [array.shape for array in theirs]:
        return 1
    return max(map(share, ours, theirs), default=0)
