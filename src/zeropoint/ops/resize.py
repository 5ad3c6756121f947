"""Resizing the height and width of NHWC arrays."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import CODE_TYPES, Array, Quantization, Rescaling, Shape, Spec, code_range

from .reduce import averaging, check_operand, recode, same_encoding
from .sampling import HALF, Line, Taps, cubic, intended, long_sum, triangle
from .window import Pair

MODES = ("nearest", "bilinear", "area", "cubic")
COORDINATES = (
    "half_pixel",
    "asymmetric",
    "align_corners",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


def _mixed(x: Array, taps: Taps, axis: int) -> Array:
    weights = np.expand_dims(taps.weights.astype(np.float32).T, tuple(range(2, 5 - axis)))
    return long_sum(len(weights), lambda tap: x.take(taps.indices[:, tap], axis) * weights[tap])


@dataclass(frozen=True, eq=False)
class Interpolation:
    """All the numbers of a resize that mixes inputs, whose sums are float32.

    Subtract `centre` from the input. Sum along each row, then down the columns, rounding every
    product and adding them as `long_sum` does. Add the border's share, and rescale. The weights
    of codes are whole numbers, so nothing rounds before a sum passes 2²⁴.
    """

    rows: Taps
    columns: Taps
    centre: int
    #: The border, in the units of the centred input.
    border: np.float32 | None
    rescaling: Rescaling

    def border_terms(self) -> tuple[Array, Array, Array]:
        """float32 (a, b, c): the border's share of output (i, j) is a[i] + b[i] · c[j]."""
        assert self.border is not None
        rows, columns = self.rows, self.columns
        whole_rows = rows.outside * columns.denominator * self.border
        terms = whole_rows, rows.denominator - rows.outside, columns.outside * self.border
        a, b, c = (term.astype(np.float32) for term in terms)
        return a, b, c

    def __call__(self, x: Array) -> Array:
        sums = x.astype(np.float32) - np.float32(self.centre)
        sums = _mixed(_mixed(sums, self.columns, 2), self.rows, 1)
        if self.border is not None:
            a, b, c = self.border_terms()
            sums = sums + (a[:, None] + b[:, None] * c)[..., None]
        return self.rescaling(sums)


