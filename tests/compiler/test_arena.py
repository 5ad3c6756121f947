import numpy as np
import pytest

from zeropoint.compiler.memory import plan_arena
from zeropoint.ir import Tensor
from zeropoint.quant import Spec


@pytest.mark.parametrize("steps", [1, 2, 7, 32, 33, 100])
def test_each_tensor_takes_the_lowest_gap_among_the_larger_ones_alive(steps, rng):
    lives = {
        Tensor(Spec((64 * size,), np.int8)): sorted(rng.integers(0, steps, 2).tolist())
        for size in rng.permutation(range(1, 41))
    }
    offsets, total = plan_arena([t for t in lives if step in lives[t]] for step in range(steps))
    used = np.zeros((steps, total // 64), bool)
    for tensor in sorted(lives, key=lambda tensor: -tensor.spec.size):
        (first, last), size = lives[tensor], tensor.spec.size // 64
        during = used[first : last + 1]
        gap = next(at for at in range(total) if not during[:, at : at + size].any())
        assert offsets[tensor] == 64 * gap
        during[:, gap : gap + size] = True
    assert used[:, -1].any()


def test_thousands_of_tensors_may_be_alive_together():
    tensors = [Tensor(Spec((64,), np.int8)) for _ in range(5000)]
    offsets, total = plan_arena([*([tensor] for tensor in tensors), tensors])
    assert sorted(offsets.values()) == list(range(0, total, 64)) and total == 64 * 5000
