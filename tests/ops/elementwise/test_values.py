"""Values, dtypes and errors, against eager torch on the same device."""

import itertools

import numpy as np
import pytest
import torch

import triton_ops
from tests.ops.elementwise.support import (
    INTEGER_DIVISIONS,
    ON_GPU,
    assert_like_torch,
    check_op,
    defined_divisor,
    each_op,
    edge_values,
    function_in,
)
from tests.support import DEVICE, ELEMENTWISE_DTYPES, assert_same_bits, random_bits, run_python
from triton_ops import Opcode
from triton_ops.ops.elementwise import reference

each_dtype = pytest.mark.parametrize("dtype", ELEMENTWISE_DTYPES, ids=str)
HUGE_ODD = 2**40 + 2**16 + 1
NUMBERS = [True, 0, 2, -1, 3, 300, HUGE_ODD, 2**63 + 1, 0.0, -0.0, 0.5, -0.5, -2.0, 0.1, 1e-9, 1e10, 1e300]
NUMBERS += [float("-inf"), float("nan")]
TAKES_NUMBERS = [
    "add",
    "sub",
    "mul",
    "div",
    "div_trunc",
    "div_floor",
    "floor_divide",
    "remainder",
    "fmod",
    "pow",
    "eq",
    "gt",
    "bitwise_and",
]


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@each_op
@each_dtype
def test_all_pairs_of_edge_values(name, dtype):
    a, b = (x.contiguous() for x in torch.meshgrid(edge_values(dtype), edge_values(dtype), indexing="ij"))
    check_op(name, a, defined_divisor(name, a, b))


@pytest.mark.gpu
@each_op
@each_dtype
def test_random_values(name, dtype):
    for make in (random_bits, lambda shape, dtype: (torch.randn(shape, device=DEVICE) * 50).to(dtype)):
        a, b = (make((2**18,), torch.uint8) > 127 if dtype == torch.bool else make((2**18,), dtype) for _ in range(2))
        check_op(name, a, defined_divisor(name, a, b))


@pytest.mark.parametrize("name", TAKES_NUMBERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int8], ids=str)
def test_a_number_on_the_right(name, dtype):
    a = torch.cat([edge_values(dtype), (torch.randn(2**16 if ON_GPU else 200, device=DEVICE) * 50).to(dtype)])
    for number in NUMBERS:
        # The CPU's `pow` has no short cuts in float16, and keeps a huge exponent odd in float32.
        cpu_only = {torch.float16: (0.5, -0.5, -2), torch.float32: (HUGE_ODD,)}.get(dtype, ())
        if ON_GPU or name != "pow" or number not in cpu_only:
            check_op(name, a, defined_divisor(name, a, number))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "div", "div_trunc", "div_floor", "remainder", "pow", "bitwise_left_shift"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32], ids=str)
def test_a_number_on_the_left(name, dtype):
    for number in (0, 1, 3, -300, 0.1, 1e10):
        check_op(name, number, defined_divisor(name, number, edge_values(dtype)))


@pytest.mark.parametrize("name", ["add", "mul", "div", "div_floor", "pow", "maximum", "atan2", "lt", "logical_and"])
@pytest.mark.parametrize("device", sorted({"cpu", str(DEVICE)}))
def test_a_0d_tensor_on_either_side(name, device):
    a, scalar = edge_values(torch.bfloat16), torch.tensor(1.7, dtype=torch.float64, device=device)
    check_op(name, a, scalar)
    # Here alone, torch refuses a CPU scalar beside a GPU tensor.
    check_op(name, scalar.to(DEVICE) if name == "logical_and" else scalar, a)


@pytest.mark.parametrize("name", ["maximum", "fmin", "atan2", "gt", "logical_or", "fmod"])
def test_numbers_work_where_torch_wants_a_tensor(name):
    a = torch.randn(9, device=DEVICE)
    ours, theirs = function_in(triton_ops, name), function_in(torch, name)
    assert_like_torch(ours(0.3, a), theirs(tensor(0.3), a), name)
    assert_like_torch(ours(a, 0.3), theirs(a, tensor(0.3)), name)


@pytest.mark.parametrize("name", ["add", "gt"])
@each_dtype
def test_promotion(name, dtype):
    a = edge_values(dtype)[:, None]
    for other in ELEMENTWISE_DTYPES:
        check_op(name, a, edge_values(other))


def test_result_dtypes_of_every_mix_of_operands():
    def kinds(device):
        return [
            torch.ones(shape, dtype=dtype, device=device) for dtype in ELEMENTWISE_DTYPES for shape in ((1,), ())
        ] + [
            True,
            1,
            1.0,
        ]

    for (a, b), on_meta in zip(
        *(itertools.product(kinds(device), repeat=2) for device in ("cpu", "meta")), strict=True
    ):
        assert triton_ops.mul(*on_meta).dtype == torch.mul(a, b).dtype
        assert triton_ops.div(*on_meta).dtype == torch.div(a, b).dtype


