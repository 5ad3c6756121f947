"""A test that takes `gpu` runs on the simulator, on OpenCL and on CUDA, as far as they exist."""

import os

import pytest

from tests.gpu.simulator import SimulatedDevice
from zeropoint.errors import DeviceError
from zeropoint.runtime.gpu.device import devices_of, find_device
from zeropoint.target.gpu import GpuTarget

# PoCL builds these kernels several times faster if it neither vectorises them nor builds again
# for each size of launch.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
#: OpenCL's bit for a device that is a GPU.
GPU_TYPE = 4


def is_card(driver):
    """Whether the driver's first device is a GPU, and not a CPU that poses as one."""
    try:
        first = devices_of(driver)[0]
    except DeviceError:
        return False
    return driver == "cuda" or bool(first._device.type & GPU_TYPE)


def real_device(name):
    """Without a driver a test skips and says why. CI must have OpenCL."""
    try:
        return find_device(name)
    except DeviceError as error:
        required = name == "opencl" and os.environ.get("CI")
        (pytest.fail if required else pytest.skip)(f"no {name} device: {error}")


#: Few machines have CUDA, so only the tests that are about it report its absence.
DRIVERS = ["opencl", "cuda"] if is_card("cuda") else ["opencl"]


@pytest.fixture(params=["simulator", *DRIVERS])
def gpu(request):
    if request.param == "simulator":
        return SimulatedDevice(GpuTarget(cores=1, capability=90, tensor_cores=True))
    return real_device(request.param)


@pytest.fixture(params=DRIVERS)
def device(request):
    """The name of a real device, for the public interface."""
    return real_device(request.param).name


@pytest.fixture
def cuda():
    return real_device("cuda").name
