"""Each op that `fuse` takes, in each way of writing it. A function returns many results, to compile only once."""

import itertools
import operator

import pytest
import torch
from torch.nn import functional

import triton_ops
from tests.ops.elementwise.fuse.support import check_fused, gradients_of, noise
from tests.ops.elementwise.support import ON_GPU, assert_like_torch, edge_values
from tests.support import BINARY_NAMES, DEVICE, ELEMENTWISE_DTYPES, FLOAT_DTYPES, random_bits
from triton_ops import fuse

ARITHMETIC = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv")]
ON_INTEGERS = [
    getattr(operator, name)
    for name in ("floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift", "eq", "ne", "gt", "ge", "lt", "le")
]
TRANSCENDENTAL = [torch.exp, torch.log, torch.sqrt, torch.rsqrt, torch.sigmoid, torch.tanh, functional.silu]


def small_integers():
    return torch.randint(1, 6, (2, 20), dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("owner", ["torch", "method", "triton_ops", "binary"])
def test_the_binary_ops_by_name(owner):
    names = [name for name in BINARY_NAMES if name != "squared_difference" or owner in ("triton_ops", "binary")]
    apply = {
        "torch": lambda name, a, b: getattr(torch, name)(a, b),
        "method": lambda name, a, b: getattr(a, name)(b),
        "triton_ops": lambda name, a, b: getattr(triton_ops, name)(a, b),
        "binary": triton_ops.binary,
    }[owner]
    a, b = small_integers()
    results = fuse(lambda a, b: [apply(name, a, b) for name in names])(a, b)
    for name, result in zip(names, results, strict=True):
        assert_like_torch(result, apply(name, a, b), name)


def test_operators_with_a_number_on_either_side():
    def function(a, b, n):
        return [op(*pair) for op in ARITHMETIC + ON_INTEGERS for pair in ((a, b), (a, n), (3, b))]

    check_fused(function, *small_integers(), 2)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_number_to_the_left_rounds_as_a_tensor_makes_it(dtype):
    check_fused(lambda x, n: [op(left, x) for op in ARITHMETIC for left in (n, 0.3)], noise(99, dtype=dtype), 1.7)


def test_aliases_keywords_and_selects():
    def function(a, b, n):
        return [
            torch.subtract(input=a, other=b, alpha=n),
            torch.add(a, b, alpha=n) * a.multiply(b).true_divide(n),
            a.divide(b, rounding_mode="trunc").negative().absolute(),
            torch.min(a, b) - a.max(other=b),
            a.where(a.greater(b), n) + torch.where(condition=a.less_equal(0), input=a, other=1),
            triton_ops.where(torch.logical_not(a.not_equal(b)), a, torch.full_like(a, n)),
            triton_ops.select("ge", a, n, torch.zeros_like(a), +b) + torch.ones_like(b, dtype=torch.float64),
            torch.masked_fill(a, ~(b > 0), torch.finfo(a.dtype).min),
            torch.clip(a, -n, 0.25) + torch.clamp_min(b, n) + a.clamp_max(max=b),
            functional.relu(a) + torch.nn.ReLU()(b) + torch.square(a),
            a.type_as(b) + b.to(a) + b.type(torch.float64) + a.to(dtype=b.dtype),
        ]

    check_fused(function, noise(50), noise(50, dtype=torch.float64), 0.5)


def test_changes_in_place_keep_the_dtype_and_reach_every_name():
    def function(a, b):
        total = a * 2
        alias = total
        total += b
        total.mul_(b).masked_fill_(b > 1, 0)
        keep = a > 0
        keep &= b > 0
        return alias, functional.relu(a - b, inplace=True), keep

    check_fused(function, noise(50, dtype=torch.bfloat16), noise(50).detach())


@pytest.mark.parametrize("dtype", ELEMENTWISE_DTYPES, ids=str)
def test_casts(dtype):
    """Within the range of every integer dtype, beyond which torch leaves the result open. A uint8 wraps."""
    x = (noise(99).detach() * 30).clamp(-120, 120)
    methods = ("bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double")
    x = (x.abs() if dtype == torch.uint8 else x).to(dtype)
    check_fused(lambda x: [getattr(x, method)() for method in methods], x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_large_integer_goes_to_bfloat16_by_way_of_float32(dtype):
    x = torch.tensor([2**24 + 2**16 + 1], dtype=dtype, device=DEVICE)
    check_fused(lambda x: x.bfloat16(), x)
    assert x.bfloat16().item() == 2**24


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.uint8, torch.int8, torch.int64], ids=str)
def test_exact_unary_ops_at_the_edges(dtype):
    functions = [operator.neg, abs, torch.relu, torch.reciprocal, *[operator.invert] * (not dtype.is_floating_point)]
    x = edge_values(dtype).requires_grad_(dtype.is_floating_point)
    for function in functions:
        check_fused(function, x)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("function", TRANSCENDENTAL, ids=lambda each: each.__name__)
