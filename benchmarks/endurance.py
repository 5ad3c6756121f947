"""Check that a service can live with zeropoint: flat memory, linear growth, polite threads.

    python benchmarks/endurance.py                 # everything, in about two minutes
    python benchmarks/endurance.py growth threads

The network is made here: residual blocks of a 1×1 and a depthwise convolution, in ONNX's QDQ
form with a free batch and image size. Memory is read from /proc, so this needs Linux.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import zeropoint as zp
from zeropoint.target import system
from zeropoint.tools.machine import describe_machine
from zeropoint.tools.memory import resident_bytes
from zeropoint.tools.timing import duration

CHANNELS = 64


def write_network(folder, blocks):
    rng, nodes, constants = np.random.default_rng(0), [], []

    def add(kind, *inputs, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(kind, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def qdq(x):
        encoding = np.float32(rng.uniform(0.04, 0.06)), np.uint8(128)
        return add("DequantizeLinear", add("QuantizeLinear", x, *encoding), *encoding)

    def conv(x, *shape, **attributes):
        weights = rng.integers(-127, 128, (CHANNELS, *shape), np.int8)
        return qdq(add("Conv", x, add("DequantizeLinear", weights, np.float32(2e-3)), **attributes))

    x = qdq("x")
    for _ in range(blocks):
        y = conv(conv(x, CHANNELS, 1, 1), 1, 3, 3, group=CHANNELS, pads=[1] * 4)
        x = qdq(add("Add", x, y))
    add("GlobalAveragePool", x)
    edges = (
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", CHANNELS, "h", "w"])],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
    )
    graph = helper.make_graph(nodes, "blocks", *edges, constants)
    path = Path(folder) / f"{blocks}.onnx"
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()
    )
    return path


def picture(batch=1, height=56, width=56):
    return np.random.default_rng(1).standard_normal((batch, CHANNELS, height, width), np.float32)


def call_time(model, x, seconds=0.2):
    number = max(1, int(seconds / 7 / timeit.timeit(lambda: model.run(x), number=1)))
    return float(np.median(timeit.repeat(lambda: model.run(x), number=number, repeat=7))) / number


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def table(*headings):
    row(*headings)
    row("---", *["---:"] * (len(headings) - 1))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def megabytes(size):
    return f"{size / 1e6:.1f} MB"


def drift(path, kind, count):
    """Resident memory after a tenth of the rounds, after half, and after all."""
    x, options = picture(1, 4, 4) if kind == "runs" else picture(), {"threads": 2}
    source = path.read_bytes() if kind == "loads from bytes" else path
    model, levels = zp.load(source, **options) if kind == "runs" else None, []
    for done in range(1, count + 1):
        (model or zp.load(source, **options)).run(x)
        if done in (count // 10, count // 2, count):
            levels.append(resident_bytes())
    return levels


def memory(folder):
    path = write_network(folder, 2)
    table("Resident memory over", "After 10%", "After 50%", "After all")
    for kind, count in (("runs", 100_000), ("loads", 1000), ("loads from bytes", 1000)):
        row(f"{count:,} {kind}", *map(megabytes, alone(drift, path, kind, count)))


def costs(path, shape):
    """The seconds to load without a stored plan and to run, the memory kept, and its peak."""
    x = picture(*shape)
    zp.load(write_network(path.parent, 1), threads=1).run(picture(1, 8, 8))
    before, start = resident_bytes(), time.process_time()
    model = zp.load(path.read_bytes(), threads=1)
    model.run(x)
    loading = time.process_time() - start
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return loading, call_time(model, x), resident_bytes() - before, peak


def growth(folder):
    table("Case", "Load, CPU time", "Run", "Memory added", "Peak of the process")
    cases = {
        "20 blocks, 1 image of 56×56": (20, (1, 56, 56)),
        "10× the batch": (20, (10, 56, 56)),
        "100× the batch": (20, (100, 56, 56)),
        "10× the area": (20, (1, 177, 177)),
        "100× the area": (20, (1, 560, 560)),
        "10× the nodes": (200, (1, 56, 56)),
        "100× the nodes": (2000, (1, 56, 56)),
    }
    for name, (blocks, shape) in cases.items():
        loading, run, *sizes = alone(costs, write_network(folder, blocks), shape)
        row(name, duration(loading), duration(run), *map(megabytes, sizes))


def spin(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def threads(folder):
    path, x, cores = write_network(folder, 20), picture(), system.usable_cores()
    table(
        f"Threads on {cores} cores", "Run", "Run, every core busy elsewhere", "CPU time when idle"
    )
    for count in sorted({1, cores, 2 * cores, 8 * cores}):
        model = zp.load(path, threads=count)
        model.run(x)
        free, start = call_time(model, x), time.process_time()
        time.sleep(0.5)
        idle = (time.process_time() - start) / 0.5
        hogs = [multiprocessing.Process(target=spin, args=(60,)) for _ in range(cores)]
        for hog in hogs:
            hog.start()
        crowded = call_time(model, x, 1)
        for hog in hogs:
            hog.kill()
            hog.join()
        row(count, duration(free), duration(crowded), f"{idle:.2%}")


def main():
    parts = {part.__name__: part for part in (memory, growth, threads)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=[*parts, []], metavar="PART")
    chosen = parser.parse_args().parts or parts
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ZEROPOINT_CACHE"] = str(Path(folder) / "cache")
        for name in chosen:
            print()
            parts[name](folder)


if __name__ == "__main__":
    main()
