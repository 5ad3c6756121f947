"""Exported models, linked by a C compiler and run natively or in qemu."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zeropoint as zp
from tests.emulation.machines import COMPILER, HOST, MACHINES, require_tools
from tests.support import data_file, random_array
from tests.tflite_writer import Writer
from zeropoint.api.export import export

DRIVER = Path(__file__).with_name("driver.c")
MODELS = ("mlperf_resnet8_int8.tflite", "mobilenet_v1_0.25_128_uint8.tflite", "micro_kws_qdq.onnx")
STRICT = "-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"
FOREIGN = "aarch64-linux" if HOST.arch == "x86_64" else "x86_64-linux"

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux"
)


def link(source, folder, compiler="gcc"):
    """With the C library alone: not even the compiler's own support library."""
    libraries = "-nodefaultlibs", "-lm", "-lc"
    objects = list(folder.glob("*.o"))
    command = compiler, *STRICT, "-I", folder, source, *objects, *libraries, "-o", folder / "run"
    subprocess.run(command, check=True)
    return folder / "run"


@functools.cache
def reference_calls(name):
    """Three runs of the reference in a row, each as its inputs and its outputs."""
    model, rng = zp.load(data_file("models", name), device="reference"), np.random.default_rng(0)
    specs = [zp.Spec([size or 1 for size in info.shape], info.dtype) for info in model.inputs]
    feeds = [[random_array(rng, spec) for spec in specs] for _ in range(3)]
    return [(inputs, model.run(*inputs)) for inputs in feeds]


def check_model(name, folder, target, compiler="gcc", emulator=()):
    export(data_file("models", name), folder / "net.o", target=target)
    command, calls = [*emulator, link(DRIVER, folder, compiler)], reference_calls(name)
    command += [str(array.nbytes) for arrays in calls[0] for array in arrays]
    feed = b"".join(array.tobytes() for inputs, _ in calls for array in inputs)
    answer = subprocess.run(command, input=feed, stdout=subprocess.PIPE, check=True).stdout
    assert answer == b"".join(array.tobytes() for _, outputs in calls for array in outputs)


def test_a_model_on_each_target_of_the_host(tmp_path, target):
    check_model(MODELS[0], tmp_path, target.name)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("machine", ["cortex-a53", "neoverse-n1", "max", "sve-128", "sve-256"])
def test_models_on_arm(tmp_path, machine, name):
    machine = MACHINES[machine]
    machine.require()
    tools = () if machine.native else (COMPILER, machine.emulator)
    check_model(name, tmp_path, machine.target.name, *tools)


@pytest.mark.skipif(HOST.arch != "x86_64", reason="needs a C library for x86")
@pytest.mark.parametrize(("target_name", "cpu"), [("generic", "qemu64"), ("avx2", "Haswell")])
def test_older_x86_cpus_meet_no_instruction_that_they_lack(tmp_path, target_name, cpu):
    require_tools("qemu-x86_64")
    check_model(MODELS[1], tmp_path, target_name, emulator=("qemu-x86_64", "-cpu", cpu))


def test_a_stateful_model_keeps_its_state_in_the_callers_block(tmp_path):
    check_model("dtln_lstm_int8.tflite", tmp_path, None)
    assert "NET_STATE_BYTES" in (tmp_path / "net.h").read_text()


def relu_model(shape=(1, 40), name="x"):
    writer, quant = Writer(), zp.Quantization(0.1, -3)
    x, y = writer.input(shape, np.int8, quant, name=name), writer.tensor(shape, np.int8, quant)
    writer.add("RELU", [x], [y])
    return writer.finish(y)


def test_the_header_describes_tensors_and_their_names_stay_text(tmp_path):
    name = '*/ "); puts("é\n#error ??/\\ %s\t7'
    export(relu_model((2, 20), name), tmp_path / "net.o")
    driver = link(DRIVER.with_name("describe.c"), tmp_path)
    facts, text = subprocess.check_output([driver]).decode().split("\n", 1)
    assert facts.split() == ["2", "2", "20", "40", "1", f"{np.float32(0.1):.12f}", "-3"]
    assert text == name


def test_names_follow_the_stem_and_two_models_link_together(tmp_path):
    written = [export(relu_model(), tmp_path / name) for name in ("net.o", "2nd model-v1.5.o")]
    assert [result.function for result in written] == ["net_run", "model_2nd_model_v1_5_run"]
    assert "MODEL_2ND_MODEL_V1_5_WORKSPACE_BYTES" in written[1].header_file.read_text()
    assert link(DRIVER, tmp_path).exists()


@pytest.mark.parametrize(
    ("name", "triple", "start"),
    [
        ("neon", None, b"\x7fELF"),
        ("generic", "aarch64-none-elf", b"\x7fELF"),
        ("sve2", "aarch64-linux-android", b"\x7fELF"),
        ("neon-i8mm", "arm64-apple-macos13", b"\xcf\xfa\xed\xfe\x0c"),
        ("avx2", "x86_64-apple-darwin", b"\xcf\xfa\xed\xfe\x07"),
        ("avx2", "x86_64-pc-windows-msvc", b"\x64\x86"),
        ("avx512-vnni", "x86_64-w64-mingw32", b"\x64\x86"),
        ("neon-dotprod", "aarch64-windows", b"\x64\xaa"),
    ],
)
def test_each_system_gets_its_own_object_format(tmp_path, name, triple, start):
    result = export(relu_model(), tmp_path / "net.o", target=name, triple=triple)
    assert result.object_file.read_bytes().startswith(start)


def test_missing_folders_are_made_and_a_file_in_the_way_is_named(tmp_path):
    header = export(relu_model(), tmp_path / "build" / "net.o").header_file
    with pytest.raises(zp.Error, match=r"cannot write .*net\.h"):
        export(relu_model(), header / "net.o")


def test_free_sizes_must_be_given(tmp_path):
    model = relu_model((None, None))
    with pytest.raises(zp.Error, match=r"one shape for each input \('x': int8\[\?,\?\]\)"):
        export(model, tmp_path / "net.o")
    header = export(model, tmp_path / "net.o", shapes=[(3, 5)]).header_file.read_text()
    assert "#define NET_OUTPUT0_SHAPE {3, 5}\n" in header


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("net.h", {}, r"must end in \.o"),
        ("net.o", {"target": "mmx"}, "unknown target"),
        ("net.o", {"target": "neon", "triple": "x86_64-linux-gnu"}, "is for aarch64"),
        ("net.o", {"target": "amx", "triple": "x86_64-pc-windows-msvc"}, "needs Linux"),
        ("net.o", {"triple": "riscv64-linux-gnu"}, "cannot export for"),
        ("net.o", {"triple": "x86_64-linux-gnux32"}, "cannot export for"),
        ("net.o", {"triple": "x86_64-linux */"}, "cannot export for"),
        ("net.o", {"triple": FOREIGN}, "name a target"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(tmp_path, output, options, message):
    with pytest.raises(zp.Error, match=message):
        export(relu_model(), tmp_path / output, **options)
    assert not list(tmp_path.iterdir())
