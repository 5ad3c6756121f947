"""Non-maximum suppression, as the last step of a single-shot detector."""

from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Shape, Spec

from .elementwise import is_codes


@dataclass(frozen=True)
class Suppression(Op):
    """Pick the best box, drop those of its group that overlap it, and repeat.

    The inputs are float32 `corners` [batch, (top, left, bottom, right), box], float32 `ranks`
    [batch, group, box], and `scores` [batch, box, class] as float32 or codes. Ties go to the
    first group, box and class.

    With `per_class`, each class is a group, and a pick fills one slot. Otherwise there is one
    group, and a pick has `classes_per_box` slots for the box's best classes. Each row of the
    float32 result holds the slots' corners, their classes, their scores, and the number of picks.
    Unused slots are zero.
    """

    picks: int
    classes_per_box: int
    #: The most picks from one class, if classes compete apart.
    per_class: int | None
    #: The lowest rank that counts, and the highest intersection over union that is kept.
    score_threshold: float
    overlap_threshold: float
    #: The scores of classes before this one, such as the background, are left out.
    first_class: int = 0

    @property
    def name(self) -> str:
        return "non_max_suppression"

    @property
    def slots(self) -> int:
        return self.picks * self.classes_per_box

    def infer(self, *inputs: Spec) -> Shape:
        corners, ranks, scores = inputs
        if min(self.picks + 1, self.classes_per_box, self.per_class or self.per_class is None) < 1:
            self.reject(
                f"cannot pick {self.picks} boxes with {self.classes_per_box} classes each, "
                f"and {self.per_class} of each class"
            )
        if len(scores.shape) != 3 or not 0 <= self.first_class < scores.shape[2]:
            self.reject(f"scores of shape {scores.shape} have no class {self.first_class}")
        if not (scores.dtype == np.float32 or is_codes(scores)):
            self.reject(f"scores must be float32 or codes with one scale, got {scores}")
        batch, boxes, classes = scores.shape
        groups = 1 if self.per_class is None else classes - self.first_class
        for name, given, rows in (("corners", corners, 4), ("ranks", ranks, groups)):
            if given != (wanted := Spec((batch, rows, boxes), np.float32)) or boxes == 0:
                self.reject(f"{name} must be a non-empty {wanted}, got {given}")
        return batch, 6 * self.slots + 1

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        corners, ranks, scores = inputs
        result = np.zeros(out.shape, np.float32)
        real = scores.real(np.float32)[:, :, self.first_class :]
        for image in zip(result, corners.values, ranks.values, real, strict=True):
            self._fill(*image)
        return result

    def _fill(self, row: Array, corners: Array, ranks: Array, scores: Array) -> None:
        places, classes, values, count = np.split(row, np.array([4, 5, 6]) * self.slots)
        alive = np.where(ranks >= np.float32(self.score_threshold), ranks, -np.inf)
        taken = np.zeros(len(ranks), int)
        for pick in range(self.picks):
            group, box = np.unravel_index(alive.argmax(), alive.shape)
            if alive[group, box] == -np.inf:
                break
            if self.per_class is None:
                slot = pick * self.classes_per_box
                best = np.argsort(-scores[box], kind="stable")[: self.classes_per_box]
            else:
                slot, best = pick, np.array([group])
            slots = slice(slot, slot + len(best))
            places.reshape(-1, 4)[slots] = corners[:, box]
            classes[slots], values[slots], count[0] = best, scores[box, best], pick + 1
            alive[group, _overlaps(corners, box) > np.float32(self.overlap_threshold)] = -np.inf
            alive[group, box] = -np.inf
            taken[group] += 1
            if taken[group] == self.per_class:
                alive[group] = -np.inf


def _overlaps(corners: Array, box: np.intp) -> Array:
    """Each box's intersection over union with one of them; 0 where either is empty."""
    starts, ends, own = corners[:2], corners[2:], corners[:, box, None]
    areas = np.prod(ends - starts, axis=0)
    sides = np.where(ends < own[2:], ends, own[2:]) - np.where(starts > own[:2], starts, own[:2])
    shared = np.prod(np.where(sides > 0, sides, 0), axis=0)
    return np.where((areas > 0) & (areas[box] > 0), shared / (areas[box] + areas - shared), 0)
