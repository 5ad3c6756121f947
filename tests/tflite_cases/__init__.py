"""One-operator .tflite models with random attributes, for every operator.

Half of them have scales whose ratios lie next to short binary fractions. Results then fall on
rounding boundaries, where even a multiplier's last bit decides.
"""

from . import elementwise, movement, products, sequences  # noqa: F401
from .case import CASES, make

__all__ = ["CASES", "make"]
