"""Race zeropoint against LiteRT, OpenVINO and ONNX Runtime on model files.

    python benchmarks/models.py MODEL_OR_FOLDER... --threads 1 2
    python benchmarks/models.py MODEL --measure startup
    python benchmarks/models.py FOLDER --json results.json --svg chart.svg

Without files it takes the models in $ZEROPOINT_TEST_DATA. The runtimes get the same inputs and
thread count and take turns; results are checked first, and the figures are medians.
Every measurement has a process of its own, so that no runtime's threads, caches or crashes
touch the next one.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from pathlib import Path

from chart import draw_speedups

import zeropoint as zp
from zeropoint.loaders import ARITHMETICS, ModelFile
from zeropoint.target import resolve_target
from zeropoint.tools.contest import OURS, excuse, hold_contest, sample_inputs, with_batch
from zeropoint.tools.machine import describe_machine
from zeropoint.tools.memory import resident_bytes
from zeropoint.tools.peers import PEERS, choose_peers, import_peer
from zeropoint.tools.timing import duration

CORPUS = Path(os.environ.get("ZEROPOINT_TEST_DATA", Path(__file__).parents[2] / "shared"), "models")
COLD = f"{OURS}, empty cache"
#: oneDNN's names for our x86 targets.
ONEDNN_ISA = {"avx2": "AVX2", "avx-vnni": "AVX2_VNNI", "avx512-vnni": "AVX512_CORE_VNNI"}


@dataclass(frozen=True)
class Case:
    path: Path
    target: str
    threads: int
    batch: int | None
    arithmetic: str

    def load(self):
        return zp.load(
            self.path, target=self.target, threads=self.threads, arithmetic=self.arithmetic
        )

    def inputs(self):
        source = ModelFile.open(self.path).parse()
        return sample_inputs(source.inputs, with_batch(source.default_shapes, self.batch))

    def start(self, peer, inputs):
        """Load the model in a peer, or else in zeropoint, and run it once. Returns both."""
        if peer is None:
            model = self.load()
            return model, model.run(*inputs)
        runner = peer.runner(self.path, inputs, self.threads)
        return runner, runner()


@dataclass
class Row:
    case: Case
    #: Seconds or bytes, by contestant.
    figures: dict = field(default_factory=dict)
    notes: dict = field(default_factory=dict)

    @property
    def ratio(self):
        """The best peer's figure over ours."""
        theirs = [figure for name, figure in self.figures.items() if name not in (OURS, COLD)]
        return min(theirs) / self.figures[OURS] if theirs and self.figures.get(OURS) else None


