"""`zeropoint bench`."""

import time
from typing import Annotated, Any

import typer

from zeropoint.errors import InvalidValueError
from zeropoint.runtime.cpu import CpuExecutable
from zeropoint.target import resolve_target, system
from zeropoint.tools.contest import OURS, hold_contest, sample_inputs, with_batch
from zeropoint.tools.machine import describe_machine
from zeropoint.tools.memory import resident_bytes
from zeropoint.tools.peers import PEERS, choose_peers
from zeropoint.tools.timing import Timing, duration

from . import options
from .inspect import step_cells, step_record
from .output import bar, say, table, to_json

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99}


def bench(
    model: options.ModelPath,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUNTIME",
            help=f"Also time {', '.join(PEERS)}, or all that are installed. May be repeated.",
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each runtime.")] = 1.0,
    batch: Annotated[int | None, typer.Option(min=1, help="The inputs' first size.")] = None,
    profile: Annotated[bool, typer.Option(help="Time each step, on one CPU thread.")] = True,
    shape: options.Shapes = None,
    device: options.Device = "cpu",
    target: options.Target = None,
    threads: options.Threads = None,
    arithmetic: options.Arithmetic = "default",
    signature: options.Signature = None,
    json: options.Json = False,
) -> None:
    """Measure latency, throughput and memory on random inputs, and see where the time goes."""
    peers = choose_peers([name for names in against or () for name in names.split(",")])
    if against and not peers:
        raise InvalidValueError("no other runtime is installed; install zeropoint's `peers` extra")
    if peers and signature:
        raise InvalidValueError(
            "--against runs a file's first subgraph, so it takes no --signature"
        )
    threads = system.usable_cores() if threads is None else threads

    # This imports the format's loader, whose time and memory are not the model's.
    options.open_model(model, device, target, threads, arithmetic, signature)
    memory, start = resident_bytes(), time.perf_counter()
    loaded = options.open_model(model, device, target, threads, arithmetic, signature)
    shapes = with_batch(options.input_shapes(loaded, shape), batch)
    inputs = sample_inputs(loaded.inputs, shapes)
    loaded.run(*inputs)
    first_result, memory_after = time.perf_counter() - start, resident_bytes()

    contest = hold_contest(loaded, inputs, peers, threads, seconds)
    version = loaded.versions.get(tuple(shapes), inputs)
    steps = []
    if profile and isinstance(version.executable, CpuExecutable):
        times = version.executable.profile([*inputs, *version.initial_states])
        steps = list(zip(version.executable.steps, times, strict=True))
    items = shapes[0][0] if shapes and len(shapes[0]) > 1 else 1
    report: dict[str, Any] = {
        "model": model,
        "machine": describe_machine([peer for peer in peers if peer.title in contest.timings]),
        "device": device,
        "target": resolve_target(target).name if device == "cpu" else None,
        "threads": threads,
        "shapes": shapes,
        "first_result_seconds": first_result,
        "added_memory_bytes": memory_after - memory if memory and memory_after else None,
        "runtimes": {name: _figures(timing, items) for name, timing in contest.timings.items()},
        "notes": contest.notes,
        "steps": [step_record(step) | {"seconds": spent} for step, spent in steps],
    }
    if json:
        print(to_json(report))
    else:
        _show_steps(report["steps"])
        _show_summary(report)


def _figures(timing: Timing, items: int) -> dict[str, Any]:
    latency = {name: timing.percentile(percent) for name, percent in _PERCENTILES.items()}
    return {"seconds": latency, "items_per_second": items / float(timing.samples.mean())}


def _show_steps(steps: list[dict[str, Any]]) -> None:
    times = [step["seconds"] for step in steps]
    if not sum(times):
        return
    rows = [
        (
            i,
            *step_cells(step),
            duration(step["seconds"]),
            f"{step['seconds'] / sum(times):.1%}",
            bar(step["seconds"] / max(times), 10),
        )
        for i, step in enumerate(steps)
    ]
    table([">#", "kernel", "nodes", "result", ">1 thread", ">share", ""], rows)
    say()


def _show_summary(report: dict[str, Any]) -> None:
    where = f"{report['target']}, {report['threads']} thread(s)" if report["target"] else None
    shapes = ", ".join("×".join(map(str, shape)) for shape in report["shapes"])
    say(f"{report['model'].name} on {where or report['device']}; input {shapes}")
    say(report["machine"])
    added = report["added_memory_bytes"]
    memory = "" if added is None else f", adding {added / 1e6:.1f} MB of memory"
    say(f"Load to first result: {duration(report['first_result_seconds'])}{memory}")
    say()
    ours = report["runtimes"][OURS]["seconds"]["p50"]
    rows = [
        (
            name,
            *map(duration, figures["seconds"].values()),
            f"{figures['items_per_second']:,.1f}",
            f"{figures['seconds']['p50'] / ours:.2f}×",
        )
        for name, figures in report["runtimes"].items()
    ]
    table(["", *(f">{name}" for name in _PERCENTILES), ">items/s", ">relative time"], rows)
    for name, note in report["notes"].items():
        say(f"{name} {note}")
