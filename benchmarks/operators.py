"""Race each operator against LiteRT, ONNX Runtime, PyTorch and OpenCV.

    pip install ".[dev]" torch opencv-python-headless
    python benchmarks/operators.py
    python benchmarks/operators.py resize pool --sizes 3KB 30MB --threads 2 --details

Every peer's result is checked before it is timed. An operator meets its target if, compiled, it
is twice as fast as the fastest peer, or takes at most 1.25 times as long as copying its data:
the inputs, or the result where that is larger.
"""

import argparse
import functools
import importlib.metadata
import statistics
import sys
from dataclasses import dataclass

import numpy as np
from operator_cases import INPUT, OPERATORS, OTHER
from operator_peers import Problem, cv2, stored
from operator_products import PRODUCTS

import zeropoint as zp
from zeropoint.tools.machine import describe_machine
from zeropoint.tools.timing import duration, race

SHAPES = {
    "3KB": (1, 13, 12, 19),
    "200KB": (1, 56, 56, 64),
    "230KB": (1, 57, 55, 72),
    "900KB": (1, 481, 641, 3),
    "30MB": (1, 1257, 1255, 19),
}
PEERS = {
    "LiteRT": "ai-edge-litert",
    "ONNX Runtime": "onnxruntime",
    "PyTorch": "torch",
    "OpenCV": None,
}
#: Peers round in their own ways, LiteRT's bilinear resize the most freely.
STEPS_ALLOWED = 8


@dataclass(frozen=True)
class Result:
    #: The median seconds of each contestant.
    times: dict
    #: The program's tables and working memory, and the size of its inputs and result, in bytes.
    extra: int
    tensors: int

    def speed_up(self, way="compiled"):
        return min(self.times[peer] for peer in PEERS if peer in self.times) / self.times[way]

    @property
    def near_floor(self):
        return self.times["compiled"] <= 1.25 * self.times["copy"]

    @property
    def meets_target(self):
        return self.speed_up() >= 2 or self.near_floor

    def __str__(self):
        mark = "" if self.speed_up() >= 2 else " ≈" if self.near_floor else " !"
        return f"{duration(self.times['compiled'])}, {self.speed_up():.1f}×{mark}"


def checked_peers(operator, problem):
    """The calls of the peers that run the problem and get it right, as {(peer, way): call}."""
    calls = {}
    for way, (peer, prepare) in enumerate(operator.peers):
        try:
            call, result = prepare(problem)
            error = np.abs(result.ravel().astype(np.float32) - problem.codes.ravel())
        except Exception as failure:  # Each library has its own types for what it cannot run.
            reason = str(failure).strip().partition("\n")[0][:100]
        else:
            wrong = np.mean(error > (STEPS_ALLOWED if problem.quant else 1e-3))
            reason = f"{wrong:.0%} of its result is wrong" if wrong > 0.05 else None
        if reason is None:
            calls[peer, way] = call
        else:
            print(
                f"{operator.name}, {problem.inputs[0].shape}: no {peer}: {reason}", file=sys.stderr
            )
    return calls


def measure(operator, shape, threads, seconds):
    """The result of the race, unless no peer can take part."""
    rng = np.random.default_rng(0)
    arrays = (zp.QArray(rng.integers(256, size=shape, dtype=np.uint8), q) for q in (INPUT, OTHER))
    inputs = [x.copy() for x in operator.inputs(*arrays)]
    program = zp.compile(lambda *x: operator.function(*x), *inputs, threads=threads)
    problem, out = Problem(inputs, operator.function(*inputs), threads), program(*inputs)
    np.testing.assert_array_equal(stored(out), problem.codes)
    if not (peers := checked_peers(operator, problem)):
        return None

    sizes = sum(x.nbytes for x in inputs), out.nbytes
    source = rng.integers(256, size=max(sizes), dtype=np.uint8)
    contestants = {
        "copy": functools.partial(np.copyto, np.empty_like(source), source),
        "direct": functools.partial(operator.function, *inputs),
        "compiled": functools.partial(program, *inputs, out=out),
        **peers,
    }
    times = {}
    for name, timing in race(contestants, seconds, rounds=3).items():
        name = name[0] if isinstance(name, tuple) else name
        times[name] = min(timing.median, times.get(name, np.inf))
    image = program._latest.executable.image
    extra = image.weights.block.nbytes + image.arena_bytes + image.threads * image.scratch_bytes
    return Result(times, extra, sum(sizes))


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_summary(results):
    compiled, direct = (
        statistics.geometric_mean(result.speed_up(way) for result in results)
        for way in ("compiled", "direct")
    )
    met = sum(result.meets_target for result in results)
    print(f"\nGeometric mean: {compiled:.1f}× compiled, {direct:.1f}× direct.", end=" ")
    print(f"{met} of {len(results)} cases meet the target.")
    if shares := [result.extra / result.tensors for result in results if result.tensors > 1 << 19]:
        print(f"Extra memory: at most {max(shares):.1%} of tensors of half a megabyte or more.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="only operators whose name holds one of these")
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.02, help="for each contestant")
    parser.add_argument("--details", action="store_true", help="show every contestant's time")
    options = parser.parse_args()
    zp.set_threads(options.threads)

    versions = (
        f"{peer} {importlib.metadata.version(package) if package else cv2.__version__}"
        for peer, package in PEERS.items()
    )
    print(f"{describe_machine()}, {', '.join(versions)}; {options.threads} thread(s)\n")
    print(
        "Compiled time and speed-up over the fastest peer. ≈: within 1.25× of a copy; !: missed.\n"
    )
    shapes = {"×".join(map(str, SHAPES[size][1:])): SHAPES[size] for size in options.sizes}
    contestants = ["copy", "direct", *PEERS]
    columns = ["input", "compiled", *contestants, "extra memory"] if options.details else shapes
    print_row("operator", *columns)
    print("|---|" + "--:|" * len(columns))
    results = []
    for operator in OPERATORS + PRODUCTS:
        if options.words and not any(word in operator.name for word in options.words):
            continue
        row = {
            label: measure(operator, shape, options.threads, options.seconds)
            for label, shape in shapes.items()
            if np.prod(shape) <= operator.most_bytes
        }
        results += filter(None, row.values())
        if not options.details:
            print_row(operator.name, *(str(row.get(label) or "") for label in shapes))
        for label, result in row.items():
            if result and options.details:
                times = (
                    duration(result.times[c]) if c in result.times else "" for c in contestants
                )
                print_row(operator.name, label, str(result), *times, f"{result.extra / 1e3:.0f} KB")
    if results:
        print_summary(results)


if __name__ == "__main__":
    main()
