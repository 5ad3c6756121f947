"""Matrix products with NumPy's batching."""

from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import CODE_TYPES, Array, Quantization, Rescaling, Shape, Spec
from zeropoint.quant.rescaling import Rule


@dataclass(frozen=True)
class MatMul(Op):
    """`a @ b`, with an optional bias of one value per column. Any of them may be a run-time value.

    Either all are float32, or `a` and `b` are quantized and the bias is a plain int32 or int64
    at the product of their scales. `a` may be quantized per row and `b` per column. The result
    is codes, real values as float32, or the sums themselves as a plain integer.
    """

    rule: Rule = "float32"

    @property
    def name(self) -> str:
        return "matmul"

    def infer(self, *inputs: Spec) -> Shape:
        a, b, *bias = inputs
        self._check_types(a, b, bias)
        if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
            self.reject(f"a {a.shape} and b {b.shape} do not share an inner size")
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            self.reject(f"the batches of a {a.shape} and b {b.shape} do not broadcast")
        columns = b.shape[1:][-1:]
        if bias and bias[0].shape != (columns or (1,)):
            self.reject(f"bias has shape {bias[0].shape}, not one value per column of {b.shape}")
        return *batch, *a.shape[-2:-1], *columns

    def _check_types(self, a: Spec, b: Spec, bias: list[Spec]) -> None:
        if all(spec.dtype == np.float32 for spec in (a, b, *bias)):
            return
        for name, spec, line, place in (("a", a, "row", 2), ("b", b, "column", 1)):
            if spec.dtype not in CODE_TYPES or spec.quant is None:
                self.reject(f"{name} must be quantized unless all is float32, got {spec}")
            rank = len(spec.shape)
            if spec.per_channel and (rank < 2 or spec.quant.axis != rank - place):
                self.reject(f"{name} must be quantized per tensor or per {line}, got {spec.quant}")
        if a.per_channel and self.rule != "float32":
            self.reject(f"rule {self.rule!r} is not defined for a scale per row")
        if bias and bias[0].dtype not in (np.int32, np.int64):
            self.reject(f"bias must be int32 or int64, got {bias[0].dtype}")

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        a, b, *bias = inputs
        left, right = (x.values if x.quant is None else x.centred() for x in (a, b))
        # float64 holds the integer sums exactly, and multiplies matrices far faster than int64.
        sums = np.asarray(left.astype(np.float64) @ right.astype(np.float64))
        if a.quant is not None:
            sums = sums.astype(np.int64)
        if bias:
            sums = np.asarray(sums + bias[0].values.reshape(b.shape[1:][-1:]))
        if not a.spec.per_channel:
            return Rescaling.of_product(a.spec, b.spec, out, self.rule)(sums)
        axis = -min(len(b.shape), 2)
        rows = (Spec((), a.dtype, Quantization(scale)) for scale in a.spec.scale)
        results = [
            Rescaling.of_product(row, b.spec, out, self.rule)(np.take(sums, index, axis))
            for index, row in enumerate(rows)
        ]
        return np.stack(results, axis)
