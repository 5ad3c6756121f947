"""Every CUDA kernel compiles to PTX for each generation of cards, with no card or toolkit."""

import shutil
import subprocess

import numpy as np
import pytest

import zeropoint as zp
from tests.arrays import random_codes
from zeropoint.api.tracing import Encoding, Trace
from zeropoint.codegen.llvm.nvptx import compile_to_ptx
from zeropoint.compiler.gpu import compile_for_gpu
from zeropoint.kernels.gpu.table import CANDIDATES
from zeropoint.ops.exact import ExactBilinear
from zeropoint.ops.movement import Gather
from zeropoint.target.gpu import GpuTarget

Q, OTHER = zp.Quantization(0.05, 3), zp.Quantization(0.2, -9)


def graph_of_every_kernel(rng):
    trace = Trace()
    x, y = (trace.input(zp.Spec((1, 8, 8, 16), np.int8, Q)) for _ in "xy")
    wide, same = trace.input(zp.Spec((1, 8, 8, 16), np.int16, Q)), Encoding(x.dtype, Q)
    results = [
        zp.conv2d(x, random_codes(rng, (8, 5, 5, 16)), quant=Q),
        zp.conv2d(x, random_codes(rng, (16, 3, 3, 1)), groups=16, quant=Q),
        zp.conv2d(wide, random_codes(rng, (8, 1, 1, 16)), quant=Q),
        *(zp.matmul(a[0, 0], a[0, 1].transpose(), quant=Q) for a in (x, wide)),
        *(pool(x, 2) for pool in (zp.max_pool2d, zp.avg_pool2d, zp.l2_pool2d)),
        *zp.max_pool2d(x, 3, quant=OTHER, return_indices=True),
        *(reduce(x, 1) for reduce in (zp.mean, zp.max, zp.argmax)),
        zp.prod(x, 1, quant=Q),
        zp.resize(x, (9, 9), "nearest"),
        *(zp.resize(x, (9, 9), quant=quant) for quant in (Q, OTHER)),
        x.then(ExactBilinear((9, 9), False, True), to=same),
        x.then(Gather(1), trace.input(zp.Spec((3,), np.int32)), to=same),
        *(function(x) for function in (zp.softmax, zp.relu, zp.sigmoid)),
        *(x + y, x * y[:, :1], x, x[:, ::2], x.transpose(0, 3, 1, 2)),
        zp.concatenate([trace.input(zp.Spec((3, 9999), np.int8, Q)) for _ in "ab"], 1),
        zp.avg_pool2d(x, 8),
        zp.concatenate([x, y], 3)[..., 3:21],
        zp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))),
    ]
    return trace.graph.computing(result.tensor for result in results)


@pytest.mark.parametrize("capability", [50, 75, 80, 90])
def test_every_kernel_compiles(rng, tmp_path, capability):
    target = GpuTarget(capability=capability, tensor_cores=capability >= 80)
    program = compile_for_gpu(graph_of_every_kernel(rng), target)
    unused = "dot4" if target.tensor_cores else "tensor_cores"
    names = {candidate.name for candidate in CANDIDATES}
    assert names - {step.kernel for step in program.steps} == {
        "host",
        f"conv_{unused}",
        f"matmul_{unused}",
    }

    for call in program.calls:
        kernel, ptx = program.steps[call.step].kernel, compile_to_ptx(call.function, target)
        assert ".entry" in ptx
        assert ("mma.sync" in ptx) == kernel.endswith("tensor_cores")
        assert "dp4a" in ptx or capability < 61 or not kernel.endswith("dot4")
        # Without its rounding named, the driver may fuse or approximate an operation.
        assert not any(f"{op}.f32" in ptx for op in ("add", "sub", "mul", "approx", "full", "ftz"))
        if capability == 90 and shutil.which("ptxas"):
            (tmp_path / "k.ptx").write_text(ptx)
            subprocess.run(["ptxas", "-arch=sm_90", "-O0", "k.ptx"], cwd=tmp_path, check=True)
