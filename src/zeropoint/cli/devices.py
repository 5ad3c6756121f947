"""`zeropoint devices`."""

from zeropoint.api.devices import describe_gpus
from zeropoint.runtime import cache
from zeropoint.target import host_cpu, host_targets, resolve_target, system

from . import options
from .output import table, to_json


def devices(json: options.Json = False) -> None:
    """Show the CPU, the instruction sets and the GPUs that were found."""
    cpu, chosen, gpus = host_cpu(), resolve_target().name, describe_gpus()
    cores, quota = system.usable_cores(), system.cpu_quota()
    if json:
        found = {"name": cpu.name, "architecture": cpu.arch, "model": cpu.model}
        found_cpu = found | {"cores": cores, "quota": quota, "features": sorted(cpu.features)}
        targets = {"target": chosen, "targets": list(host_targets())}
        print(
            to_json({"cpu": found_cpu, **targets, "gpus": dict(gpus), "cache": cache.directory()})
        )
        return
    limit = "" if quota is None else f" (limited to {quota:g} by the container)"
    marked = (f"{name} (in use)" if name == chosen else name for name in host_targets())
    rows = [
        ("cpu", f"{cpu.name} ({cpu.arch}, {cpu.model})"),
        ("cores", f"{cores}{limit}"),
        ("targets", ", ".join(marked)),
        *gpus,
        ("cache", cache.directory()),
    ]
    table(["", ""], rows, header=False)
