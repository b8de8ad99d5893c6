"""Eager torch as the oracle of the elementwise ops."""

import pytest
import torch

import triton_ops
from tests.support import BINARY_NAMES, DEVICE, as_bits, special_values

ON_GPU = DEVICE.type == "cuda"
ROUNDED_DIVS = ("div_trunc", "div_floor")
INTEGER_DIVISIONS = ("floor_divide", "remainder", "fmod", *ROUNDED_DIVS)
each_op = pytest.mark.parametrize("name", [*BINARY_NAMES, *ROUNDED_DIVS])


def function_in(module, name):
    if name in ROUNDED_DIVS:
        return lambda a, b: module.div(a, b, rounding_mode=name.removeprefix("div_"))
    if name == "squared_difference" and module is torch:
        return lambda a, b: (difference := torch.sub(a, b)) * difference
    return getattr(module, name)


def passing_over_nan(extreme):
    """torch's `fmin` or `fmax`, with the right gradient in torch 2.14 too, which gives one to the NaN that loses."""
    loser = torch.tensor(torch.nan, requires_grad=True)
    if not torch.autograd.grad(extreme(loser, torch.ones(())), loser)[0]:
        return extreme

    def mended(a, b):
        return torch.where(b.isnan(), a, torch.where(a.isnan(), b, extreme(a, b)))

    return mended


def assert_like_torch(actual, expected, name="", operands=()):
    """The same dtype, layout and bits. Any NaN is as good as another, and the contract's exceptions apply by `name`."""
    assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device)
    if actual.numel():
        assert actual.stride() == expected.stride()
    actual, expected = actual.detach(), expected.detach()
    same = as_bits(actual) == as_bits(expected)
    if actual.is_floating_point():
        same |= actual.isnan() & expected.isnan()
        if name in ("minimum", "maximum", "fmin", "fmax"):
            same |= actual == expected
        if name in ("pow", "atan2"):
            ulps = (as_bits(actual).long() - as_bits(expected).long()).abs()
            same |= (ulps <= 2) & (actual.signbit() == expected.signbit()) & ~actual.isnan() & ~expected.isnan()
    if not same.all():
        shown = [x.to(same.device).expand(same.shape)[~same][:6] if torch.is_tensor(x) else x for x in operands]
        got, wanted = (x[~same][:6].tolist() for x in (actual, expected))
        pytest.fail(f"{name} differs in {(~same).sum()} of {same.numel()}: {shown} gave {got}, not {wanted}")


def check_op(name, *operands, **options):
    """Ours gives what torch gives, or fails with the same kind of error."""
    try:
        expected = function_in(torch, name)(*operands, **options)
    except (RuntimeError, OverflowError) as error:
        with pytest.raises(type(error), match=f"^{name.removesuffix('_trunc').removesuffix('_floor')}: "):
            function_in(triton_ops, name)(*operands, **options)
        return
    if not ON_GPU and name in INTEGER_DIVISIONS:
        # The CPU's vector loops for these are inexact, and disagree with its scalar loops. Gaps force the latter.
        with_gaps = (torch.stack([x, x], -1)[..., 0] if torch.is_tensor(x) else x for x in operands)
        expected.copy_(function_in(torch, name)(*with_gaps))
    assert_like_torch(function_in(triton_ops, name)(*operands, **options), expected, name, operands)


def edge_values(dtype):
    if dtype.is_floating_point:
        ordinary = torch.tensor([0.1, 0.5, 0.9375, 1.5, 2, 3, 4.6875, 7, 127, 1000, 12345.678], dtype=dtype)
    else:
        ordinary = torch.tensor([1, 2, 3, 7, 8, 15, 16, 31, 32, 40, 63, 64, 100])
    specials = special_values(dtype)
    if dtype.is_floating_point and not ON_GPU:
        specials = specials.where(~specials.isnan(), torch.nan)  # the C library singles out signalling NaNs
    return torch.cat([specials, ordinary.to(dtype), (-ordinary).to(dtype)]).to(DEVICE)


def defined_divisor(name, a, b):
    """`b` without the integers for which torch's division traps or is left open."""
    dtype = torch.result_type(a, b)
    if name not in INTEGER_DIVISIONS or dtype.is_floating_point or dtype == torch.bool:
        return b
    converted = (b if torch.is_tensor(b) else torch.tensor(0) + b).to(dtype)
    undefined = (converted == 0) | (converted == -1)
    return b.masked_fill(undefined, 5) if torch.is_tensor(b) else (5 if undefined else b)
