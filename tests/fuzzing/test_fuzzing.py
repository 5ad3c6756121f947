import collections
import sys

import pytest

from tests.support import data_file


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux's resource limits")
def test_mutated_models_run_or_are_refused():
    from tests.fuzzing.harness import GOOD, fuzz

    data_file("models")
    results = list(fuzz(range(300)))
    assert [result for result in results if result[1] not in GOOD] == []
    counts = collections.Counter(outcome for _, outcome, _ in results)
    assert min(counts["ran"], counts["refused"]) > 30, counts