def test_transcendental_ops_are_within_2_ulp(function, dtype):
    count = 2**20 if ON_GPU else 1500
    x = torch.cat([edge_values(dtype), random_bits((count,), dtype), noise(count, dtype=dtype).detach() * 5])
    assert_like_torch(fuse(function)(x), function(x), "pow")


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("function", TRANSCENDENTAL, ids=lambda each: each.__name__)
def test_their_gradients_follow_torchs_formulas(function, dtype):
    """From the same result a GPU rounds alike. silu's starts from a sigmoid of its own, and CPUs differ in fma."""
    x, fused = noise(500, dtype=dtype), fuse(function)
    ours, theirs = fused(x), function(x)
    agreed, (grad,) = ours == theirs, gradients_of(x * 1, [x])
    assert agreed.sum() > 100
    actual, expected = (gradients_of(result, [x])[0][agreed] for result in (ours, theirs))
    ulps = 0 if ON_GPU and function is not functional.silu else 4
    assert ((actual - expected).abs() <= ulps * torch.finfo(dtype).eps * grad[agreed].abs().max(expected.abs())).all()


def test_transcendental_ops_take_integers():
    functions, x = TRANSCENDENTAL[:-1], small_integers()
    for result, function in zip(fuse(lambda x: [each(x) for each in functions])(x), functions, strict=True):
        assert_like_torch(result, function(x), "pow")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_clamp_at_ties_nans_and_crossed_bounds(dtype):
    grid = torch.tensor([*itertools.product([0.5, 1, 2, torch.inf, torch.nan], repeat=3)], dtype=dtype, device=DEVICE)
    x, low, high = (each.clone().requires_grad_() for each in grid.T)
    check_fused(torch.clamp, x, low, high)
    check_fused(torch.clamp_min, x, low)
    check_fused(torch.clamp_max, x, high)
    for bounds in [(1, 2), (1, 1), (2, 1), (1, None), (None, 1), (1.001, 1.999), (torch.nan, 2.0)]:
        check_fused(torch.clamp, x, *bounds)


def test_clamp_and_masked_fill_choose_dtypes_as_torch_does():
    def function(integers, half, scalar, mask):
        return [
            integers.clamp(1, 3),
            integers.clamp(1.5, 3),
            integers.clamp(half, scalar),
            half.clamp(max=scalar),
            integers.masked_fill(mask, 2.7),
            half.masked_fill(mask, scalar),
            mask.masked_fill(integers > 2, 0.5),
        ]

    tensors = noise(4, 20, dtype=torch.float16), noise(dtype=torch.float64), noise(4, 1, dtype=torch.bool)
    check_fused(function, small_integers()[0], *(x.detach() for x in tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    def function(x, y):
        return x.exp(), x.log(), x.rsqrt(), x.sqrt(), x**2, 2 / x, x.square(), x.sigmoid(), x.atan2(y), x * x

    fused, arguments = fuse(function), (noise(9, dtype=dtype).detach().abs().requires_grad_(), noise())
    for enabled in (True, False):
        with torch.autocast(DEVICE.type, torch.float16 if dtype == torch.float16 else torch.bfloat16, enabled=enabled):
            ours, theirs = fused(*arguments), function(*arguments)
        for pair in zip(ours, theirs, strict=True):
            assert_like_torch(*pair, "pow")
        gradients = gradients_of(ours, arguments[:1]), gradients_of(theirs, arguments[:1])
        torch.testing.assert_close(*gradients, rtol=4 * torch.finfo(dtype).eps, atol=4 * torch.finfo(dtype).eps)
