"""Each way in which the winners are put in order, on the data that sends them there."""

import pytest
import torch

import triton_ops
from tests.ops.topk.support import check_forced, oracle_indices, plan_for
from tests.support import DEVICE, random_bits, special_values
from triton_ops.ops.topk import plan
from triton_ops.ops.topk.configs import Block, Prune, Radix, Sample

DTYPES = [torch.int8, torch.bfloat16, torch.float32, torch.float64]


def _rows_for_every_path(n, dtype):
    """For one cut into buckets, a second cut, a second cut within ties, the merge sort, and ties that come last."""
    normal, specials = torch.randn(n), special_values(dtype)
    rows = [torch.rand(n) * 50 + 70, normal * 30, (normal * 4).round() * 8, normal.sign(), (normal * 30 - 50).relu()]
    drawn = specials[torch.randint(len(specials), (1, n))]
    return torch.cat([torch.stack(rows).to(dtype), drawn, random_bits((1, n), dtype).cpu()]).to(DEVICE)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n", "k"), [(1000, 1000), (600, 599), (2000, 400), (2000, 60)])
def test_in_one_program(n, k, dtype):
    check_forced(Block(warps=4), _rows_for_every_path(n, dtype), k, largest=n != 600)


@pytest.mark.parametrize(
    ("config", "dtype", "n", "k"),
    [
        (Block(warps=1), torch.int8, 700, 20),
        (Block(warps=2), torch.int16, 1000, 150),
        (Block(warps=2), torch.float16, 500, 300),
        (Prune(chunk=16, group=32, headroom=1, warps=4, split=False), torch.bfloat16, 1201, 13),
        (Sample(size=256, group=512, warps=1, split=False), torch.float16, 1201, 40),
    ],
    ids=str,
)
def test_by_the_network_as_for_many_rows(config, dtype, n, k):
    assert plan_for((4096, n), k, dtype, config=config).launches[0].named["BUCKETS"] is None
    check_forced(config, _rows_for_every_path(n, dtype), k, multiprocessors=1)


@pytest.mark.parametrize(
    ("dtype", "n", "k", "largest"),
    [
        (torch.float32, 4200, 4097, True),
        (torch.bfloat16, 8300, 8300, False),
        (torch.int64, 7000, 6200, True),
        (torch.float16, 3000, 700, False),
    ],
    ids=str,
)
def test_in_runs_that_are_merged(dtype, n, k, largest):
    rows = _rows_for_every_path(n, dtype)[[1, 5]]
    assert "sort_runs_kernel" in str(plan_for(rows.shape, k, dtype, config=Radix(segments=1, warps=4)))
    check_forced(Radix(segments=1, warps=4), rows, k, largest=largest)


def test_runs_of_strided_rows():
    check_forced(Radix(segments=1, warps=4), torch.randint(99, (2100, 2), device=DEVICE), 2100, dim=0)


def test_padding_stays_last_in_merged_runs():
    rows = torch.full((2, 4200), -torch.inf, device=DEVICE)
    rows[:, ::7] = torch.randn(2, 600)
    _, indices = triton_ops.topk(rows, 4200, lengths=torch.tensor([4150, 30], device=DEVICE))
    for row, found, length in zip(rows, indices.cpu(), (4150, 30), strict=True):
        assert torch.equal(found[:length], oracle_indices(row[:length], length))
        assert (found[length:] == -1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_in_torch(dtype, monkeypatch):
    monkeypatch.setattr(plan, "merges", lambda problem: False)
    assert "in torch" in str(plan_for((2, 900), 600, dtype, config=Radix(segments=1, warps=4)))
    check_forced(Radix(segments=1, warps=4), _rows_for_every_path(900, dtype)[3:], 600)
