"""`nanmedian` and `nanquantile` on every algorithm, against torch's."""

import pytest
import torch

import triton_ops
from tests.ops.support import pinned
from tests.ops.thresholds.support import tensor
from tests.ops.thresholds.test_quantile import INTERPOLATIONS
from tests.ops.thresholds.test_ranks import each_algorithm
from tests.support import DEVICE, assert_same_bits
from triton_ops import nanmedian, nanquantile


def assert_as_torch_on_the_cpu(x, q):
    """On a GPU, torch's own takes a NaN with the sign bit set for the smallest number."""
    torch.testing.assert_close(nanquantile(x, q, 1).cpu(), torch.nanquantile(x.cpu(), q.cpu(), 1), equal_nan=True)


def rows_with_nans(n):
    """They have none, about a third, all but three, and nothing else."""
    x = torch.randn(4, n, device=DEVICE).round(decimals=2)
    x[1] = x[1].where(torch.rand(n, device=DEVICE) < 0.7, torch.nan).copysign(x[0])
    x[2, 1:-2] = x[3] = torch.nan
    return x


@pytest.mark.usefixtures("path")
def test_nans_with_the_sign_bit_set_are_skipped_too():
    x = torch.arange(129.0, device=DEVICE)
    x[:6] = -torch.nan
    assert (nanquantile(x, 0.5).item(), nanmedian(x).item(), nanmedian(x, 0).indices.item()) == (67, 67, 67)
    assert all(each.isnan() for each in (nanquantile(x[:6], 0.5), nanmedian(x[:6]), nanmedian(x[:0])))
    assert nanmedian(tensor(4, 1, 3, 2)).item() == 2


@each_algorithm
def test_the_median_is_the_first_of_a_stable_sort(config, n):
    x = rows_with_nans(n - 1).bfloat16()
    with pinned("nanmedian", config):
        values, indices = nanmedian(x, 1, keepdim=True)
    middle = ((x == x).sum(1, keepdim=True).clamp(min=1) - 1) // 2
    assert torch.equal(indices.cpu(), x.cpu().argsort(dim=1, stable=True).gather(1, middle.cpu()))
    assert_same_bits(values.nan_to_num(9), x.gather(1, indices).nan_to_num(9))


@each_algorithm
def test_quantiles_up_to_the_last_number(config, n):
    x, q = rows_with_nans(n), tensor(0.4, 1.0)
    with pinned("nanquantile", config):
        assert_as_torch_on_the_cpu(x, q)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_values_and_gradients_along_a_strided_dim(interpolation):
    x, q = torch.randn(14, 3, device=DEVICE), tensor(0.0, 0.3, 0.7)
    x[:3, 0] = x[1:, 1] = torch.nan
    leaves, found = [x.requires_grad_(), q.requires_grad_()][: 1 + (interpolation == "linear")], []
    for module in (triton_ops, torch):
        results = [module.nanquantile(x, each, 0, interpolation=interpolation) for each in (0.7, q)]
        found.append((results, torch.autograd.grad(sum(each.square().sum() for each in results), leaves)))
    torch.testing.assert_close(*found)


def test_many_quantiles_are_found_by_a_sort():
    x, q = rows_with_nans(50), torch.linspace(0, 1, 40, device=DEVICE)
    assert_as_torch_on_the_cpu(x, q)


def test_a_gradient_that_has_no_memory_counts_as_zeros():
    x = rows_with_nans(50).requires_grad_()
    for result in (nanmedian(x, 1).values, nanmedian(x), nanquantile(x, 0.3, 1)):
        (gradient,) = torch.autograd.grad(result, x, torch._efficientzerotensor(result.shape, device=DEVICE))
        assert torch.equal(gradient, torch.zeros_like(x))


def test_enable_takes_torchs_nanmedian(plans_run):
    x = tensor([torch.nan, 2, 2, 1, 2], [0, 0, 0, torch.nan, 0])
    with triton_ops.enable():
        assert (torch.nanmedian(x, 1).indices.tolist(), torch.nanmedian(x).item()) == ([1, 1], 0)
    assert len(plans_run) == 2