@dataclass(frozen=True)
class Resize(Op):
    """Resample to `size`. The attributes after `border` have the meaning that ONNX gives them.

    In the methods, axis 0 is the height and axis 1 the width.
    """

    size: Pair
    mode: str = "bilinear"
    coordinates: str = "half_pixel"
    #: The real value of samples outside the input, which otherwise repeat the edge. Under
    #: "tf_crop_and_resize" it is the value of outputs whose position lies outside.
    border: float | None = None
    #: How "nearest" rounds a position: by default down under "asymmetric", else half up.
    rounding: str | None = None
    #: Output over input size, where that is not just the ratio of the sizes.
    scales: tuple[float, float] | None = None
    #: For "tf_crop_and_resize", each axis's start and end as fractions of the input.
    region: tuple[tuple[float, float], tuple[float, float]] = ((0, 1), (0, 1))
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if len(x.shape) != 4 or 0 in x.shape[1:3]:
            self.reject(f"x must have 4 axes and at least one pixel, got shape {x.shape}")
        if len(self.size) != 2 or min(self.size) < 1:
            self.reject(f"size={self.size} must be a positive height and width")
        for name, allowed in (("mode", MODES), ("coordinates", COORDINATES)):
            if getattr(self, name) not in allowed:
                self.reject(f"{name}={getattr(self, name)!r} must be one of {allowed}")
        if self.rounding not in (None, *ROUNDINGS):
            self.reject(f"rounding={self.rounding!r} must be one of {ROUNDINGS}")
        if self.scales is not None and not all(0 < scale < 2**31 for scale in self.scales):
            self.reject(f"scales={self.scales} must be positive and finite")
        if not np.isfinite(self.region).all():
            self.reject(f"region={self.region} must be finite")
        if self.border is not None and not math.isfinite(self.border):
            self.reject(f"border={self.border} must be finite")
        check_operand(self, x, integers=self.picks(x) or x.dtype in CODE_TYPES)
        return x.shape[0], *self.size, x.shape[3]

    def _is_nearest(self, x: Spec) -> bool:
        shrinks = self.size[0] < x.shape[1] or self.size[1] < x.shape[2]
        return self.mode == "nearest" or (self.mode == "area" and not shrinks)

    @property
    def _crops(self) -> bool:
        return self.coordinates == "tf_crop_and_resize"

    def picks(self, x: Spec) -> bool:
        """Whether each output is one input, that of its only tap. If not, see `interpolation`."""
        return self._is_nearest(x) and not (self._crops and self.border is not None)

    def _scale(self, x: Spec, axis: int) -> Fraction:
        if self.scales is None:
            return Fraction(self.size[axis], x.shape[1 + axis])
        return intended(self.scales[axis])

    def _line(self, x: Spec, axis: int) -> Line:
        size, outputs, scale = x.shape[1 + axis], self.size[axis], self._scale(x, axis)
        # Given a scale, ONNX spans the corners by the output's size before it is rounded down.
        spans = scale * size - 1
        start, step = Fraction(0), 1 / scale
        if self.coordinates == "align_corners":
            step = (size - 1) / spans if spans > 0 else Fraction(0)
        elif self._crops:
            first, last = (intended(bound) * (size - 1) for bound in self.region[axis])
            start, step = (
                (first, (last - first) / spans) if spans > 0 else ((first + last) / 2, start)
            )
        elif self.coordinates == "tf_half_pixel_for_nn":
            start = step / 2
        elif self.coordinates == "half_pixel_symmetric":
            start = (size - outputs * step + step - 1) / 2
        elif self.coordinates == "half_pixel" or (
            self.coordinates == "pytorch_half_pixel" and outputs > 1
        ):
            start = step / 2 - HALF
        return Line(start, step, outputs, size)

    def taps(self, x: Spec, axis: int) -> Taps:
        line = self._line(x, axis)
        stretch = max(float(1 / self._scale(x, axis)), 1) if self.antialias else 1
        if self._is_nearest(x):
            usual = "floor" if self.coordinates == "asymmetric" else "round_prefer_ceil"
            indices, weights, denominator = line.nearest(self.rounding or usual)
        elif self.mode == "area":
            step = line.step if line.step > 0 else Fraction(line.size, line.outputs)
            indices, weights, denominator = Line(Fraction(0), step, line.outputs, line.size).area()
        elif self.mode == "cubic":
            shape = functools.partial(cubic, self.cubic_coefficient)
            indices, weights, denominator = line.filtered(shape, 2, stretch, self.exclude_outside)
        elif stretch > 1:
            indices, weights, denominator = line.filtered(
                triangle, 1, stretch, self.exclude_outside
            )
        else:
            indices, weights, denominator = line.linear()
        inside = np.clip(indices, 0, line.size - 1).astype(np.int64)
        lost = np.zeros(inside.shape, bool)
        if self.border is not None and not self.picks(x):
            lost |= line.beyond() if self._crops else inside != indices
        if x.dtype.kind == "f" or denominator > 2**24:
            weights, denominator = weights / denominator, 1
        return Taps.of(inside, weights, denominator, lost)

    def interpolation(self, out: Spec, x: Spec) -> Interpolation:
        rows, columns = self.taps(x, 0), self.taps(x, 1)
        centre, border = x.zero_point, (self.border or 0) / x.scale
        if same_encoding(x, out) and x.dtype.kind != "f":
            # Scale and zero point cancel. Counting from the middle code keeps int8 and uint8 alike.
            centre = (sum(code_range(x.dtype)) + 1) // 2
            border += x.zero_point - centre
            x, out = (Spec(spec.shape, spec.dtype, Quantization(1, centre)) for spec in (x, out))
        rescaling = averaging(x, out, rows.denominator * columns.denominator)
        # Far beyond what saturates any code, yet no sum overflows.
        border = border if x.dtype.kind == "f" else np.clip(border, -(2.0**64), 2.0**64)
        return Interpolation(
            rows, columns, centre, None if self.border is None else np.float32(border), rescaling
        )

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        if not self.picks(x.spec):
            return self.interpolation(out, x.spec)(x.values)
        rows, columns = (self.taps(x.spec, axis).indices[:, 0] for axis in (0, 1))
        return recode(x.values[:, rows][:, :, columns], x.spec, out)
