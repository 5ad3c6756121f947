"""The hot loops use the intended instructions, keep their sums in registers, and run near peak."""

import re
import subprocess

import numpy as np
import pytest

from tests.emulation.machines import require_tools
from tests.support import new_input
from zeropoint.codegen.llvm.cpu import KERNEL_ARITY, Module, kernel_routine
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.ir import Graph, constant
from zeropoint.lang import f16, f32
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Unary
from zeropoint.quant import Quantization
from zeropoint.target import portable_target
from zeropoint.target.targets import TARGETS

#: Older versions have no true models of the Neoverse cores.
ANALYSER = "llvm-mca-22"
QUANT = Quantization(0.05, -128)
#: A label, then lines without one, up to a branch back to it.
INNERMOST_LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*?\t\w.*\1\n)", re.MULTILINE)
#: Sizes of 1×1 and 5×5 layers in mobile networks: side, channels, filters and window.
LAYERS = [(14, 96, 576, 1), (56, 144, 24, 1), (7, 960, 160, 1), (28, 32, 64, 5)]
#: Each target's instructions for products of bytes.
PRODUCTS = {
    "avx512-vnni": "vpdpbusd",
    "avx-vnni": "vpdpbusd",
    "avx2": "vpmaddubsw",
    "neon": "smull2?|smlal2?",
    "neon-dotprod": "sdot",
    "neon-i8mm": "smmla",
    "sve2": "smmla",
}


def assembly(graph, target):
    module = Module(target, f"{target.arch}-unknown-linux-gnu")
    for number, kernel in enumerate(compile_for_cpu(graph, target, 1).kernels.values()):
        module.add(f"kernel{number}", kernel_routine(kernel), KERNEL_ARITY)
    return module.assembly()


def count(instruction, code):
    return len(re.findall(rf"^\t(?:\{{vex\}}\t)?(?:{instruction})\t", code, re.MULTILINE))


def hot_loop(graph, name, instruction):
    """The innermost loop that has the most of an instruction."""
    loops = (found[2] for found in INNERMOST_LOOP.finditer(assembly(graph, portable_target(name))))
    return max(loops, key=lambda loop: count(instruction, loop))


def convolution(side, channels, filters, window, groups=1):
    """With weights like trained ones: most are small."""
    graph, rng = Graph(), np.random.default_rng(0)
    x = new_input(graph, (1, side, side, channels), np.int8, QUANT)
    shape = filters, window, window, channels // groups
    weights = (30 * rng.standard_normal(shape)).clip(-127, 127).astype(np.int8)
    op = Conv(padding=((window // 2, window // 2),) * 2, groups=groups)
    graph.outputs = [graph.add(op, x, constant(weights, Quantization(0.001)))]
    return graph


def spills(loop):
    """The instructions that move a vector register to or from the stack."""
    return re.findall(r"^.*(?:\b[qdvz]\d+\b.*\[sp|mm\d.*\(%rsp|\(%rsp.*mm\d).*$", loop, re.M)


def check_loop(graph, name, instruction):
    loop = hot_loop(graph, name, instruction)
    assert count(instruction, loop) >= 8, loop
    assert not spills(loop), loop
    if instruction == "sdot":
        assert not count("dup|ld1r", loop), loop


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_matrix_loop(name, layer):
    check_loop(convolution(*layer), name, PRODUCTS[name])


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_fused_table_takes_no_registers_from_the_matrix_loop(name):
    graph = convolution(*LAYERS[0])
    graph.outputs = [graph.add(Unary("hard_swish"), *graph.outputs)]
    check_loop(graph, name, PRODUCTS[name])


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512-vnni", "vpdpwssd"), ("avx2", "vpmaddwd"), ("neon", "smlal2?")],
)
def test_winograd_multiplies_words(name, instruction):
    check_loop(convolution(28, 64, 64, 3), name, instruction)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx512-vnni", "vpdpbusd"),
        ("avx-vnni", "vpdpbusd"),
        ("avx2", "vpmaddwd"),
        ("neon", "sadalp"),
        ("neon-dotprod", "sdot"),
    ],
)
def test_depthwise(name, instruction):
    graph = convolution(28, 192, 192, 3, groups=192)
    assert count(instruction, assembly(graph, portable_target(name))) >= 12


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "pc-windows-msvc-elf", "apple-macosx13"])
@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_generated_code_calls_no_library(arch, system):
    """The loader could not resolve the call: not for rounding, nor for probing a large frame."""

    def routine(k, address):
        x, frame = k.pointer(address, f32), k.local(5000, f32)
        frame.store(address & 255, k.math("floor", x.load(0, 8)).cast(f16).cast(f32))
        x.store(0, k.math("sqrt", frame.load(0, 8)))

    module = Module(portable_target("generic", arch), f"{arch}-{system}")
    module.add("routine", routine, 1)
    assert set(re.findall(r"^\t(?:callq|bl)\t(\w+)", module.assembly(), re.M)) <= {"routine_body"}


def table():
    graph = Graph()
    x = new_input(graph, (4096,), np.int8, Quantization(0.05))
    graph.outputs = [graph.add(Unary("tanh"), x, quant=Quantization(1 / 128))]
    return graph


@pytest.mark.parametrize(
    ("name", "instruction", "least"),
    [
        ("amx", "vperm[it]2b", 2),
        ("avx512-vnni", "vperm[it]2w", 4),
        ("avx2", "vpshufb", 16),
        ("neon", "tbl|tbx", 4),
        ("sve2", "tbl|tbx", 4),
    ],
)
def test_the_table_loop(name, instruction, least):
    loop = hot_loop(table(), name, instruction)
    assert count(instruction, loop) >= least, loop
    if name != "avx2":
        assert not spills(loop), loop
        assert len(loop.splitlines()) <= 8 * count(instruction, loop), loop


def test_small_cores_look_up_with_sve2():
    small = next(target for target in TARGETS if "cortex-a510" in target.models)
    assert len(re.findall(r"\ttbx\tz", assembly(table(), small))) >= 16


@pytest.mark.parametrize(
    ("name", "instruction", "cpu", "peak", "share"),
    [
        # LLVM times Cortex-A76 as a Cortex-A57. Neoverse N1 is the same core, with a true model.
        ("neon-dotprod", "sdot", "neoverse-n1", 2, 0.8),
        ("neon-i8mm", "smmla", "neoverse-v1", 4, 0.8),
        ("sve2", "smmla", "neoverse-n2", 2, 0.8),
        ("sve2", "smmla", "neoverse-v2", 4, 0.65),
        ("neon", "smull2?|smlal2?", "cortex-a72", 1, 0.8),
    ],
)
def test_the_matrix_loop_in_llvm_mca(name, instruction, cpu, peak, share):
    """`peak` is the instructions that the core can start each cycle. Run with -s for the shares."""
    require_tools(ANALYSER)
    loop, rounds = hot_loop(convolution(*LAYERS[0]), name, instruction), 100
    command = ANALYSER, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={rounds}"
    report = subprocess.check_output(command, input=loop, text=True)
    cycles = int(re.search(r"Total Cycles: +(\d+)", report)[1]) / rounds
    reached = count(instruction, loop) / cycles / peak
    print(f"{name} on {cpu}: {reached:.0%} of peak")
    assert reached >= share
