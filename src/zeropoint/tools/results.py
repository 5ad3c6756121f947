"""What a model's outputs say: classes, boxes or regions, where their form shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from zeropoint.quant import Array

from .labels import Labels
from .pictures import Frame

Record: TypeAlias = dict[str, Any]
#: A segmentation map is at most this many times smaller than the picture that went in.
_MAX_STRIDE = 8


@dataclass(frozen=True)
class Reader:
    labels: Labels | None = None
    top: int = 5
    #: The lowest score of a detection that is reported.
    threshold: float = 0.5

    def read(self, outputs: Sequence[Array], frame: Frame | None) -> tuple[Record, Array | None]:
        """The findings in real-valued outputs, and the class of each pixel if they have one.

        There is a `frame` if the input was a picture.
        """
        if (detections := self._detections(outputs)) is not None:
            return {"detections": detections}, None
        if len(outputs) != 1:
            return {}, None
        output = outputs[0]
        is_batch = output.ndim > 1 and len(output) > 1
        if output.squeeze().ndim == 1 and output.dtype.kind == "f" and not is_batch:
            scores = output.ravel()
            if frame or self.labels or _are_probabilities(scores):
                return {"classes": self._classes(scores)}, None
        elif frame and (found := self._regions(output, frame)):
            return found
        return {}, None

    def _names(self, classes: int | None) -> dict[int, str]:
        if self.labels is None:
            return {}
        return self.labels.names if classes is None else self.labels.fitted(classes)

    def _classes(self, scores: Array) -> list[Record]:
        names = self._names(scores.size)
        best = np.argsort(-scores, kind="stable")[: self.top].tolist()
        return [{"class": i, "label": names.get(i), "score": number(scores[i])} for i in best]

    def _detections(self, outputs: Sequence[Array]) -> list[Record] | None:
        """Boxes [1, n, 4], classes and scores [1, n] and a count [1], in whichever order."""
        if sorted(output.ndim for output in outputs) != [1, 2, 2, 3]:
            return None
        count, classes, scores, boxes = sorted(outputs, key=lambda output: output.ndim)
        n = boxes.shape[1]
        if [a.shape for a in (count, classes, scores, boxes)] != [(1,), (1, n), (1, n), (1, n, 4)]:
            return None
        if (classes != np.rint(classes)).any():
            classes, scores = scores, classes
        names = {} if self.labels is None else self.labels.of_objects()
        return [
            {
                "class": int(classes[0, i]),
                "label": names.get(int(classes[0, i])),
                "score": number(scores[0, i]),
                "box": dict(zip(("top", "left", "bottom", "right"), map(number, box), strict=True)),
            }
            for i, box in enumerate(boxes[0])
            if i < count[0] and scores[0, i] >= self.threshold
        ]

    def _regions(self, output: Array, frame: Frame) -> tuple[Record, Array] | None:
        """A map of class indices, of scores by class, or of one class's probability."""
        if (planes := _as_map(output, frame)) is None:
            return None
        depth = planes.shape[2]
        if depth == 1 and planes.dtype.kind in "iu" and 0 <= planes.min() <= planes.max() < 2**16:
            regions, names = planes[..., 0], self._names(None)
        elif depth == 1 and planes.min() >= 0 and planes.max() <= 1:
            regions, names = (planes[..., 0] > 0.5).astype(np.uint8), self._mask_names()
        elif depth > 1 and (depth != 3 or self.labels):  # Three planes may well be a picture.
            regions, names = planes.argmax(axis=2), self._names(depth)
        else:
            return None
        shares = np.bincount(regions.ravel().astype(np.intp, copy=False)) / regions.size
        present = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)].tolist()
        found = [{"class": i, "label": names.get(i), "share": number(shares[i])} for i in present]
        return {"regions": found}, regions

    def _mask_names(self) -> dict[int, str]:
        names = self._names(None) or {0: "foreground"}
        return {0: "background", 1: next(iter(names.values()))} if len(names) == 1 else names


def summarise(name: str, raw: Array, real: Array) -> Record:
    """An output's type, with the range of its real values and, if they are few, the values."""
    summary: Record = {"name": name, "dtype": str(raw.dtype), "shape": list(raw.shape)}
    if real.size:
        summary |= {"min": number(real.min()), "max": number(real.max())}
        summary["mean"] = number(real.mean(dtype=np.float64))
    if real.size <= 16:
        summary["values"] = [number(value) for value in real.ravel()]
    return summary


def number(value: Any) -> float | int | None:
    """A value for JSON, which has no NaN or infinity, with no more digits than float32 holds."""
    if isinstance(value, np.integer):
        return int(value)
    return float(f"{float(value):.7g}") if np.isfinite(value) else None


def _as_map(output: Array, frame: Frame) -> Array | None:
    """The output as [height, width, planes], if two of its axes have the picture's proportions."""
    if output.ndim not in (3, 4) or len(output) != 1 or output.size == 0:
        return None
    layouts = [output[0, ..., None]]
    if output.ndim == 4:
        # Where either would do, the output is laid out as the input was.
        layouts = [output[0], output[0].transpose(1, 2, 0)][:: -1 if frame.channels_first else 1]
    for planes in layouts:
        strides = frame.height / planes.shape[0], frame.width / planes.shape[1]
        if max(strides) <= min(_MAX_STRIDE, 1.1 * min(strides)):
            return planes
    return None


def _are_probabilities(scores: Array) -> bool:
    # Quantized probabilities lose up to half a step each.
    return bool(scores.min() >= 0 and 0.8 < scores.sum() < 1.1)
