"""Properties of plans, which need no GPU and no memory."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.topk.support import plan_for
from tests.support import REAL_DTYPES
from triton_ops.core.compilation import variant_of
from triton_ops.ops.topk.configs import Block, Nested, Prune, Radix, Sample, Tile

WIDTHS = [torch.int8, torch.bfloat16, torch.float32, torch.int64]


@pytest.mark.parametrize(
    ("shape", "k", "algorithm"),
    [
        ((16384, 128), 8, Tile),
        ((8192, 4096), 64, Block),
        ((4096, 32768), 32, Prune),
        ((1, 2**26), 100, Nested),
        ((2048, 2**16), 2048, Sample),
        ((1, 2**26), 2**18, Sample),
        ((8, 2**17), 2**16, Radix),
    ],
)
def test_each_regime_has_its_algorithm(shape, k, algorithm):
    assert isinstance(plan_for(shape, k).config, algorithm)


def test_one_row_is_split_over_the_gpu():
    assert plan_for((1, 2**20), 50).launches[0].grid[0] >= 132


@pytest.mark.parametrize("rows", [1, 64, 4096])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("k", [1, 50, 512, 2048])
def test_changing_lengths_do_not_keep_compiling(rows, dtype, k):
    edges = [2**power + step for power in (13, 14, 15, 16) for step in (-1, 0, 1, 8)]
    lengths = [*range(8000, 72001, 321), *edges]
    assert len({variant_of(step) for n in lengths for step in plan_for((rows, n), k, dtype).launches}) <= 12


def test_changing_k_or_rows_does_not_keep_compiling():
    plans = [plan_for((rows, 32768), k) for rows in range(2000, 2040) for k in range(33, 65)]
    assert len({variant_of(step) for plan in plans for step in plan.launches}) <= 2


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_scratch_stays_under_15_percent(dtype):
    lengths = [16384, 16385, 20000, 32769, 50257, 2**17, 2**20 + 1, 2**24, 2**27]
    for rows, n, k, dim in itertools.product([1, 3, 2048], lengths, [1, 8, 33, 103, 128], [0, 1]):
        plan = plan_for((n, rows) if dim == 0 else (rows, n), k, dtype, dim)
        assert plan.scratch_bytes < 0.15 * rows * n * dtype.itemsize, plan


@pytest.mark.parametrize("dtype", WIDTHS[1:], ids=str)
@pytest.mark.parametrize("sorted", [True, False], ids=["sorted", "unsorted"])
def test_memory_grows_in_proportion(dtype, sorted):
    """Scratch memory is at most a small multiple of the input and the result together, whatever the algorithm."""
    for rows, n in itertools.product([1, 100, 10**4], [10**power for power in range(3, 8)]):
        for k in (1, 100, n // 100, n // 10, n // 2, n):
            data = rows * (n * dtype.itemsize + k * (dtype.itemsize + 8))
            assert plan_for((rows, n), k, dtype, sorted=sorted).scratch_bytes < 2 * data


def test_later_launches_overlap_and_on_few_rows_the_first_does_too():
    assert [step.pdl for step in plan_for((2**17, 32), 2048, dim=0).launches] == [True, True]
    assert [step.pdl for step in plan_for((2**17, 320), 2048, dim=0).launches] == [False, True]
    assert not plan_for((1, 2**20), 2**19).launches[-1].pdl  # it follows torch's sort


def test_a_config_with_too_few_warps_leaves_the_sort_to_another_launch():
    assert "sort_runs_kernel" in str(plan_for((2, 8192), 3000, config=Block(warps=4)))
    assert len(plan_for((2, 8192), 3000, config=Block(warps=8)).steps) == 1


@pytest.mark.parametrize(("dtype", "most"), [(torch.int8, 8192), (torch.float32, 131072)], ids=str)
def test_torch_sorts_only_the_longest_results(dtype, most):
    assert "in torch" not in str(plan_for((2, 2**20), most, dtype))
    assert "in torch" in str(plan_for((2, 2**20), most + 1, dtype))


def sizes(most_bits):
    return st.integers(0, most_bits).flatmap(lambda bits: st.integers(2**bits // 2 + 1, 2**bits))


@settings(max_examples=400)
@given(rows=sizes(16), n=sizes(33), k=sizes(33), dtype=st.sampled_from(REAL_DTYPES), dim=st.sampled_from([0, 1]))
def test_every_shape_gets_a_plan_that_can_launch(rows, n, k, dtype, dim):
    rows = max(min(rows, 2**36 // n), 1)
    plan = plan_for((n, rows) if dim == 0 else (rows, n), min(k, n), dtype, dim, sorted=False)
    assert len(plan.steps) < 100
    assert all(0 < step.grid[0] < 2**31 and step.warps <= 16 for step in plan.launches)


def test_a_config_that_cannot_hold_the_problem_is_refused():
    with pytest.raises(ValueError, match=r"Block\(warps=4\) cannot take k = 5 of n = 100000"):
        plan_for((2, 100000), 5, config=Block(warps=4))


def test_the_stated_limits_are_refused_by_name():
    with pytest.raises(RuntimeError, match="sorted=False"):
        plan_for((2**32,), 2**31, torch.int8)
    with pytest.raises(RuntimeError, match="too large"):
        plan_for((2**32, 2), 1, torch.int64)


def test_a_plan_is_a_printable_value():
    first, second = (plan_for((64, 151936), 50) for _ in range(2))
    assert first == second
    assert hash(first) == hash(second)
    assert "maxima_along_kernel" in str(first)
    assert "CHUNK=64" in str(first)
