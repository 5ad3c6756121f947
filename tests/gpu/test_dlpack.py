"""Exchange with PyTorch and CuPy. Only the capsules can be tested without a card."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import zeropoint as zp
from zeropoint.runtime.gpu import dlpack

Q = zp.Quantization(1.0)


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_describes_the_array_and_keeps_it_alive(version):
    owner = np.zeros((3, 5), np.int16)
    address, alive = owner.ctypes.data, weakref.ref(owner)
    capsule = dlpack.export_capsule(owner, address, (3, 5), owner.dtype, (dlpack.CUDA, 0), version)
    imported = dlpack.import_array(SimpleNamespace(__dlpack__=lambda stream, c=capsule: c))
    del owner, capsule
    assert (imported.address, imported.shape, imported.dtype) == (address, (3, 5), np.int16)
    assert alive() is not None
    del imported
    gc.collect()
    assert alive() is None


def test_numpy_gets_a_copy_only_if_it_asks_for_one(device):
    x = zp.QArray(np.int8([1, -2]), Q).to(device)
    assert np.from_dlpack(x, device="cpu").tolist() == [1, -2]
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(x)


@pytest.fixture
def torch(cuda):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    return module


def test_pytorch_shares_memory_both_ways(torch, cuda):
    tensor = torch.arange(-50, 50, dtype=torch.int8, device=cuda)
    x = zp.QArray(tensor, Q)
    assert x.device == cuda
    assert torch.from_dlpack(x).data_ptr() == tensor.data_ptr()
    assert torch.equal(torch.from_dlpack(zp.relu(x)), tensor.relu())
    assert torch.equal(torch.from_dlpack(zp.relu(zp.QArray(tensor[3:], Q))), tensor[3:].relu())
    real = tensor.float()
    zp.relu(real, out=real)
    assert real.min() == 0
    with pytest.raises(zp.Error, match="contiguous"):
        zp.QArray(tensor[::2], Q)


def test_we_wait_for_the_stream_of_the_producer(torch, cuda):
    tensor = torch.zeros(2**20, dtype=torch.int8, device=cuda)
    zp.relu(zp.QArray(tensor, Q)).to("cpu")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tensor.fill_(7)
        y = zp.relu(zp.QArray(tensor, Q))
    assert (y.to("cpu").codes == 7).all()


def test_the_stream_of_the_consumer_waits_for_us(torch, cuda):
    x, y = (zp.QArray(np.full(2**20, code, np.int8), Q).to(cuda) for code in (7, 0))
    assert torch.from_dlpack(zp.relu(x)).min() == 7
    torch.cuda._sleep(200_000_000)
    zp.relu(x, out=y)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(y).min() == 7


def test_a_tensor_outlives_the_work_that_reads_it(torch, cuda):
    zp.relu(zp.QArray(np.zeros(2**20, np.int8), Q).to(cuda))
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.full((2**20,), 7, dtype=torch.int8, device=cuda)
        x = zp.QArray(tensor, Q)
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(200_000_000)
        y = zp.relu(x)
        del tensor, x
        torch.full((2**20,), 9, dtype=torch.int8, device=cuda)
    assert (y.to("cpu").codes == 7).all()


def test_cupy_shares_memory_both_ways(cuda):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(np.arange(-50, 50, dtype=np.int8))
        x = zp.QArray(array, Q)
        assert cupy.from_dlpack(x).data.ptr == array.data.ptr
        assert cupy.from_dlpack(zp.relu(x)).get().tolist() == [0] * 50 + list(range(50))
