"""`quantile`, against torch's."""

import functools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.support import config_of, pinned
from tests.ops.thresholds.support import records_after, tensor
from tests.support import DEVICE, described
from triton_ops import quantile
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.ops.thresholds.kernels.listing import LISTED
from triton_ops.ops.thresholds.quantile import Quantile
from triton_ops.tuning.calls import parse_line

INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")


def assert_as_torch(x, q, *arguments, **options):
    """To the last bit, which depends on whether torch's interpolation is fused."""
    ours, expected = quantile(x, q, *arguments, **options), torch.quantile(x, q, *arguments, **options)
    torch.testing.assert_close(ours, expected, rtol=torch.finfo(x.dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_positions_on_and_between_the_elements(interpolation):
    x = torch.arange(11.0, device=DEVICE).flip(0) * 8
    assert_as_torch(x, tensor(0, 0.05, 0.15, 0.3, 0.7, 1), interpolation=interpolation)
    assert_as_torch(x, 0.7, interpolation=interpolation)


@pytest.mark.parametrize(
    "config",
    [config_of("band", samples=1, sample=1024, run=4, block=2048, warps=1), config_of("radix", segments=2, warps=4)],
    ids=["band", "radix"],
)
def test_several_q_in_long_rows(config):
    x = torch.rand(2, 2500, device=DEVICE).round(decimals=2) + 1
    x[1, 2222] = torch.nan
    with pinned("quantile", config):
        assert_as_torch(x, tensor(0.3, 1), 1, True)


def test_several_samples_agree_on_a_thin_band():
    x, q = torch.rand(1, 2**14, device=DEVICE), tensor(0.4)
    results, records, _ = records_after(
        Quantile, (x, q), (0.0, -1, "lower"), config_of("band", samples=16, sample=1024, run=1, block=4096, warps=1)
    )
    assert results[0].item() == x.quantile(q, interpolation="lower").item()
    assert 0 < records[0, LISTED.value] < x.numel() / 16


def test_several_q_share_the_pass_over_the_input():
    (call,) = parse_line("quantile --shape 1x16777216 --quantiles 5")
    launches = [each.named for each in call.plan(call.problem(UNNAMED_GPU), None).launches]
    assert sum("blocks" in each and each["source_ptr"].operand == 0 for each in launches) == 1


def test_very_many_q_are_sorted():
    x, q = torch.rand(50, 3, device=DEVICE) + 1, torch.linspace(0, 1, 101, device=DEVICE)
    assert not described(Quantile, (x, q), 0.0, 0, "linear").takes_config()
    assert_as_torch(x[1:], q, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_floats_are_interpolated_in_float32(dtype):
    x = torch.randn(3, 100, device=DEVICE).to(dtype)
    assert torch.equal(quantile(x, 0.99, 1), x.float().quantile(0.99, 1).to(dtype))
    assert torch.equal(quantile(x, tensor(0.99), 1), x.float().quantile(tensor(0.99), 1).to(dtype))


def test_infinities_and_nans():
    inf, most = math.inf, torch.finfo(torch.float32).max
    rows = [[1, inf, inf], [-inf, -inf, 1], [1, 2, inf], [-most, -most, most], [1, -math.nan, 2]]
    x = torch.tensor(rows, device=DEVICE)
    assert x[4, 1].signbit()
    expected = [[inf, -inf, 2, -most, math.nan], [inf, -inf, inf, 0, math.nan]]
    torch.testing.assert_close(quantile(x, tensor(0.5, 0.75), 1), tensor(*expected), equal_nan=True)


def test_a_length_above_2_to_the_24_is_not_refused():
    call = described(Quantile, (torch.empty(2**24 + 1, device="meta"), None), 0.5, 0, "linear")
    assert call.plan(problem := call.problem(UNNAMED_GPU), None).launches
    assert problem.k == 2**23 + 1


def test_a_q_that_could_not_be_checked_gives_nan():
    x = torch.rand(5, device=DEVICE)
    for interpolation in ("linear", "nearest"):
        result, *_ = torch.ops.triton_ops.quantile(x, 0.0, 0, interpolation, tensor(-0.1, 1, 1.5, math.nan))
        assert result.isnan().tolist() == [True, False, True, True]


def test_first_and_second_derivatives_and_forward_mode():
    x, q = torch.rand(2, 6, device=DEVICE, requires_grad=True), tensor(0.1, 0.15, 0.7).requires_grad_()

    def derivatives(function):
        first = torch.autograd.grad(function(x, q, 1).square().sum(), (x, q), create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), (x, q))
        return first, second, torch.func.jvp(lambda x, q: function(x, q, 1), (x, q), (x.cos(), q.sin()))

    torch.testing.assert_close(derivatives(quantile), derivatives(torch.quantile))


def test_out():
    x, out = torch.rand(4, 3, device=DEVICE), tensor()
    assert quantile(x, 1, 0, out=out) is out
    assert torch.equal(out, x.amax(0))


class Backwards(TorchDispatchMode):
    """Adds the terms of each scatter in reverse order, as a GPU may."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.scatter_add.default:
            args = (*args[:2], args[2].flip(args[1]), args[3].flip(args[1]))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["ties", "nan"])
def test_the_gradient_has_the_same_bits_where_several_q_reach_one_element(kind):
    rows = 4099 if DEVICE.type == "cuda" else 32
    x, q = torch.randint(2, (rows, 5), device=DEVICE).float(), torch.rand(7, device=DEVICE)
    x[:, 2] = torch.nan if kind == "nan" else 1
    result = quantile(x.requires_grad_(), q, 1)
    gradient = functools.partial(torch.autograd.grad, result, x, torch.randn_like(result), retain_graph=True)
    with Backwards():
        (reversed_order,) = gradient()
    assert all(torch.equal(*gradient(), reversed_order) for _ in range(5))
