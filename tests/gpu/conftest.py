"""A test that takes `gpu` runs on the simulator, on OpenCL and on CUDA, as far as they exist."""

import os

import pytest

from tests.gpu.simulator import SimulatedDevice
from zeropoint.errors import DeviceError
from zeropoint.runtime.gpu.device import find_device
from zeropoint.target.gpu import GpuTarget

# PoCL builds these kernels several times faster if it does not vectorise them.
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")


def real_device(name):
    """Without a driver a test skips and says why. CI must have OpenCL."""
    try:
        return find_device(name)
    except DeviceError as error:
        required = name == "opencl" and os.environ.get("CI")
        (pytest.fail if required else pytest.skip)(str(error))


@pytest.fixture(params=["simulator", "opencl", "cuda"])
def gpu(request):
    if request.param == "simulator":
        return SimulatedDevice(GpuTarget(cores=1, capability=90, tensor_cores=True))
    return real_device(request.param)


@pytest.fixture(params=["opencl", "cuda"])
def device(request):
    """The name of a real device, for the public interface."""
    return real_device(request.param).name


@pytest.fixture
def cuda():
    return real_device("cuda").name