def test_follows_the_default_dtype():
    integers = tensor([1, 2, 3])
    check_op("mul", integers, 0.1)
    torch.set_default_dtype(torch.float64)
    try:
        check_op("mul", integers, 0.1)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["add", "sub"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.bool], ids=str)
def test_alpha(name, dtype):
    a, b = (torch.randn(2, 4096, device=DEVICE) * 9).to(dtype)
    # The CPU rounds an inexact product differently in different parts of one tensor.
    for alpha in (True, 0, 1.0, -2, 128, 0.25, 1e300, *([3, 0.3] if ON_GPU else [])):
        for operands in ((a, b), (a, 1.7), (1.7, b)):
            check_op(name, *operands, alpha=alpha)


@each_dtype
def test_where(dtype):
    a = edge_values(dtype)
    condition = torch.rand(a.shape, device=DEVICE) < 0.5
    assert_same_bits(triton_ops.where(condition, a, a.flip(0)), torch.where(condition, a, a.flip(0)))
    for number in (True, -1, 300, -0.0, 0.1, 1e10, 1e300):
        check_op("where", condition, a, number)
    check_op("where", condition, 1, 2.5)
    check_op("where", condition, torch.tensor(1.5), a)


@pytest.mark.parametrize("op", ["gt", "ne", "logical_xor", Opcode.LESS_EQUAL, 15])
def test_select(op):
    a, b = edge_values(torch.bfloat16)[:, None], edge_values(torch.int32)
    input = torch.randn(len(b), len(a), device=DEVICE).T
    for operands in ((a, b, input, b), (a, 0.1, 2, input)):
        expected = torch.where(triton_ops.binary(op, *operands[:2]), *operands[2:])
        assert_same_bits(triton_ops.select(op, *operands), expected)


@pytest.mark.parametrize(
    ("name", "a", "b", "dtype", "expected"),
    [
        ("floor_divide", 1, -2, torch.int32, -1),
        ("floor_divide", 1.0, 0.1, torch.float32, 9),
        ("floor_divide", 1.0, 0.1, torch.float64, 9),
        ("floor_divide", 1.0, -torch.inf, torch.float32, -1),
        ("remainder", 1, -2, torch.int32, -1),
        ("fmod", 1, -2, torch.int32, 1),
        ("fmod", 1e10, 3, torch.float32, 1),
        ("div", 4.6875, 0.9375, torch.float32, 5),
        ("pow", 2.0, -127, torch.float32, 2.0**-127),
        ("maximum", torch.nan, torch.inf, torch.float32, torch.nan),
        ("fmax", torch.nan, torch.inf, torch.float32, torch.inf),
        ("bitwise_left_shift", 1000, 64, torch.int64, 0),
        ("bitwise_right_shift", -8, 40, torch.int32, -1),
    ],
)
def test_inputs_that_broke_other_libraries(name, a, b, dtype, expected):
    assert_like_torch(triton_ops.binary(name, tensor([a], dtype), tensor([b], dtype)), tensor([expected], dtype))


