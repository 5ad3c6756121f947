"""From the bytes of input files to a result: the work that `zeropoint run` hands out."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from zeropoint.api.model import Model
from zeropoint.errors import Error
from zeropoint.quant import Array, Spec, dequantize

from .drawing import draw, encoded
from .misfit import MisfitError
from .pictures import Normalization
from .results import Reader, Record, summarise
from .samples import make_sample

Item = TypeVar("Item")


@dataclass
class Prediction:
    #: What goes into JSON; after a failure, only "error".
    record: Record
    outputs: dict[str, Array] | None = None
    #: The result drawn over its picture, as the content of a file with each suffix.
    drawings: dict[str, bytes] = field(default_factory=dict)
    #: Whether the error lies in the options, so that other pictures would meet it too.
    misfit: bool = False


@dataclass(frozen=True)
class Predictor:
    reader: Reader
    normalization: Normalization | None
    size: tuple[int, int] | None
    draft: bool
    keep_outputs: bool
    #: The suffixes of the picture files to make.
    drawings: frozenset[str]
    #: Whether to time a second run, since the first also starts threads and maps memory.
    rehearse: bool

    def __call__(self, model: Model, files: Sequence[bytes] | Error) -> Prediction:
        """A bad input, or the error from reading one, is a result like any other."""
        try:
            if isinstance(files, Error):
                raise files
            return self._predict(model, files)
        except Error as error:
            return Prediction({"error": str(error)}, misfit=isinstance(error, MisfitError))

    def _predict(self, model: Model, files: Sequence[bytes]) -> Prediction:
        sample = make_sample(model, files, self.normalization, self.size, self.draft)
        version = model.versions.get(tuple(array.shape for array in sample.arrays), sample.arrays)
        for _ in range(1 + self.rehearse):
            fresh, start = Model(model.versions, version), time.perf_counter()
            raw = fresh.run(*sample.arrays)
            seconds = time.perf_counter() - start
        real = [
            dequantize(array, Spec(array.shape, array.dtype, info.quant)) if info.quant else array
            for info, array in zip(model.outputs, raw, strict=True)
        ]
        findings, regions = self.reader.read(real, sample.frame)
        names = [info.name for info in model.outputs]
        record = {"preprocessing": sample.preprocessing, "seconds": round(seconds, 7), **findings}
        record["outputs"] = list(map(summarise, names, raw, real))
        prediction = Prediction(record)
        if self.keep_outputs:
            prediction.outputs = dict(zip(names, raw, strict=True))
        if self.drawings:
            picture = draw(sample.picture, findings, regions)
            prediction.drawings = {suffix: encoded(picture, suffix) for suffix in self.drawings}
        return prediction


def in_order(
    submit: Callable[[Item], Any], items: Iterable[Item], window: Callable[[], int]
) -> Iterator[Any]:
    """The results of the futures that `submit` makes, with at most `window()` of them alive."""
    pending: collections.deque[Any] = collections.deque()
    try:
        for item in items:
            pending.append(submit(item))
            while len(pending) >= window():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
