"""Arrays on a device, direct calls and programs on them, and what goes wrong."""

import functools
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zeropoint as zp
from tests.api.operators import test_edge_cases as edge_cases
from tests.support import data_file, new_input, random_array
from zeropoint.api.devices import Options
from zeropoint.compiler.gpu import compile_for_gpu
from zeropoint.ir import Graph, evaluate
from zeropoint.kernels.gpu.table import CANDIDATES
from zeropoint.ops.elementwise import Unary
from zeropoint.ops.reduce import Reduce
from zeropoint.runtime.gpu.array import DeviceArray
from zeropoint.runtime.gpu.device import find_device
from zeropoint.runtime.gpu.executable import GpuExecutable

Q = zp.Quantization(0.05, 3)


def codes(rng, *shape, quant=Q):
    return zp.QArray(random_array(rng, zp.Spec(shape, np.int8)), quant)


def assert_same(found, wanted, device):
    assert found.device == device
    assert getattr(found, "quant", None) == getattr(wanted, "quant", None)
    found, wanted = (getattr(x, "codes", x) for x in (found.to("cpu"), wanted))
    np.testing.assert_array_equal(found, wanted, strict=True)


def python(code, **environment):
    run = subprocess.run(
        [sys.executable, "-c", f"import numpy as np, zeropoint as zp\n{code}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return run.stdout + run.stderr


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_arrays_move_there_and_back(device, rng, shape):
    x = codes(rng, *shape).transpose()
    moved = x.to(device)
    assert (moved.shape, moved.dtype) == (x.shape, x.dtype)
    assert moved.to(device).codes is moved.codes
    assert_same(moved, x, device)
    assert_same(zp.relu(moved), zp.relu(x), device)
    assert_same(pickle.loads(pickle.dumps(moved)), x, "cpu")
    with pytest.raises(zp.Error, match=r"fetch it with \.to\('cpu'\)"):
        np.asarray(moved.codes)


CALLS = {
    "table": lambda x: zp.hard_swish(x, quant=zp.Quantization(0.04, -5)),
    "pool": lambda x: zp.avg_pool2d(x, 3, stride=2, padding=1, layout="NCHW"),
    "argmax": lambda x: zp.argmax(x, axis=1),
    "slices": lambda x: zp.concatenate([x[:, 1:3], x[:, ::-2]], axis=1),
    "with a number": lambda x: x * 0.5,
    "with a host array": lambda x: x + zp.quantize(np.arange(8.0)),
    "real values": lambda x: x.dequantize(),
    "matmul": lambda x: zp.matmul(x, x.transpose(0, 1, 3, 2), dtype=np.int32),
    "conv": lambda x: zp.conv2d(x, x[:, :3, :3], padding=1, quant=zp.Quantization(2.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_operators_run_where_their_inputs_live(device, rng, name):
    for _ in range(3):
        x = codes(rng, 2, 6, 5, 8)
        wanted = zp.compile(CALLS[name], x, device="reference")(x)
        assert_same(CALLS[name](x.to(device)), wanted, device)


def assert_as_the_reference(calls, device):
    """One program makes all the calls, since each costs OpenCL a build."""

    def every_call(*arrays):
        remaining = iter(arrays)
        return [call(*(next(remaining) for _ in given)) for call, given in calls.values()]

    arrays = [x for _, given in calls.values() for x in given]
    program = zp.compile(every_call, *arrays, device=device)
    assert "host" not in [step.kernel for step in program.explain()]
    wanted = zp.compile(every_call, *arrays, device="reference")(*arrays)
    for name, *pair in zip(calls, program(*arrays), wanted, strict=True):
        np.testing.assert_array_equal(*(getattr(x, "codes", x) for x in pair), name, strict=True)


def test_the_edge_cases(device):
    assert_as_the_reference({name: case[:2] for name, case in edge_cases.CASES.items()}, device)


def test_the_vectors_of_arm_compute_library(device):
    calls = {}
    for name, case in json.loads(data_file("vectors", "index.json").read_text()).items():
        array = np.load(data_file("vectors", f"{name}.npz"))["input"]
        quant = case.get("output_quant") and zp.Quantization(**case["output_quant"])
        call = functools.partial(getattr(zp, case["call"]), **case["arguments"], quant=quant)
        calls[name] = call, [zp.QArray(array, zp.Quantization(**case["input_quant"]))]
    assert_as_the_reference(calls, device)


def test_sizes_ratios_scales_and_zero_points_are_arguments(device, rng, monkeypatch):
    gpu, keys = find_device(device), []
    record = gpu.record
    monkeypatch.setattr(gpu, "record", lambda ds: keys.extend(d.key for d in ds) or record(ds))
    for size, target, quant in [(9, (13, 20), Q), (14, (11, 6), zp.Quantization(0.7, -40))]:
        x = codes(rng, size // 4, size, size + 2, 32, quant=quant)
        for call in (
            zp.sigmoid,
            lambda x, target=target: zp.resize(x, target),
            lambda x: zp.avg_pool2d(x, 3, stride=2),
            lambda x: zp.mean(x, axis=(1, 2)),
        ):
            assert_same(call(x.to(device)), call(x), device)
    assert len(keys) == 8
    assert keys[:4] == keys[4:]


def test_out_may_be_anywhere_even_the_input(device, rng):
    x = codes(rng, 4, 100)
    wanted = zp.relu(x)
    for out in (codes(rng, 4, 100), codes(rng, 4, 100).to(device)):
        assert zp.relu(x.to(device), out=out) is out
        assert_same(out, wanted, out.device)
    moved = x.to(device)
    assert_same(zp.relu(moved, out=moved), wanted, device)


def test_a_program_takes_either_kind_of_array_from_many_threads(device, rng):
    def block(x):
        return zp.mean(zp.hard_swish(zp.max_pool2d(x, 3, stride=2)), axis=(1, 2))

    inputs = [codes(rng, 2, 9, 9, 16) for _ in range(24)]
    program = zp.compile(block, inputs[0], device=device)
    assert [step.kernel for step in program.explain()] == ["max_pool", "reduce_sum"]
    places = ["cpu", device] * 12
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x, place: program(x.to(place)), inputs, places))
    for x, place, result in zip(inputs, places, results, strict=True):
        assert_same(result, block(x), place)
    with pytest.raises(zp.Error, match=f"compile with device='{device}'"):
        zp.compile(block, inputs[0])(inputs[0].to(device))


def test_a_node_without_a_kernel_runs_on_the_host_and_says_so(gpu, rng):
    graph = Graph()
    x = graph.add(Unary("square"), new_input(graph, (5, 9), np.int8, Q))
    graph.outputs = [graph.add(Unary("tanh"), graph.add(Reduce("mean", (1,)), x))]
    program = compile_for_gpu(
        graph, gpu.target, table=[c for c in CANDIDATES if c.op is not Reduce]
    )
    assert [step.kernel for step in program.steps] == ["lookup_table", "host", "lookup_table"]
    array = codes(rng, 5, 9).codes
    found = GpuExecutable(program, gpu, Options().prepare)(array)
    np.testing.assert_array_equal(found, evaluate(graph, [array]))


def test_a_second_process_builds_nothing(device, tmp_path):
    driver = device.partition(":")[0]
    x = f"zp.QArray(np.int8([-4, 5]), zp.Quantization(1)).to({device!r})"
    run = f"print(zp.relu({x}).to('cpu').codes)"
    forbid = (
        f"import zeropoint.runtime.gpu.{driver} as d; d.print_program = d.compile_to_ptx = None\n"
    )
    for code in (run, forbid + run):
        assert python(code, ZEROPOINT_CACHE=str(tmp_path)) == "[0 5]\n"


def test_too_little_memory(device):
    gpu = find_device(device)
    with pytest.raises(zp.DeviceError, match=r"has no room for .* use a smaller batch"):
        DeviceArray(gpu, (gpu.memory_bytes + 1,), np.dtype("int8"))


def test_a_device_that_does_not_exist(device, rng):
    with pytest.raises(zp.DeviceError, match=f"choose from '{device}'"):
        codes(rng, 3).to(device.replace(":0", ":99"))
    with pytest.raises(ValueError, match="device must be"):
        codes(rng, 3).to("gpu")


@pytest.mark.parametrize(("driver", "module"), [("cuda", "cuda"), ("opencl", "pyopencl")])
def test_a_missing_extra(driver, module):
    code = f"import sys; sys.modules[{module!r}] = None; zp.quantize(np.ones(2)).to({driver!r})"
    assert f"pip install 'zeropoint[{driver}]'" in python(code)


@pytest.mark.parametrize(
    ("driver", "module", "advice"),
    [("cuda", "cuda.bindings", "nvidia-smi"), ("opencl", "pyopencl", "pocl-opencl-icd")],
)
def test_a_missing_driver(tmp_path, driver, module, advice):
    pytest.importorskip(module)
    code = f"zp.compile(zp.relu, np.ones(2, np.float32), device={driver!r})"
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    assert advice in python(code, **hidden)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_is_told_to_spawn(device):
    code = f"""import os
x = zp.QArray(np.int8([1]), zp.Quantization(1)); x.to({device!r})
if os.fork() == 0:
    try: x.to({device!r})
    except zp.DeviceError as error: print(error, flush=True)
    os._exit(0)
os.wait()"""
    assert "'spawn'" in python(code)
