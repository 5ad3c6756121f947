"""Non-maximum suppression without sorting.

Each pick costs one vector pass over its group's boxes, which drops the overlapping ones and
finds the best of the rest. Picks are few, so this beats sorting thousands of candidates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.site import Site
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    f32,
    i32,
    i64,
    round_up,
)
from zeropoint.ops.detection import Suppression

from .launch import Launch

_DROPPED = -math.inf
#: The most float32 lanes of any target.
_LANES = 16


@dataclass(frozen=True)
class Suppress(CpuKernel):
    """A launch's rows are images."""

    corners: Pointer
    ranks: Pointer
    scores: Pointer
    y: Pointer
    #: Per group: the ranks of the boxes still in the running, their highest, and the picks left.
    alive: Pointer
    highest: Pointer
    left: Pointer
    scale: Value
    zero_point: Value
    score_threshold: Value
    overlap_threshold: Value
    boxes: Size
    groups: Size
    classes: Size
    first_class: Size
    picks: Size
    classes_per_box: Size
    per_group: Size
    by_class: bool

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        size = 6 * self.picks * self.classes_per_box + 1
        with k.loop(*rows) as image:
            y, corners = self.y + image * size, self.corners + image * 4 * self.boxes
            with k.loop(size) as i:
                y.store(i, 0.0)
            with k.loop(self.groups) as group:
                self._enter(k, group, self.ranks + (image * self.groups + group) * self.boxes)
            found, limit = (k.var(k.value(number, i64)) for number in (0, self.picks))
            with k.loop_while(lambda: found.get() < limit.get()):
                group, rank = _first_highest(k, self.groups, self.highest.load)
                with k.when(rank > _DROPPED):
                    box = self._find(k, group, rank)
                    own = [corners.load(side * self.boxes + box) for side in range(4)]
                    scores = self.scores + (image * self.boxes + box) * self.classes
                    self._report(k, y, found.get(), own, scores + self.first_class, group)
                    self._drop(k, group, box, own, corners)
                    found.set(found.get() + 1)
                limit.set(k.select(rank > _DROPPED, limit.get(), 0))
            y.store(size - 1, found.get().cast(f32))

    def _row(self, group: Value) -> Pointer:
        return self.alive + group * round_up(self.boxes, _LANES)

    def _update(
        self, k: CpuBuilder, group: Value, ranks: Callable[[Size, int, Size], Value]
    ) -> None:
        """Store `ranks(first, lanes, live)` for all the group's boxes, and note the highest."""
        lanes = k.lanes(f32)
        highest = k.var(k.value(_DROPPED, f32, lanes))
        for first, live in k.strides(0, self.boxes, lanes):
            kept = ranks(first, lanes, live)
            self._row(group).store(first, kept)
            highest.set(k.max(highest.get(), kept))
        self.highest.store(group, k.reduce("max", highest.get()))

    def _enter(self, k: CpuBuilder, group: Value, source: Pointer) -> None:
        def admitted(first: Size, lanes: int, live: Size) -> Value:
            ranks = source.load(first, lanes, live, fill=_DROPPED)
            return k.select(ranks >= self.score_threshold, ranks, _DROPPED)

        self._update(k, group, admitted)
        self.left.store(group, self.per_group)

    def _find(self, k: CpuBuilder, group: Value, rank: Value) -> Value:
        """The group's first box of this rank."""
        lanes, nowhere = k.lanes(f32), 2**31 - 1
        earliest = k.var(k.value(nowhere, i32, lanes))
        with k.loop(0, self.boxes, lanes) as first:
            matches = self._row(group).load(first, lanes).eq(rank)
            places = k.select(matches, k.iota(lanes) + first.cast(i32), nowhere)
            earliest.set(k.min(earliest.get(), places))
        return k.reduce("min", earliest.get()).cast(i64)

    def _drop(
        self, k: CpuBuilder, group: Value, box: Value, own: list[Value], corners: Pointer
    ) -> None:
        own_area = (own[2] - own[0]) * (own[3] - own[1])

        def survivors(first: Size, lanes: int, live: Size) -> Value:
            other = [corners.load(side * self.boxes + first, lanes, live) for side in range(4)]
            area = (other[2] - other[0]) * (other[3] - other[1])
            height, width = (
                k.max(k.min(other[i + 2], own[i + 2]) - k.max(other[i], own[i]), 0.0)
                for i in (0, 1)
            )
            shared = height * width
            overlap = k.select((area > 0) & (own_area > 0), shared / (own_area + area - shared), 0)
            ranks = self._row(group).load(first, lanes)
            return k.select(overlap > self.overlap_threshold, _DROPPED, ranks)

        self._row(group).store(box, _DROPPED)
        self._update(k, group, survivors)
        self.left.store(group, self.left.load(group) - 1)
        with k.when(self.left.load(group).eq(0)):
            self.highest.store(group, _DROPPED)

    def _report(
        self, k: CpuBuilder, y: Pointer, pick: Value, own: list[Value], row: Pointer, group: Value
    ) -> None:
        slots, classes = self.picks * self.classes_per_box, self.classes - self.first_class

        def score(index: Value) -> Value:
            return (row.load(index).cast(f32) - self.zero_point) * self.scale

        def fill(slot: Value, index: Value) -> None:
            y.store(4 * slot, k.concat(own))
            y.store(4 * slots + slot, index.cast(f32))
            y.store(5 * slots + slot, score(index))

        if self.by_class:
            fill(pick, group)
            return
        last, ceiling = k.var(k.value(-1, i64)), k.var(k.value(math.inf, f32))

        def remaining(index: Value) -> Value:
            """The score of a class that comes after the last one, in the order of a stable sort."""
            value = score(index)
            later = (value < ceiling.get()) | (value.eq(ceiling.get()) & (index > last.get()))
            return k.select(later, value, math.nan)

        with k.loop(k.min(self.classes_per_box, classes)) as place:
            index, value = _first_highest(k, classes, remaining)
            fill(pick * self.classes_per_box + place, index)
            last.set(index)
            ceiling.set(value)


