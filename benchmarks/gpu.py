"""Time operators against the GPU's own copy, and models against PyTorch's fp16 cuDNN models.

    python benchmarks/gpu.py [--devices cuda opencl] [--only operators|models] [--torch-compile]

All data is resident. Each figure is the median, over interleaved rounds, of calls to the public
API that are queued back to back. Results are checked against the CPU first. The peers need
PyTorch with CUDA, and torchvision.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import zeropoint as zp
from zeropoint.api.devices import to_device
from zeropoint.runtime.gpu.device import find_device

MODELS = Path(os.environ.get("ZEROPOINT_TEST_DATA", "../shared")) / "models"
Q, SWISHED = zp.Quantization(0.05, 3), zp.Quantization(0.04, -100)
#: Each operator, and the same in PyTorch's functions, on real NCHW values.
OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "table (hard-swish)": (
        lambda x: zp.hard_swish(x, quant=SWISHED),
        lambda f, x: f.hardswish(x),
    ),
    "max pool 3×3, stride 2": (
        lambda x: zp.max_pool2d(x, 3, stride=2),
        lambda f, x: f.max_pool2d(x, 3, 2),
    ),
    "average pool 3×3, stride 2": (
        lambda x: zp.avg_pool2d(x, 3, stride=2),
        lambda f, x: f.avg_pool2d(x, 3, 2),
    ),
    "mean over H and W": (
        lambda x: zp.mean(x, axis=(1, 2)),
        lambda f, x: x.mean((2, 3)),
    ),
    "bilinear 2×": (
        lambda x: zp.resize(x, (2 * x.shape[1], 2 * x.shape[2])),
        lambda f, x: f.interpolate(x, scale_factor=2, mode="bilinear"),
    ),
}
#: Each file, with torchvision's name for its architecture.
NETWORKS = {"mobilenet_v2_1.0_224_int8.tflite": "mobilenet_v2", "resnet18_qdq.onnx": "resnet18"}
BATCHES = 1, 128


class Contestant(NamedTuple):
    call: Callable[[], object]
    wait: Callable[[], object]


def race(contestants: dict[str, Contestant], rounds: int = 7) -> dict[str, float]:
    """Seconds per call."""

    def turn(contestant: Contestant, calls: int) -> float:
        contestant.wait()
        start = time.perf_counter()
        for _ in range(calls):
            contestant.call()
        contestant.wait()
        return (time.perf_counter() - start) / calls

    counts = {name: 1 + int(0.02 / min(turn(c, 2), turn(c, 4))) for name, c in contestants.items()}
    turns = [
        {name: turn(c, counts[name]) for name, c in contestants.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(times[name] for times in turns) for name in contestants}


def on(device: str, function: Callable[..., object], *arguments: object) -> Contestant:
    return Contestant(functools.partial(function, *arguments), find_device(device).synchronize)


def print_row(*cells: object, header: bool = False) -> None:
    print("\n" * header + "| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def torch_compiled(function: Callable[..., Any], x: zp.QArray, out: zp.Quantization) -> Contestant:
    import torch

    def quantized(codes: Any) -> Any:
        real = function(torch.nn.functional, (codes.float() - Q.zero_point) * float(Q.scale))
        return (torch.round(real / float(out.scale)) + out.zero_point).clamp(-128, 127).char()

    torch.compiler.reset()
    codes = torch.from_numpy(x.codes).cuda().permute(0, 3, 1, 2)
    return Contestant(functools.partial(torch.compile(quantized), codes), torch.cuda.synchronize)


def operators(devices: list[str], shape: list[int], peer: bool) -> None:
    """The share of copy bandwidth counts the bytes of the input and of the result once each."""
    x = zp.QArray(np.random.default_rng(0).integers(-128, 128, shape, np.int8), Q)
    moved = {device: x.to(device) for device in devices}
    gpu, source = find_device(devices[0]), moved[devices[0]].codes.memory
    copy = on(devices[0], gpu.copy, gpu.allocate(x.size), source, x.size)
    print_row(f"int8 {shape}", "copy", *devices, *["torch.compile"] * peer, header=True)
    for name, (ours, theirs) in OPERATORS.items():
        wanted = ours(x)
        for device in devices:
            assert np.array_equal(ours(moved[device]).to("cpu").codes, wanted.codes), (name, device)
        contestants = {device: on(device, ours, moved[device]) for device in devices}
        if peer:
            contestants["torch.compile"] = torch_compiled(theirs, x, wanted.quant)
        times = race({"copy": copy, **contestants})
        rate = 2 * x.size / times.pop("copy")
        floor = (x.size + wanted.size) / rate
        cells = (f"{seconds * 1e6:.1f} µs, {floor / seconds:.0%}" for seconds in times.values())
        print_row(name, f"{rate / 1e12:.2f} TB/s", *cells)


def torch_graph(architecture: str, batch: int, *, folded: bool) -> Contestant:
    """The fp16, channels-last model in a CUDA graph, with batch normalisation `folded` or not."""
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.get_model(architecture).eval()
    layout = {"device": "cuda", "dtype": torch.half, "memory_format": torch.channels_last}
    model, x = (fuse(model) if folded else model).to(**layout), torch.randn(batch, 3, 224, 224)
    x, graph = x.to(**layout), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            model(x)
    graph.keeps_alive = model, x
    return Contestant(graph.replay, torch.cuda.synchronize)


def models(devices: list[str]) -> None:
    rng, peers = np.random.default_rng(0), {"PyTorch fp16": False, "with norms folded": True}
    print_row("model", "batch", *peers, *devices, header=True)
    for name, architecture in NETWORKS.items():
        loaded = {device: zp.load(MODELS / name, device=device) for device in ("cpu", *devices)}
        (info,) = loaded["cpu"].inputs
        for batch in BATCHES:
            x = rng.uniform(0, 255 if info.quant else 2, (batch, *info.shape[1:])).astype(
                info.dtype
            )
            (wanted,) = loaded["cpu"].run(x)
            contestants = {p: torch_graph(architecture, batch, folded=f) for p, f in peers.items()}
            for device in devices:
                moved = to_device(x, device)
                assert np.array_equal(loaded[device].run(moved)[0].to("cpu"), wanted), (
                    name,
                    device,
                )
                contestants[device] = on(device, loaded[device].run, moved)
            times = race(contestants)
            best = min(times[peer] for peer in peers)
            theirs = (f"{times[peer] * 1e3:.3f} ms" for peer in peers)
            ours = (f"{times[d] * 1e3:.3f} ms, {best / times[d]:.2f}×" for d in devices)
            print_row(name, batch, *theirs, *ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", nargs="+", default=["cuda", "opencl"])
    parser.add_argument("--only", choices=["operators", "models"])
    parser.add_argument("--shape", nargs=4, type=int, default=[256, 112, 112, 32], help="NHWC")
    parser.add_argument("--torch-compile", action="store_true", help="time it on the operators")
    options = parser.parse_args()
    print(*(f"{device}: {find_device(device).model}" for device in options.devices), sep="; ")
    if options.only != "models":
        operators(options.devices, options.shape, options.torch_compile)
    if options.only != "operators":
        models(options.devices)


if __name__ == "__main__":
    main()