def in_process(method, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()


def latency(case, peers, options):
    """The median time of one call."""
    # A forked child has the libraries imported already, but none of their threads.
    method = "fork" if platform.system() == "Linux" else "spawn"
    for peer in peers:
        peer.library()
    return in_process(method, time_calls, case, peers, options)


def time_calls(case, peers, options):
    if options.same_isa and case.target in ONEDNN_ISA:
        os.environ["ONEDNN_MAX_CPU_ISA"] = ONEDNN_ISA[case.target]
    model, inputs = case.load(), case.inputs()
    ours = drop_in(case, inputs) if options.drop_in else None
    contest = hold_contest(model, inputs, peers, case.threads, options.seconds, ours)
    return Row(case, {name: t.median for name, t in contest.timings.items()}, contest.notes)


def drop_in(case, inputs):
    """The code that times a peer, with our drop-in in place of its library."""
    os.environ["ZEROPOINT_TARGET"] = case.target
    name = "litert" if ModelFile.open(case.path).format == "tflite" else "onnxruntime"
    peer = PEERS["litert-reference" if case.arithmetic == "litert" else name]
    return peer.prepare(import_peer(f"zeropoint.compat.{name}"), case.path, inputs, case.threads)


def startup(case, peers, options):
    """The time from load to first result, in a new process that has imported the library."""
    row, inputs = Row(case), case.inputs()
    with tempfile.TemporaryDirectory() as cache:
        row.figures[COLD] = in_process("spawn", time_start, case, None, inputs, cache)
        each_alone(row, peers, 3, time_start, inputs, cache)
    return row


def time_start(case, peer, inputs, cache):
    os.environ["ZEROPOINT_CACHE"] = cache
    if peer is not None:
        peer.library()
    start = time.perf_counter()
    held = case.start(peer, inputs)
    seconds = time.perf_counter() - start
    del held
    return seconds


def memory(case, peers, options):
    """The resident memory that the model adds to a process that already runs another.

    The other is the smallest model of the same format in its folder, if there is one.
    """
    others = (path for path in case.path.parent.glob(f"*{case.path.suffix}") if path != case.path)
    smallest = min(others, key=lambda path: path.stat().st_size, default=case.path)
    first = Case(smallest, case.target, case.threads, None, case.arithmetic)
    row, arguments = Row(case), (case.inputs(), first, first.inputs())
    in_process("spawn", added_bytes, case, None, *arguments)  # This fills the kernel cache.
    each_alone(row, peers, 1, added_bytes, *arguments)
    return row


def added_bytes(case, peer, inputs, first, first_inputs):
    held = [first.start(peer, first_inputs)]
    before = resident_bytes()
    held.append(case.start(peer, inputs))
    return resident_bytes() - before


def each_alone(row, peers, repeats, measure, *arguments):
    """Fill the row with the median of `measure`, taken in a new process each time."""
    file_format = ModelFile.open(row.case.path).format
    contestants = {OURS: None} | {p.title: p for p in peers if file_format in p.formats}
    figures = {name: [] for name in contestants}
    for _, (name, peer) in itertools.product(range(repeats), contestants.items()):
        try:
            figures[name].append(in_process("spawn", measure, row.case, peer, *arguments))
        except Exception as error:
            row.notes[name] = excuse(error)
    row.figures |= {name: statistics.median(values) for name, values in figures.items() if values}


MEASURES = {"latency": latency, "startup": startup, "memory": memory}


def report(cases, peers, options):
    """Measure the cases, and print a Markdown table as the rows come in."""
    varied = [key for key in ("target", "threads", "batch") if len(getattr(options, key)) > 1]
    names = [COLD] * (options.measure == "startup") + [OURS, *(peer.title for peer in peers)]
    show = (lambda size: f"{size / 1e6:.1f} MB") if options.measure == "memory" else duration
    print_cells(["Model", *map(str.capitalize, varied), *names, f"Best peer / {OURS}"])
    print_cells(["---"] + ["---:"] * (len(varied) + len(names) + 1))
    rows = []
    for case in cases:
        try:
            row = MEASURES[options.measure](case, peers, options)
        except (zp.Error, BrokenProcessPool) as error:
            row = Row(case, notes={OURS: " ".join(str(error).split())[:300]})
        figures = [show(row.figures[name]) if name in row.figures else "" for name in names]
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}×"
        print_cells([case.path.name, *(getattr(case, key) for key in varied), *figures, ratio])
        rows.append(row)
    print()
    ratios = {}
    for row in (row for row in rows if row.ratio and row.ratio > 0):
        setting = "".join(f", {key} {getattr(row.case, key)}" for key in varied)
        ratios.setdefault(setting, []).append(row.ratio)
    for setting, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"- Geometric mean of {len(values)}{setting}: {mean:.2f}×; lowest {min(values):.2f}×")
    notes = (f"- {r.case.path.name}, {name}: {n}" for r in rows for name, n in r.notes.items())
    print(*dict.fromkeys(notes), sep="\n")
    return rows


def print_cells(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", type=Path, default=[CORPUS], help="model files, or folders of them")
    add("--measure", choices=MEASURES, default="latency")
    add("--threads", nargs="+", type=int, default=[1])
    add("--target", nargs="+", default=[resolve_target().name])
    add("--batch", nargs="+", type=int, default=[None])
    add("--arithmetic", choices=ARITHMETICS, default="default")
    add("--against", nargs="*", default=["all"], help=f"all, or any of {', '.join(PEERS)}")
    add("--same-isa", action="store_true", help="race only OpenVINO, held to the x86 target")
    add("--drop-in", action="store_true", help="time the drop-ins in place of model.run")
    add("--seconds", type=float, default=0.3, help="per contestant and case (default: 0.3)")
    add("--json", type=Path, help="write the results here")
    add("--svg", type=Path, help="draw each model's speed-up here, for the first setting")
    return parser.parse_args()


def main():
    options = parse_arguments()
    peers = choose_peers(["openvino"] if options.same_isa else options.against)
    paths = [
        found
        for path in options.models
        for found in (sorted(path.iterdir()) if path.is_dir() else [path])
        if found == path or found.suffix in (".tflite", ".onnx")
    ]
    formats = {path.suffix.removeprefix(".") for path in paths}
    peers = [peer for peer in peers if formats & set(peer.formats)] or peers
    settings = list(itertools.product(options.target, options.threads, options.batch))
    cases = [Case(path, *setting, options.arithmetic) for setting in settings for path in paths]
    heading = describe_machine(peers)
    threads = ", ".join(map(str, options.threads))
    print(f"{heading}; target {', '.join(options.target)}; threads {threads}\n")
    rows = report(cases, peers, options)
    if options.json:
        results = {"machine": heading, "rows": [asdict(r) | {"ratio": r.ratio} for r in rows]}
        options.json.write_text(json.dumps(results, indent=1, default=str), encoding="utf-8")
    if options.svg:
        speedups = {row.case.path.stem: row.ratio for row in rows[: len(paths)] if row.ratio}
        title = f"Speed-up over the fastest peer, threads={options.threads[0]}"
        options.svg.write_text(draw_speedups(speedups, title), encoding="utf-8")
    return 0 if all(OURS in row.figures for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