@pytest.mark.parametrize("name", INTEGER_DIVISIONS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_division_is_defined_everywhere(name, dtype):
    lowest = torch.iinfo(dtype).min
    a, b = tensor([7, lowest, lowest, 7], dtype), tensor([0, 0, -1, -1], dtype)
    expected = [0, 0, 0, 0] if name in ("remainder", "fmod") else [0, 0, lowest, -7]
    assert function_in(triton_ops, name)(a, b).tolist() == expected
    assert reference.pointwise(name, a.cpu(), b.cpu()).tolist() == expected
    assert function_in(triton_ops, name)(a, 0).tolist() == [0, 0, 0, 0]


@each_op
def test_the_reference_is_torch(name):
    dtype = torch.int16 if name.startswith("bitwise") else torch.bfloat16
    a, b = edge_values(dtype).cpu()[:, None], edge_values(dtype).cpu()
    assert_like_torch(reference.pointwise(name, a, b), function_in(torch, name)(a, b))
    assert_like_torch(reference.pointwise(name, a, 3), function_in(torch, name)(a, torch.tensor(3)), name)


def test_a_huge_integer_is_rounded_once():
    just_above_a_tie = 2**60 + 2**36 + 1
    assert triton_ops.add(tensor([0.0]), just_above_a_tie).item() == 2**60 + 2**37


def test_numpy_scalars_are_numbers():
    assert triton_ops.add(tensor([1]), np.float32(0.5), alpha=np.int64(3)).tolist() == [2.5]


def test_opcodes():
    names = """add sub mul div fmax fmin pow div fmin fmax gt ge lt floor_divide squared_difference eq le remainder -
    fmod atan2 logical_or ne bitwise_and bitwise_or bitwise_xor logical_xor bitwise_left_shift bitwise_right_shift"""
    expected = {number: name for number, name in enumerate(names.split()) if name != "-"}
    assert [int(code) for code in Opcode] == list(expected)
    for number, name in expected.items():
        a, b = tensor([[-7], [0], [2], [5]]), tensor([1, 2, 3])
        if name.startswith("fm") or name.startswith("logical"):
            b = tensor([0, -2, 3, torch.nan])
        for op in (number, Opcode(number), name):
            assert_like_torch(triton_ops.binary(op, a, b), function_in(torch, name)(a, b), name)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: triton_ops.binary(18, x, x), ValueError, "op = 18 is not an Opcode"),
        (lambda x: triton_ops.binary("plus", x, x), ValueError, "'plus' is not one of add, sub"),
        (lambda x: triton_ops.binary(1.0, x, x), TypeError, "op must be a name"),
        (lambda x: triton_ops.binary(True, x, x), TypeError, "op must be a name"),
        (lambda x: triton_ops.select("add", x, x, x, x), RuntimeError, "op must give bool.* add gives torch.float32"),
        (lambda x: triton_ops.where(x, x, x), RuntimeError, "condition must be a bool tensor"),
        (lambda x: triton_ops.where(True, x, x), TypeError, "condition must be a Tensor"),
        (lambda x: triton_ops.add(x, "1"), TypeError, "b must be a Tensor or a number, not str"),
        (lambda x: triton_ops.add(x, x, alpha=None), TypeError, "alpha must be"),
        (lambda x: triton_ops.add(x, x, alpha=x), TypeError, "alpha must be a number"),
        (lambda x: triton_ops.add(x, x[:2]), RuntimeError, r"a has shape \[3\], b has shape \[2\]"),
        (lambda x: triton_ops.add(x, x.to("meta")), RuntimeError, "same device.* b is on meta"),
        (lambda x: triton_ops.add(x, 1j), NotImplementedError, "b is complex"),
        (lambda x: triton_ops.add(x, 2**64), OverflowError, "does not fit in 64 bits"),
        (lambda x: triton_ops.add(x.cfloat(), x), NotImplementedError, "a has dtype torch.complex64"),
        (lambda x: triton_ops.add(x, x.to(torch.float8_e5m2)), NotImplementedError, "b has dtype torch.float8"),
        (lambda x: triton_ops.add(x, x.to_sparse()), NotImplementedError, "b must be a dense tensor"),
        (lambda x: triton_ops.bitwise_or(x, 1), RuntimeError, r"a is a float; .* a\.to\(torch\.int32\)"),
        (lambda x: triton_ops.div(x, x, rounding_mode="up"), RuntimeError, "rounding_mode must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, device=DEVICE))


def hard_powers(count):
    """Results from the denormals to near overflow, where an error in the logarithm is magnified most."""
    for a in (
        torch.rand(count) * 1.5 + 0.5,
        1 + torch.rand(count) * 1e-3 + 1e-6,
        (torch.rand(count) * 270 - 145).exp2(),
    ):
        yield a.to(DEVICE), ((torch.rand(count) * 275 - 148) / a.log2()).to(DEVICE)


def test_float32_pow_is_within_one_ulp_of_the_truth():
    for a, b in hard_powers(2**22 if ON_GPU else 2**13):
        rounded = (a.double() ** b.double()).float()
        assert (triton_ops.pow(a, b).view(torch.int32) - rounded.view(torch.int32)).abs().max() <= 1


@pytest.mark.gpu
def test_float32_pow_stays_close_to_torch_where_it_is_hardest():
    for a, b in hard_powers(2**22):
        check_op("pow", a, b)


def test_powers_that_float32_can_hold_are_exact():
    a, b = torch.arange(-250.0, 250, device=DEVICE)[:, None], torch.arange(4.0, device=DEVICE)
    assert torch.equal(triton_ops.pow(a, b), (a.long() ** b.long()).float())


def test_cpu_tensors_need_no_interpreter():
    script = """
import torch, triton_ops
x = torch.tensor([[7, -7], [1, 0]]).T
print(triton_ops.floor_divide(5, x).tolist(), triton_ops.select("gt", x, 0, x, -1, out=x).tolist())
triton_ops.pow(x, -1)
"""
    result = run_python("-c", script)
    assert result.stdout == "[[0, 5], [-1, 0]] [[7, 1], [-1, -1]]\n"
    assert "pow: b = -1" in result.stderr
