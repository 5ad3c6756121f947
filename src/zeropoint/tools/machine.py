"""The hardware and versions that a measurement must name."""

import importlib.metadata
from collections.abc import Sequence

from zeropoint.target import host_cpu, system

from .peers import Peer


def own_version() -> str:
    try:
        return importlib.metadata.version("zeropoint")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def describe_machine(peers: Sequence[Peer] = ()) -> str:
    versions = {"zeropoint": own_version()} | {peer.package: peer.version for peer in peers}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{host_cpu().name}, {system.usable_cores()} cores; {libraries}"
