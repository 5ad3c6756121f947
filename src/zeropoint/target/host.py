"""Which targets a CPU can run, and this machine's CPU in particular."""

import functools
import os
from dataclasses import dataclass

from llvmlite import binding

from zeropoint.errors import DeviceError, InvalidValueError

from . import system
from .targets import TARGETS, Target


@dataclass(frozen=True)
class Cpu:
    arch: str
    #: LLVM's name of the model, such as "cortex-a76", or "generic" if it knows none.
    model: str
    #: The features that it has and this process may use, of those that some target needs.
    features: frozenset[str]
    #: The name to show to people.
    name: str = ""

    def targets(self) -> dict[str, Target]:
        """The targets that it runs, by name, best first."""
        found: dict[str, Target] = {}
        for target in TARGETS:
            runs = target.arch == self.arch and target.features <= self.features
            if runs and (not target.models or self.model in target.models):
                found.setdefault(target.name, target)
        return found


def architecture(triple: str) -> str:
    """The architecture of an LLVM triple, spelled as in `Target.arch`."""
    arch = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(arch, arch)


@functools.cache
def host_cpu() -> Cpu:
    arch = architecture(binding.get_process_triple())
    if arch == "aarch64":
        features = system.arm_features()
    else:
        # On x86, LLVM asks the CPU itself, and checks that the system saves the registers.
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    if "amx-tile" in features and not system.request_tiles():
        features -= {"amx-tile", "amx-int8"}
    needed = frozenset().union(*(target.features for target in TARGETS))
    model = binding.get_host_cpu_name()
    return Cpu(arch, model, needed & features, system.brand_name() or model)


@functools.cache
def host_targets() -> dict[str, Target]:
    """The targets that run here, by name, best first."""
    targets = host_cpu().targets()
    if not targets:
        raise DeviceError(f"zeropoint needs an x86_64 or aarch64 CPU, not {host_cpu().arch}")
    return targets


def _entries(name: str) -> list[Target]:
    entries = [target for target in TARGETS if target.name == name]
    if not entries:
        known = ", ".join(dict.fromkeys(target.name for target in TARGETS))
        raise InvalidValueError(f"unknown target {name!r}; the targets are {known}")
    return entries


def resolve_target(name: str | None = None) -> Target:
    """The target called `name`, else the one in `ZEROPOINT_TARGET`, else the best one here."""
    name = name or os.environ.get("ZEROPOINT_TARGET")
    available = host_targets()
    if not name:
        return next(iter(available.values()))
    if name not in available and _entries(name):
        raise DeviceError(f"this CPU cannot run target {name!r}; it runs {', '.join(available)}")
    return available[name]


def portable_target(name: str, arch: str | None = None) -> Target:
    """The form of a target that every CPU of its kind runs, whatever this machine is.

    "generic" exists for each architecture: it takes `arch`, or else this machine's.
    """
    entries = {target.arch: target for target in _entries(name)}
    if arch is None:
        return entries.get(host_cpu().arch) or entries.popitem()[1]
    if arch not in entries:
        raise InvalidValueError(f"target {name!r} is for {' or '.join(entries)}, not {arch!r}")
    return entries[arch]
