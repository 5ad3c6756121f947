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
from zeropoint.kernels.cpu.launch import BANDWIDTH, Launch
from zeropoint.lang import ceil_div, round_up
from zeropoint.target import Target

from .footprint import Footprint, Interval
from .schedule import handover, shared_time
from .views import Views

#: The usual size of a core's own cache, and its size in all cores that have matrix tiles.
_CACHE, _CACHE_WITH_TILES = 1 << 20, 2 << 20
#: Cycles per call of a kernel, and bytes per cycle from a core's own cache.
_CALL, _OWN_BANDWIDTH = 500, 64
#: The most work that a chain may add by computing rows twice.
_WASTE = 1.3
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
    links: Sequence[Link], views: Views, edges: set[Tensor], threads: int, target: Target
) -> list[Chain]:
    """The cheapest way to cover the steps, by estimated time."""
    single = [Chain(range(i, i + 1), 0) for i in range(len(links))]
    costs = _Costs(links, views, edges, threads, _CACHE_WITH_TILES if target.tiles else _CACHE)
    if len(links) < 2 or (threads == 1 and not any(map(costs.spill, costs.sizes))):
        return single
    best: list[tuple[float, Chain]] = [(0, Chain(range(0), 0))]
    for end, link in enumerate(links):
        options = [(best[end][0] + costs.alone(end), single[end])]
        for bands in _band_counts(link, threads):
            for start, time in costs.chains_ending(end, bands):
                options.append((best[start][0] + time, Chain(range(start, end + 1), bands)))
        best.append(min(options, key=lambda option: option[0]))
    chains, end = [], len(links)
    while end:
        chains.append(best[end][1])
        end = chains[-1].steps.start
    return chains[::-1]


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


class _Costs:
    """Estimates in cycles. `cache` is the size of each core's own cache."""

    def __init__(
        self, links: Sequence[Link], views: Views, edges: set[Tensor], threads: int, cache: int
    ) -> None:
        self.links, self.views, self.threads, self.cache = links, views, threads, cache
        self.sizes = [link.result.spec.nbytes for link in links]
        #: The last step that reads each tensor, the caller coming after all steps.
        self.last_use = {
            views.home(footprint.tensor)[0]: step
            for step, link in enumerate(links)
            for footprint in link.footprints
        } | dict.fromkeys(edges, len(links))

    def spill(self, size: float) -> float:
        """The time to move a tensor that does not stay in a core's cache, beside the others."""
        return max(size - self.cache / 3, 0) / BANDWIDTH

    def alone(self, step: int) -> float:
        size, launches = self.sizes[step], self.links[step].launches
        computing = sum(shared_time(launch, self.threads, size) for launch in launches)
        return computing + self.spill(size / self.threads)

    def chains_ending(self, end: int, bands: int) -> Iterator[tuple[int, float]]:
        """The first step and time of ever longer chains, judged by a band from the middle."""
        links, band, rounds = self.links, Band(), ceil_div(bands, self.threads)
        middle = (_cut(links[end], bands, index) for index in (bands // 2 - 1, bands // 2))
        band.prepend(links[end], max(middle, key=lambda rows: rows[1] - rows[0]), self.views)
        ending = self.spill(self.sizes[end] / self.threads) + handover(
            self.sizes[end], self.threads
        )
        cycles = ideal = overhead = weights = 0.0
        for start in range(end, max(end - _LONGEST, -1), -1):
            link = links[start]
            if start < end:
                owner = self.views.home(link.result)[0]
                private = owner in band.needed and self.last_use[owner] <= end
                if not (_chainable(link) and private and owner.spec.nbytes == self.sizes[start]):
                    return
                band.extend(link, self.views)
                overhead += self.spill(band.needed[owner][1] - band.needed[owner][0])
            (launch,), rows = link.launches, band.rows[-1]
            cycles += launch.cycles * (rows[1] - rows[0]) / launch.rows
            ideal += launch.cycles / bands
            overhead += _CALL
            weights += launch.shared_by_rows
            if cycles > _WASTE * ideal and start < end - 2:
                return
            again = _OWN_BANDWIDTH if weights <= self.cache / 2 else BANDWIDTH
            streaming = weights / BANDWIDTH + (rounds - 1) * weights / again
            if start < end:
                yield start, rounds * (cycles + overhead) + streaming + ending
