"""CPUs other than the host's, and how to run a program on each."""

import atexit
import functools
import hashlib
import itertools
import os
import shutil
import struct
import subprocess
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from zeropoint.codegen.llvm.cpu import KERNEL_ARITY, Module, kernel_routine
from zeropoint.compiler.standalone import Standalone
from zeropoint.runtime.cache import cached
from zeropoint.runtime.cpu import CpuExecutable
from zeropoint.runtime.executable import Executable
from zeropoint.target import Cpu, host_cpu, portable_target

HOST = host_cpu()
TRIPLE = "aarch64-unknown-linux-gnu"
COMPILER, LINKER, QEMU = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-ld", "qemu-aarch64"


def require_tools(*programs):
    """Without these programs a test skips, but in CI it fails."""
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs {', '.join(missing)}; .ci/run lists the packages")


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    #: qemu's name and options for it. Without them, only a host that has its features will do.
    qemu: str | None = None

    @property
    def target(self):
        return next(iter(self.cpu.targets().values()))

    @property
    def native(self):
        """Whether the host can stand in. For SVE it cannot, since the vector length matters."""
        return self.cpu.features <= HOST.features - {"sve"}

    def require(self):
        """Skip the test unless the host or qemu can run this machine's code."""
        if self.native:
            return
        if self.qemu is None:
            pytest.skip(f"this CPU lacks {', '.join(sorted(self.cpu.features - HOST.features))}")
        require_tools(COMPILER, LINKER, QEMU)

    @property
    def emulator(self):
        """The start of a command line that runs a program for Arm Linux."""
        return QEMU, "-cpu", self.qemu, "-L", "/usr/aarch64-linux-gnu"

    def executable(self, program):
        return CpuExecutable(program, 1) if self.native else EmulatedExecutable(program, self)


def _machine(target, model, qemu=None):
    form = portable_target(target)
    return Machine(Cpu(form.arch, model, form.features), qemu)


MACHINES = {
    "cascadelake": _machine("avx512-vnni", "cascadelake"),
    "cortex-a53": _machine("neon", "cortex-a53", "cortex-a53"),
    "neoverse-n1": _machine("neon-dotprod", "neoverse-n1", "neoverse-n1"),
    "max": _machine("neon-i8mm", "generic", "max,sve=off,sme=off"),
    "sve-128": _machine("sve2", "neoverse-v2", "max,sve-default-vector-length=16"),
    "sve-256": _machine("sve2", "neoverse-v2", "max,sve-default-vector-length=32"),
    "cortex-a510": _machine("sve2", "cortex-a510", "max,sve-default-vector-length=16"),
    # An object that was exported on such a core may travel to a wider one.
    "cortex-a510-256": _machine("sve2", "cortex-a510", "max,sve-default-vector-length=32"),
}

_serial = itertools.count()


@functools.cache
def _folder():
    folder = Path(tempfile.mkdtemp(prefix="zeropoint-emulation-"))
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def _runner():
    source, program = Path(__file__).with_name("runner.c"), _folder() / "runner"
    subprocess.run([COMPILER, "-O1", source, "-o", program, "-Wl,--no-as-needed,-lm"], check=True)
    return program


def _kernel_object(key, kernel, target):
    """One object file for each kernel, so that programs share them and the cache keeps them."""
    key = f"{key} {target.name} {target.tune} {sorted(target.features)} {TRIPLE}"
    path = _folder() / f"kernel_{hashlib.sha256(key.encode()).hexdigest()}.o"

    def build():
        module = Module(target, TRIPLE)
        module.add(path.stem, kernel_routine(kernel), KERNEL_ARITY)
        return module.object_code()

    if not path.exists():
        path.write_bytes(cached(key, build))
    return path


class EmulatedExecutable(Executable):
    """Runs on one thread of a process that qemu keeps for each machine; see runner.c."""

    _lock = threading.Lock()
    _processes = {}  # noqa: RUF012

    def __init__(self, program, machine):
        self.inputs, self.outputs, self.steps = program.inputs, program.outputs, program.steps
        self._machine, self._at_end = machine, itertools.cycle((True, False))
        self._library = _folder() / f"program{next(_serial)}.so"
        weakref.finalize(self, self._library.unlink, missing_ok=True)

        code, module = Standalone(program, "program"), Module(program.target, TRIPLE)
        self._workspace_bytes = code.workspace_bytes
        objects = {
            key: _kernel_object(key, k, program.target) for key, k in program.kernels.items()
        }
        code.add_entries(module, {key: path.stem for key, path in objects.items()})
        entry = self._library.with_suffix(".o")
        entry.write_bytes(module.object_code())
        link = [LINKER, "-shared", "-o", self._library, entry, *objects.values()]
        subprocess.run(link, check=True)
        entry.unlink()

    def try_run(self, *arrays):
        found = [(a.shape, a.dtype) if isinstance(a, np.ndarray) else None for a in arrays]
        fits = found == [(spec.shape, spec.dtype) for spec in (*self.inputs, *self.outputs)]
        if fits:
            self.run(arrays[: len(self.inputs)], arrays[len(self.inputs) :])
        return fits

    def run(self, inputs, outputs):
        path = bytes(self._library) + b"\0"
        counts = len(path), next(self._at_end), self._workspace_bytes, len(inputs), len(outputs)
        request = [struct.pack("<5Q", *counts), path]
        for array in (*inputs, *outputs):
            request += struct.pack("<Q", array.nbytes), array.tobytes()
        answer = self._ask(b"".join(request), sum(output.nbytes for output in outputs) + 1)
        offset = 0
        for output in outputs:
            output[...] = np.ndarray(output.shape, output.dtype, answer, offset)
            offset += output.nbytes

    def _ask(self, request, size):
        with self._lock:
            process = self._processes.pop(self._machine, None) or subprocess.Popen(
                [*self._machine.emulator, _runner()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=_folder(),
            )
            process.stdin.write(request)
            process.stdin.flush()
            answer = process.stdout.read(size)
            assert len(answer) == size, f"qemu ended with status {process.wait()}:\n{self.steps}"
            self._processes[self._machine] = process
            return answer
