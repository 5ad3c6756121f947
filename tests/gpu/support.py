"""Compare GPU programs with the reference."""

import numpy as np

from tests.gpu.simulator import SimulatedDevice
from tests.support import random_array
from zeropoint.api.devices import Options
from zeropoint.codegen.llvm.nvptx import compile_to_ptx
from zeropoint.compiler.gpu import Dispatch, compile_for_gpu
from zeropoint.ir import evaluate
from zeropoint.kernels.gpu.table import CANDIDATES
from zeropoint.runtime.gpu.executable import GpuExecutable


def check(graph, gpu, rng, *, arrays=None, kernel=None, tolerance=None, specialised=True):
    """Run the graph with no node on the host, and compare. Returns the kernels' names.

    What the simulator runs is what a card would, so that is compiled to PTX as well.
    """
    arrays = arrays or [random_array(rng, tensor.spec) for tensor in graph.inputs]
    table = sorted(CANDIDATES, key=lambda candidate: candidate.name != kernel)
    program = compile_for_gpu(graph, gpu.target, specialised=specialised, table=table)
    assert all(isinstance(call, Dispatch) for call in program.calls), program.steps
    if isinstance(gpu, SimulatedDevice):
        for function in {call.key: call.function for call in program.calls}.values():
            assert ".entry" in compile_to_ptx(function, gpu.target)
    results = GpuExecutable(program, gpu, Options().prepare)(*arrays)
    for i, (result, wanted) in enumerate(zip(results, evaluate(graph, arrays), strict=True)):
        where = f"output {i} of\n{graph}\n{program.steps}"
        if tolerance is not None and wanted.dtype.kind in "fc":
            limit = max(tolerance, 2 * np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(result, wanted, rtol=limit, atol=limit, err_msg=where)
        else:
            np.testing.assert_array_equal(result, wanted, where, strict=True)
    return [step.kernel for step in program.steps]
