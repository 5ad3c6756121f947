"""What an elementwise node becomes inside a kernel."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from zeropoint.lang import Arguments, Builder, Value


class Stage(ABC):
    """One elementwise node, as a frozen dataclass that a kernel can hold."""

    @abstractmethod
    def __call__(self, k: Builder, *inputs: Value) -> Value:
        """The node's result. The inputs have equal lanes, any number of them."""

    @property
    def cost(self) -> int:
        """Roughly the vector instructions for one register of bytes."""
        return 2


class Abilities(NamedTuple):
    """What stages ask of a device. The defaults suit one that works on 32-bit words."""

    vector_bytes: int = 4
    fma: bool = False
    quick_lookup: bool = True

    @classmethod
    def of(cls, arguments: Arguments) -> "Abilities":
        target = getattr(arguments, "target", None)
        return cls._make(getattr(target, *field) for field in cls._field_defaults.items())
