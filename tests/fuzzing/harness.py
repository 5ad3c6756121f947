"""Run cases in a subprocess under caps, which is replaced whenever one of them kills it."""

import faulthandler
import json
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import zeropoint as zp
from tests.fuzzing.mutations import make_case

MEMORY_BYTES = 4 * 2**30
#: Processor time, so that a busy machine does not look like a hang. The clock catches deadlocks.
CPU_SECONDS, CLOCK_SECONDS = 30, 900
#: A model whose inputs are larger than this is loaded, but not run.
MAX_INPUT_ELEMENTS = 2**22

#: A valid model may need more memory than the cap, and then raises `MemoryError`.
GOOD = ("ran", "loaded", "refused", "out of memory")


def fuzz(seeds, *, operators=False, compare=False):
    """For each seed of a range: (seed, outcome, details). Outcomes not in `GOOD` are faults."""
    while seeds:
        job = json.dumps([seeds.start, seeds.stop, operators, compare])
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(
                [sys.executable, "-m", __name__, job],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                cwd=Path(__file__).parents[2],
                stdout=subprocess.PIPE,
                stderr=errors,
            ) as worker,
        ):
            for line in worker.stdout:
                yield seeds[0], *json.loads(line)
                seeds = seeds[1:]
            status = worker.wait()
            if seeds:
                errors.seek(0)
                outcome = "hang" if status == -signal.SIGPROF else "crash"
                yield seeds[0], outcome, f"exit status {status}\n{errors.read()[:4000]}"
                seeds = seeds[1:]


def try_model(data, compare):
    model = zp.load(data, threads=1)
    shapes = [[1 if size is None else size for size in info.shape] for info in model.inputs]
    if sum(map(math.prod, shapes)) > MAX_INPUT_ELEMENTS:
        return "loaded"
    rng = np.random.default_rng(0)
    arrays = [
        (rng.normal(0, 3, shape) if info.dtype.kind == "f" else rng.integers(-128, 128, shape))
        for info, shape in zip(model.inputs, shapes, strict=True)
    ]
    arrays = [np.asarray(a).astype(i.dtype) for a, i in zip(arrays, model.inputs, strict=True)]
    results = model.run(*arrays)
    if compare:
        expected = zp.load(data, device="reference").run(*arrays)
        for result, wanted in zip(results, expected, strict=True):
            tolerance = 2e-3 * (wanted.dtype.kind == "f")
            np.testing.assert_allclose(result, wanted, tolerance, tolerance, strict=True)
    return "ran"


def work(start, stop, operators, compare):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    # The signal's default action ends the process, even in native code.
    faulthandler.register(signal.SIGPROF, chain=True)
    for seed in range(start, stop):
        _, data = make_case(seed, operators)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        faulthandler.dump_traceback_later(CLOCK_SECONDS, exit=True)
        try:
            with warnings.catch_warnings(action="error"):
                result = try_model(data, compare), ""
        except zp.Error as error:
            result = "refused", str(error)[:200]
        except MemoryError:
            result = "out of memory", traceback.format_exc()
        except Exception:
            result = "exception", traceback.format_exc()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    work(*json.loads(sys.argv[1]))
