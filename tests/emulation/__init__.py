"""A pytest plugin that runs any tests as if on another CPU.

    pytest -p tests.emulation --machine cortex-a53 tests/kernels

zeropoint then finds that CPU in place of the host's, and tests take its best target. Each program
for a CPU that the host cannot stand in for is exported, and run by qemu.
"""

import os

from zeropoint.runtime import cache
from zeropoint.runtime.cpu import CpuExecutable
from zeropoint.target import host

from .machines import MACHINES


def pytest_addoption(parser):
    parser.addoption("--machine", choices=list(MACHINES), required=True, help="the CPU to act as")


def pytest_configure(config):
    machine = MACHINES[config.getoption("machine")]
    if not machine.native:
        CpuExecutable.__new__ = lambda cls, program, threads: machine.executable(program)
        cache.remember = lambda key, value: None
    host.host_cpu = lambda: machine.cpu
    host.host_targets.cache_clear()
    os.environ.setdefault("ZEROPOINT_TARGET", machine.target.name)


def pytest_runtest_setup(item):
    MACHINES[item.config.getoption("machine")].require()
