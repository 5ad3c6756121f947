"""Run consecutive steps band by band, where that beats running them one after another.

A band is a part of the chain's last result: some rows of an image, or some images of a batch.
One thread takes it through all the steps. The tensors in between then need only a band's worth
of that thread's scratch, so they stay in its cache, and threads need not meet. The price is
that rows at a band's edge are computed twice, and that each band reads all the weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zeropoint.ir import Tensor
from zeropoint.kernels.cpu.launch import Launch
from zeropoint.lang import ceil_div, round_up

from .footprint import Footprint, Interval
from .schedule import BANDWIDTH, MEETING, shared_time
from .views import Views

#: Bytes of activations, and of weights, that stay in one core's own cache.
_ACTIVATIONS, _WEIGHTS = 400 << 10, 800 << 10
#: Cycles per call of a kernel, and bytes per cycle from a core's own cache.
_CALL, _OWN_BANDWIDTH = 500, 64
#: The most work that a chain may add by computing rows twice.
_WASTE = 1.15
_LONGEST = 256


@dataclass(frozen=True)
class Link:
    """A step, as far as chaining is concerned."""

    launches: Sequence[Launch]
    result: Tensor
    footprints: Sequence[Footprint]


class Chain(NamedTuple):
    steps: range
    #: 0 for a single step that is divided among the threads as a whole.
    bands: int


@dataclass
class Band:
    """One band, traced from a chain's last step backward."""

    #: Per step, last first.
    rows: list[Interval] = field(default_factory=list)
    #: The bytes needed of each tensor that owns memory.
    needed: dict[Tensor, Interval] = field(default_factory=dict)

    def prepend(self, link: Link, rows: Interval, views: Views) -> None:
        self.rows.append(rows)
        for footprint in link.footprints:
            owner, offset = views.home(footprint.tensor)
            start, stop = (offset + end for end in footprint.needs(rows, link.launches[0].rows))
            known = self.needed.get(owner, (start, stop))
            self.needed[owner] = min(start, known[0]), max(stop, known[1])

    def extend(self, link: Link, views: Views) -> None:
        """Add the step before, for the rows that the later ones need."""
        (launch,), owner = link.launches, views.home(link.result)[0]
        unit, (start, stop) = link.result.spec.nbytes // launch.rows, self.needed[owner]
        start = start // unit // launch.grain * launch.grain
        stop = min(round_up(ceil_div(stop, unit), launch.grain), launch.rows)
        self.needed[owner] = start * unit, stop * unit
        self.prepend(link, (start, stop), views)


def _cut(link: Link, bands: int, index: int) -> Interval:
    """A band's rows in the last step: whole images if there are enough of them."""
    (launch,), images = link.launches, _images(link)
    whole = bands <= images and launch.rows % (images * launch.grain) == 0
    grain = launch.rows // images if whole else launch.grain
    count = ceil_div(launch.rows, grain)
    start, stop = (min(count * i // bands * grain, launch.rows) for i in (index, index + 1))
    return start, stop


def _images(link: Link) -> int:
    return link.result.shape[0] if link.result.shape else 1


def trace(links: Sequence[Link], bands: int, views: Views) -> Iterator[Band]:
    """Every band of a chain."""
    for index in range(bands):
        band = Band()
        band.prepend(links[-1], _cut(links[-1], bands, index), views)
        for link in links[-2::-1]:
            band.extend(link, views)
        yield band


def find_chains(
    links: Sequence[Link], views: Views, edges: frozenset[Tensor], threads: int
) -> list[Chain]:
    """The cheapest way to cover the steps, by estimated time."""
    single = [Chain(range(i, i + 1), 0) for i in range(len(links))]
    if threads == 1 and all(link.result.spec.nbytes <= _ACTIVATIONS for link in links):
        return single
    last_use = {views.home(f.tensor)[0]: i for i, link in enumerate(links) for f in link.footprints}
    best: list[tuple[float, Chain]] = [(0, Chain(range(0), 0))]
    for end, link in enumerate(links):
        alone = sum(shared_time(launch, threads) for launch in link.launches)
        options = [(best[end][0] + alone + _spill(link, threads), single[end])]
        for bands in _band_counts(link, threads):
            for start, time in _chains_ending(links, end, bands, views, edges, last_use, threads):
                options.append((best[start][0] + time, Chain(range(start, end + 1), bands)))
        best.append(min(options, key=lambda option: option[0]))
    chains, end = [], len(links)
    while end:
        chains.append(best[end][1])
        end = chains[-1].steps.start
    return chains[::-1]


def _spill(link: Link, threads: int) -> float:
    """The time to move a result that is too large to stay in the cores' caches."""
    share = link.result.spec.nbytes / threads
    return max(share - _ACTIVATIONS / 2, 0) / BANDWIDTH


def _chainable(link: Link) -> bool:
    return len(link.launches) == 1 and link.launches[0].ordered


def _band_counts(link: Link, threads: int) -> list[int]:
    if not _chainable(link):
        return []
    (launch,), images = link.launches, _images(link)
    few = -(-images // threads) * threads
    counts = {threads, 2 * threads, 4 * threads, 16 * threads}
    if images >= threads:
        counts = {threads, few // 4, images} | {images * n for n in (2, 4, 16) if images < 16}
    return sorted(n for n in counts if max(2, threads) <= n <= ceil_div(launch.rows, launch.grain))


def _chains_ending(
    links: Sequence[Link],
    end: int,
    bands: int,
    views: Views,
    edges: frozenset[Tensor],
    last_use: dict[Tensor, int],
    threads: int,
) -> Iterator[tuple[int, float]]:
    """The first step and time of ever longer chains, judged by a large band from the middle."""
    band = Band()
    middle = (_cut(links[end], bands, index) for index in (bands // 2 - 1, bands // 2))
    band.prepend(links[end], max(middle, key=lambda rows: rows[1] - rows[0]), views)
    cycles = ideal = spill = 0.0
    weights = 0
    for start in range(end, max(end - _LONGEST, -1), -1):
        link = links[start]
        if start < end:
            owner = views.home(link.result)[0]
            private = owner in band.needed and last_use[owner] <= end and owner not in edges
            if not (_chainable(link) and private and owner.spec.nbytes == link.result.spec.nbytes):
                return
            band.extend(link, views)
            size = band.needed[owner][1] - band.needed[owner][0]
            spill += max(size - _ACTIVATIONS / 2, 0) / BANDWIDTH
        (launch,), rows = link.launches, band.rows[-1]
        cycles += launch.cycles * (rows[1] - rows[0]) / launch.rows
        ideal += launch.cycles / bands
        weights += launch.shared_by_rows
        if cycles > _WASTE * ideal and start < end - 2:
            return
        rounds = ceil_div(bands, threads)
        again = _OWN_BANDWIDTH if weights <= _WEIGHTS else BANDWIDTH
        time = rounds * (cycles + spill + _CALL * (end - start + 1))
        time += weights / BANDWIDTH + (rounds - 1) * weights / again
        if start < end:
            yield start, time + _spill(links[end], threads) + (MEETING if threads > 1 else 0)
