"""The hardware and versions that a measurement must name."""

from collections.abc import Sequence

from zeropoint import __version__
from zeropoint.target import host_cpu, system

from .peers import Peer


def describe_machine(peers: Sequence[Peer] = ()) -> str:
    versions = {"zeropoint": __version__} | {peer.package: peer.version for peer in peers}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{host_cpu().name}, {system.usable_cores()} cores; {libraries}"
