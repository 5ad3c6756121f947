"""Time a model on each x86 target, beside OpenVINO held to the same instruction set.

python benchmarks/targets.py [MODEL] [--targets avx2 ...]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import zeropoint as zp
from zeropoint.target import host_cpu, host_targets
from zeropoint.tools.peers import PEERS
from zeropoint.tools.timing import duration, race

DATA = Path(os.environ.get("ZEROPOINT_TEST_DATA", Path(__file__).parents[2] / "shared"))
#: oneDNN's name for each target.
LIMITS = {
    "amx": "AVX512_CORE_AMX",
    "avx512-vnni": "AVX512_CORE_VNNI",
    "avx-vnni": "AVX2_VNNI",
    "avx2": "AVX2",
}


def print_row(path: Path, target: str, seconds: float) -> None:
    model, rng = zp.load(path, target=target, threads=1), np.random.default_rng(0)
    shapes = ([size or 1 for size in info.shape] for info in model.inputs)
    inputs = [
        rng.integers(0, 256, shape).astype(info.dtype)
        for shape, info in zip(shapes, model.inputs, strict=True)
    ]
    np.testing.assert_equal(model.run(*inputs), zp.load(path, device="reference").run(*inputs))
    peer = PEERS["openvino"].runner(path, inputs, 1)
    times = race({"ours": lambda: model.run(*inputs), "peer": peer}, seconds, rounds=10)
    ours, theirs = times["ours"].median, times["peer"].median
    print(f"| `{target}` | {duration(ours)} | {duration(theirs)} | {theirs / ours:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    default = DATA / "models" / "mobilenet_v2_1.0_224_int8.tflite"
    parser.add_argument("model", nargs="?", type=Path, default=default)
    runnable = [name for name in LIMITS if name in host_targets()]
    parser.add_argument("--targets", nargs="+", choices=runnable, default=runnable)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each contestant")
    parser.add_argument("--row", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.row:
        print_row(options.model, options.row, options.seconds)
        return
    print(f"{options.model.name}, one thread of {host_cpu().name} ({host_cpu().model})\n")
    print(f"| Target | zeropoint | OpenVINO {PEERS['openvino'].version} | Speed-up |")
    print("|---|--:|--:|--:|", flush=True)
    for target in options.targets:
        # oneDNN reads its limit once, so each target gets a process of its own.
        environment = os.environ | {"ONEDNN_MAX_CPU_ISA": LIMITS[target]}
        subprocess.run([sys.executable, *sys.argv, "--row", target], env=environment, check=True)


if __name__ == "__main__":
    main()