def _first_highest(
    k: CpuBuilder, count: Size, value_at: Callable[[Value], Value]
) -> tuple[Value, Value]:
    """Where the highest of some float32 first occurs, and that value. NaN never counts."""
    place, highest = k.var(k.value(0, i64)), k.var(k.value(-math.inf, f32))
    with k.loop(count) as step:
        index = count - 1 - step
        value = value_at(index)
        place.set(k.select(value >= highest.get(), index, place.get()))
        highest.set(k.max(value, highest.get()))
    return place.get(), highest.get()


@candidate(Suppression)
def suppress_greedily(site: Site[Suppression]) -> Launch:
    """One vector pass over the boxes for each detection, with no sorting."""
    op, (corners, ranks, scores) = site.op, site.inputs
    batch, groups, boxes = ranks.shape
    kernel = Suppress(
        site.read(corners),
        site.read(ranks),
        site.read(scores),
        site.write(site.output),
        site.scratch(groups * round_up(boxes, _LANES), f32),
        site.scratch(groups, f32),
        site.scratch(groups, i64),
        site.scalar(scores.spec.scale, f32),
        site.scalar(scores.spec.zero_point, f32),
        site.scalar(op.score_threshold, f32),
        site.scalar(op.overlap_threshold, f32),
        boxes=site.size(boxes),
        groups=site.size(groups),
        classes=site.size(scores.shape[2]),
        first_class=site.size(op.first_class),
        picks=site.size(op.picks),
        classes_per_box=site.size(op.classes_per_box),
        per_group=site.size(op.per_class or op.picks),
        by_class=op.per_class is not None,
    )
    return Launch(kernel, batch, cycles=batch * boxes * (op.picks + groups / 4))


CANDIDATES = (suppress_greedily,)
