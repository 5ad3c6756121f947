"""Which targets this machine can run."""

import functools
import os

from llvmlite import binding

from zeropoint.errors import DeviceError, InvalidValueError

from . import system
from .targets import TARGETS, Target


@functools.cache
def host_targets() -> dict[str, Target]:
    """The targets that run here, by name, best first."""
    arch = binding.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    features = {name for name, present in binding.get_host_cpu_features().items() if present}
    found: dict[str, Target] = {}
    for target in TARGETS:
        supported = target.arch == arch and target.features <= features
        if supported and (not target.tiles or system.request_tiles()):
            found.setdefault(target.name, target)
    return found


def resolve_target(name: str | None = None) -> Target:
    """The target called `name`, else the one in `ZEROPOINT_TARGET`, else the best one here."""
    name = name or os.environ.get("ZEROPOINT_TARGET")
    available = host_targets()
    if not name:
        return next(iter(available.values()))
    known = dict.fromkeys(target.name for target in TARGETS)
    if name not in known:
        raise InvalidValueError(f"unknown target {name!r}; the targets are {', '.join(known)}")
    if name not in available:
        raise DeviceError(f"this CPU cannot run target {name!r}; it runs {', '.join(available)}")
    return available[name]
