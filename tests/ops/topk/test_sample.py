"""Selection by a sampled threshold, on rows built to mislead the sample."""

import pytest
import torch

from tests.ops.topk.support import check_forced, plan_for, sampled
from tests.support import DEVICE
from triton_ops.ops.topk.configs import Sample

CASES = {
    "fused": (Sample(size=256, group=256, warps=1, split=False), 1501, 70),
    "split": (Sample(size=256, group=2048, warps=1, split=True), 4501, 400),
    "radix": (Sample(size=1024, group=4096, warps=8, split=True), 40001, 14000),
}


def columns_of(config, n):
    return sampled(n, config.size, config.run)


def test_the_largest_sample_of_the_longest_row_does_not_overflow():
    columns = sampled(2**31 - 1, 2**20 if DEVICE.type == "cpu" else 1024, 1)
    assert columns.min() >= 0
    assert (columns.diff() >= 0).all()


@pytest.mark.parametrize("n", [16, 257, 65536, 2**30])
def test_the_sample_spreads_over_the_row_and_stays_in_it(n):
    columns = columns_of(CASES["fused"][0], n)
    assert 0 <= columns.min() <= n // 16
    assert n - 16 - n // 16 <= columns.max() < n


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("sorted", [True, False], ids=["sorted", "unsorted"])
def test_a_threshold_that_is_too_high_or_too_low(name, sorted):
    """The last row leaves the threshold alone, so rows with and without a list share the launches."""
    config, n, k = CASES[name]
    rows = torch.randn(4, n, device=DEVICE)
    rows[1] = rows[1].round()
    rows[2] = torch.arange(n) // 3
    columns = columns_of(config, n)
    rows[0, columns] += 100
    rows[1:3, columns] = -100
    check_forced(config, rows, k, sorted=sorted)


def test_a_list_too_long_for_one_program_goes_to_radix_selection():
    config, n, k = CASES["radix"]
    kernels = [step.kernel.__name__ for step in plan_for((1, n), k, sorted=False, config=config).launches]
    assert kernels[2:4] == ["list_kernel", "clear_kernel"]
    assert kernels[-1] == "radix_collect_kernel"
