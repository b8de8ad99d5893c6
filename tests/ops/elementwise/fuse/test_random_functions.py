"""Seeded random expressions against eager torch."""

import random

import pytest
import torch

import triton_ops
from tests.ops.elementwise.fuse.support import check_fused, gradients_of, noise, random_function
from tests.ops.elementwise.support import ON_GPU, assert_like_torch, edge_values

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
pytestmark = pytest.mark.filterwarnings("ignore:fuse.*is traced again")
each_seed = pytest.mark.parametrize("seed", range(64 if ON_GPU else 24))


@each_seed
def test_values_and_gradients_round_as_in_eager_torch(seed):
    """Half of the seeds mix dtypes. On a GPU there are whole blocks, which take other instructions than the last."""
    choose, n = random.Random(seed), 5000 if ON_GPU else 200
    tensors = [noise(n, dtype=choose.choice(FLOATS) if seed % 8 > 3 else FLOATS[seed % 4]) for _ in range(3)]
    for x in tensors:
        edges = edge_values(x.dtype)
        x.detach()[:100] = edges[torch.randint(len(edges), (100,))]
    arguments = (*tensors, noise(n, dtype=torch.bool), 0.1, 3)
    function, oracle = random_function(seed, arguments, length=12)
    check_fused(function, *arguments, oracle=oracle)


@each_seed
def test_values_for_any_mixture_of_layouts_and_dtypes(seed):
    choose = random.Random(seed)

    def operand(dtype):
        shape = choose.choice([(3, 4, 5), (3, 4, 5), (4, 5), (3, 1, 5), (4, 1), ()])
        x = noise(*shape[::-1], dtype=dtype).detach().permute(list(range(len(shape)))[::-1])
        return choose.choice([x, x.contiguous(), x if shape else x.cpu()])

    dtypes = [*choose.choices(FLOATS, k=3), choose.choice([torch.int32, torch.int64, torch.int8]), torch.bool]
    arguments = (*map(operand, dtypes), 0.7, 2)
    function, oracle = random_function(seed + 100, arguments, length=10)
    check_fused(function, *arguments, oracle=oracle)


@pytest.mark.parametrize("seed", range(32 if ON_GPU else 16))
def test_gradients_of_broadcast_operands(seed):
    """Their sums come in another order than eager torch's."""
    tensors = [noise(*shape, dtype=torch.float64) for shape in [(3, 4, 5), (5,), (3, 1, 1), ()]]
    arguments = (*tensors, noise(4, 1, dtype=torch.bool), 1.5)
    function, oracle = random_function(seed + 200, arguments, length=10, summed=True)
    check_fused(function, *arguments, oracle=oracle, tolerance=1e-10)


def test_a_long_chain_that_reuses_every_value():
    def iterate(x):
        for _ in range(40):
            x = x * x - x * 0.5
        return x

    x = (noise(9).detach() / 8).requires_grad_()
    ours, theirs = triton_ops.fuse(iterate)(x), iterate(x)
    assert_like_torch(ours, theirs)
    assert_like_torch(*gradients_of(ours, [x]), *gradients_of(theirs, [x]))
