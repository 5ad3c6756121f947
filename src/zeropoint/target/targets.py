"""The instruction sets that zeropoint generates code for, described by capability."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Dot:
    """A dot product that adds `depth` neighbouring products into each lane of a vector."""

    depth: int
    activation: np.dtype[Any]
    weight: np.dtype[Any]
    total: np.dtype[Any]

    @classmethod
    def of(cls, depth: int, activation: str, weight: str, total: str) -> "Dot":
        return cls(depth, np.dtype(activation), np.dtype(weight), np.dtype(total))


BYTE_QUADS = Dot.of(4, "uint8", "int8", "int32")
SIGNED_QUADS = Dot.of(4, "int8", "int8", "int32")
SIGNED_PAIRS = Dot.of(2, "int8", "int8", "int32")
WORD_PAIRS = Dot.of(2, "int16", "int16", "int32")


@dataclass(frozen=True)
class Target:
    name: str
    #: "x86_64" or "aarch64".
    arch: str
    #: LLVM's names of the features that generated code may use.
    features: frozenset[str] = frozenset()
    #: The CPU whose timings guide instruction scheduling.
    tune: str = "generic"
    vector_bytes: int = 16
    registers: int = 16
    #: The fastest exact dot product for 8-bit codes.
    dot: Dot = WORD_PAIRS
    #: Whether a fused multiply-add is one instruction.
    fma: bool = False
    #: Whether there is a matrix tile unit.
    tiles: bool = False
    #: LLVM's names of the CPU models that this entry is kept for; if empty, it suits any.
    models: tuple[str, ...] = ()

    @property
    def quick_lookup(self) -> bool:
        """Whether a 256-entry byte table takes only a few shuffles."""
        return bool(self.features & {"avx512vbmi", "neon"})

    @property
    def dot_by_lane(self) -> bool:
        """Whether a product can take one operand from a lane of a register, spread for free."""
        return self.arch == "aarch64"

    @property
    def dot_pairs(self) -> bool:
        """Whether the only product of bytes is a `dot` of uint8 and int8 pairs into int16."""
        return "avx2" in self.features and self.dot == WORD_PAIRS

    @property
    def codes(self) -> np.dtype[Any] | None:
        """The 8-bit type that it multiplies best, if it has a preference."""
        activation = BYTE_QUADS.activation if self.dot_pairs else self.dot.activation
        return activation if activation.itemsize == 1 else None

    @property
    def dot_square(self) -> bool:
        """Whether `CpuBuilder.dot_square` of bytes is one instruction."""
        return "i8mm" in self.features


_AVX2 = frozenset(
    ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
)
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
_VBMI = _AVX512 | {"avx512vbmi"}
_AMX = _VBMI | {"amx-tile", "amx-int8"}
_NEON = frozenset(("neon",))
_DOTPROD = _NEON | {"dotprod"}
_I8MM = _DOTPROD | {"i8mm"}
_SVE2 = _I8MM | {"sve", "sve2"}


def _arm(name: str, features: frozenset[str], tune: str, models: tuple[str, ...] = ()) -> Target:
    dot = SIGNED_QUADS if "dotprod" in features else SIGNED_PAIRS
    return Target(name, "aarch64", features, tune, 16, 32, dot, fma=True, models=models)


#: Best first. A name may stand twice: the first entry that suits the CPU serves for it, and the
#: last one suits every CPU of that kind.
TARGETS = (
    Target("amx", "x86_64", _AMX, "sapphirerapids", 64, 32, BYTE_QUADS, fma=True, tiles=True),
    Target("avx512-vnni", "x86_64", _VBMI, "icelake-server", 64, 32, BYTE_QUADS, fma=True),
    Target("avx512-vnni", "x86_64", _AVX512, "cascadelake", 64, 32, BYTE_QUADS, fma=True),
    Target("avx-vnni", "x86_64", _AVX2 | {"avxvnni"}, "alderlake", 32, 16, BYTE_QUADS, fma=True),
    Target("avx2", "x86_64", _AVX2, "skylake", 32, 16, fma=True),
    Target("generic", "x86_64"),
    _arm("sve2", _SVE2, "cortex-a510", models=("cortex-a510", "cortex-a520")),
    _arm("sve2", _SVE2, "neoverse-v2"),
    _arm("neon-i8mm", _I8MM, "neoverse-v1"),
    _arm("neon-dotprod", _DOTPROD, "neoverse-n1"),
    _arm("neon", _NEON, "cortex-a53"),
    Target("generic", "aarch64", registers=32, fma=True),
)
