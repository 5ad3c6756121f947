"""Fuzz both loaders through to a run. Faults are printed, and set the exit status."""

import argparse
import collections
import os
import sys
import tempfile
from pathlib import Path

from tests.fuzzing.harness import GOOD, fuzz
from tests.fuzzing.mutations import make_case

#: A fresh process takes over after this many cases, so that they do not share the memory cap.
BATCH = 2000

parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
parser.add_argument("--cases", type=int, default=100_000)
parser.add_argument("--seed", type=int, default=0, help="the first case; each has the next seed")
parser.add_argument("--operators", action="store_true", help="mutate one-operator models")
parser.add_argument("--compare", action="store_true", help="check results against the reference")
parser.add_argument("--save", type=Path, help="a folder for the files that show a fault")
options = parser.parse_args()

counts = collections.Counter()
seeds = range(options.seed, options.seed + options.cases)
with tempfile.TemporaryDirectory() as cache:
    os.environ["ZEROPOINT_CACHE"] = cache
    for start in range(0, len(seeds), BATCH):
        batch = fuzz(seeds[start:][:BATCH], operators=options.operators, compare=options.compare)
        for seed, outcome, details in batch:
            counts[outcome] += 1
            if outcome not in GOOD or outcome == "out of memory":
                name, data = make_case(seed, options.operators)
                print(f"=== {outcome}: seed {seed}, from {name}\n{details}", flush=True)
                if options.save:
                    options.save.mkdir(parents=True, exist_ok=True)
                    (options.save / f"{seed}-{name}").write_bytes(data)
        print(f"=== {counts.total():,} cases: {dict(counts)}", flush=True)
sys.exit(any(outcome not in GOOD for outcome in counts))
