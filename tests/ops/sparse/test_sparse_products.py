"""`sparse_matmul` and `gather_linear`, with their gradients, against dense products."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.sparse.support import (
    assert_exact,
    dense_gather,
    dense_matmul,
    in_float64,
    indices_into,
    integers,
    with_gradients,
)
from tests.support import DEVICE, assert_same_bits
from triton_ops import gather_linear, pin_config, record_shapes, sparse_matmul
from triton_ops.tuning.data import table_indices

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "expanded": lambda x: x[:1].expand(x.shape),
}


def with_bias(input, weight, indices, bias=None):
    return gather_linear(input, weight, indices, bias=bias)


def check_both(leading, n, d, k, dtype=torch.float32, indices=None, layouts=(LAYOUTS["contiguous"],) * 3):
    (of_rows, of_table, of_indices), table = layouts, integers(n, d, dtype=dtype)
    indices = of_indices(indices_into(n, *leading, k) if indices is None else indices)
    values, input, bias = (of_rows(integers(*shape, dtype=dtype)) for shape in ((*leading, k), (*leading, d), (n,)))
    assert assert_exact(sparse_matmul, dense_matmul, values, indices, of_table(table))[0].dtype == dtype
    assert assert_exact(with_bias, dense_gather, input, of_table(table), indices, bias)[0].dtype == dtype


@settings(max_examples=20)
@given(
    st.sampled_from([(), (1,), (5,), (2, 3), (2, 1, 2)]),
    st.sampled_from([1, 7, 40]),
    st.sampled_from([1, 6, 8, 13, 20]),
    st.sampled_from([1, 3, 8, 11]),
    st.sampled_from(DTYPES),
    st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
)
def test_any_shape_dtype_and_strides(leading, n, d, k, dtype, layouts):
    torch.manual_seed(0)
    check_both(leading, n, d, k, dtype, layouts=[LAYOUTS[name] for name in layouts])


@pytest.mark.parametrize("n", [4, 100], ids=["copied", "read in place"])
def test_a_transposed_table(n):
    check_both((3,), n, 16, 2, torch.bfloat16, layouts=[LAYOUTS[name] for name in ("contiguous", *["transposed"] * 2)])


def test_repeated_indices_and_padding_beside_an_infinite_value():
    values, table = torch.tensor([[1, 2, 4, -torch.inf, torch.nan]], device=DEVICE), integers(8, 4)
    indices, table[0] = torch.tensor([[5, 5, 7, -1, -100]], device=DEVICE), torch.nan
    result, of_values, of_table = with_gradients(sparse_matmul, values, indices, table, grad=integers(1, 4) * 0 + 1)
    assert torch.equal(result[0], 3 * table[5] + 4 * table[7])
    assert of_values.tolist() == [[*table[[5, 5, 7]].sum(-1).tolist(), 0, 0]]
    assert of_table.tolist() == [[each] * 4 for each in (0, 0, 0, 0, 0, 3, 0, 4)]


def test_a_row_of_padding_gives_and_gets_zeros_whatever_it_holds():
    input, indices = integers(2, 4), torch.tensor([[1, 1], [-1, -3]], device=DEVICE)
    input[1], grad = torch.inf, torch.tensor([[1, 2], [torch.nan, torch.inf]], device=DEVICE)
    scores, of_input, of_weight, of_bias = with_gradients(
        with_bias, input, integers(3, 4), indices, integers(3), grad=grad
    )
    assert (scores[1].tolist(), of_input[1].tolist(), of_bias.tolist()) == ([0, 0], [0] * 4, [0, 3, 0])
    assert torch.equal(of_weight, of_bias[:, None] * input[0])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32])
def test_narrow_indices(dtype):
    check_both((2,), 256, 4, 3, indices=torch.tensor([[0, 99, 100], [-1, 127, 7]], device=DEVICE).to(dtype))


@pytest.mark.parametrize("n", [255, 256, 65535, 65536])
def test_the_last_row_of_a_table_that_fills_the_sorts_keys(n):
    indices = torch.tensor([[n - 1, -1, 0, n - 1, -(2**32) + 1]], device=DEVICE)
    with pin_config(
        "table_gradient", {"algorithm": "gather", "rows": 8192, "slots": 1, "width": 1, "parts": 1, "warps": 4}
    ):
        assert_exact(sparse_matmul, dense_matmul, integers(1, 5), indices, integers(n, 1))


@pytest.mark.parametrize(
    "lengths", [(64, 65, 1, 128, 0, 129, 200), (3, 4160, 4161), (70, 8300)], ids=["pieces", "a full branch", "three"]
)
def test_runs_that_end_on_and_beside_the_edges_of_pieces(lengths):
    indices = torch.tensor([*range(len(lengths)), -1]).repeat_interleave(
        torch.tensor([*lengths, 4 + -sum(lengths) % 4])
    )
    indices = indices[torch.randperm(len(indices))].view(-1, 4).to(DEVICE)
    with (
        pin_config(
            "gather_linear",
            wide := {"algorithm": "gather", "rows": 512, "slots": 4, "width": 2, "parts": 1, "warps": 4},
        ),
        pin_config("sparse_matmul", wide),
    ):
        assert_exact(
            with_bias,
            dense_gather,
            integers(len(indices), 2),
            integers(len(lengths), 2),
            indices,
            integers(len(lengths)),
        )


@pytest.mark.parametrize("sizes", [(1, 2, 4, 1), (2, 1, 8, 2), (4, 4, 2, 4), (1, 2, 2, 16)])
def test_every_config_gives_the_same(sizes):
    config = {"algorithm": "gather", **dict(zip(("rows", "slots", "width", "parts"), sizes, strict=True)), "warps": 1}
    with pin_config("sparse_matmul", config), pin_config("gather_linear", config), pin_config("table_gradient", config):
        check_both((3,), 4, 10, 5, torch.bfloat16)


def test_few_rows_with_long_sums_are_shared_out():
    check_both((1,), 3, 4200, 1)
    check_both((1,), 9, 2, 150)


@pytest.mark.parametrize(
    ("leading", "n", "d", "k"), [((0,), 3, 4, 2), ((2,), 0, 4, 2), ((2,), 3, 0, 2), ((2,), 3, 4, 0)]
)
def test_empty_tensors(leading, n, d, k):
    check_both(leading, n, d, k)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_error_is_no_worse_than_that_of_the_dense_lines(dtype):
    values, input, table = (torch.randn(shape, device=DEVICE).to(dtype) for shape in ((6, 16), (6, 96), (12, 96)))
    indices = indices_into(12, 6, 16)
    for ours, dense, arguments, grad in [
        (sparse_matmul, dense_matmul, (values, indices, table), input),
        (gather_linear, dense_gather, (input, table, indices), values),
    ]:
        precise = with_gradients(dense, *map(in_float64, arguments), grad=grad)
        results = (with_gradients(each, *arguments, grad=grad) for each in (ours, dense))
        for right, *both in zip(precise, *results, strict=True):
            mine, theirs = ((each - right).norm() / right.norm() for each in both)
            assert mine <= max(theirs * 1.001, 2 * torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_factors_but_not_the_tables_gradient(dtype):
    def autocast(function):
        return torch.autocast(DEVICE.type, dtype)(function)

    indices, nudge = torch.zeros(40, 2, dtype=torch.int64, device=DEVICE), 1 + 2**-13
    values, table = torch.full((40, 2), 7 * nudge, device=DEVICE), torch.full((2, 8), 3 * nudge, device=DEVICE)
    grad = torch.full((40, 8), 61.0, device=DEVICE)
    grad[0] = 62
    result, of_values, of_table = with_gradients(autocast(sparse_matmul), values, indices, table, grad=grad)
    assert (result.dtype, of_values.dtype, of_table.dtype) == (dtype, torch.float32, torch.float32)
    assert result.unique().tolist() == [42]
    assert of_table[:, 0].tolist() == [14 * (40 * 61 + 1), 0]
    mixed = (integers(3, 8, dtype=dtype), table, indices_into(2, 3, 2), integers(2))
    assert_same_bits(autocast(with_bias)(*mixed), autocast(dense_gather)(*mixed).to(dtype) + 0)


@pytest.mark.parametrize(
    ("wanted", "ops"),
    [(0, {"sparse_matmul"}), (1, {"table_gradient"}), (3, set())],
    ids=["input", "weight", "bias"],
)
@pytest.mark.parametrize("way", ["autograd", "torch.func"])
def test_only_the_wanted_gradient_is_computed(wanted, ops, way, tmp_path):
    arguments = [integers(3, 4), integers(5, 4), indices_into(5, 3, 2), integers(5)]
    expected = torch.func.grad(lambda *given: dense_gather(*given).sum(), wanted)(*arguments)
    with record_shapes(listed := tmp_path / "calls.txt"):
        if way == "autograd":
            arguments[wanted].requires_grad_()
            (gradient,) = torch.autograd.grad(with_bias(*arguments).sum(), arguments[wanted])
        else:
            gradient = torch.func.grad(lambda *given: with_bias(*given).sum(), wanted)(*arguments)
    assert torch.equal(gradient, expected)
    assert {line.split()[0] for line in listed.read_text().splitlines()[1:]} == {"gather_linear", *ops}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["randn", "clustered", "ascending", "constant"])
def test_the_tables_gradient_at_full_size_has_the_same_bits_every_time(kind):
    indices = table_indices(kind, (4096, 32), 32768, DEVICE)
    values, grad, table = (torch.randn(shape, device=DEVICE) for shape in ((4096, 32), (4096, 768), (32768, 768)))
    first, *others = (with_gradients(sparse_matmul, values, indices, table, grad=grad)[-1] for _ in range(4))
    assert all(torch.equal(first, each) for each in others)
    terms = (values.double()[..., None] * grad.double()[:, None]).flatten(0, 1)
    precise = torch.zeros_like(table, dtype=torch.float64).index_add_(0, indices.flatten(), terms)
    assert (first - precise).norm() < 1e-6 * precise.norm()


@pytest.mark.gpu
def test_a_table_of_more_than_2_to_the_31_elements():
    table = torch.zeros(2**21 + 3, 1024, dtype=torch.bfloat16, device=DEVICE)
    table[-3:], indices = integers(3, 1024), torch.tensor([[2**21 + 2, 2**21]], device=DEVICE)
    values, grad = integers(1, 2, dtype=torch.bfloat16), integers(1, 1024, dtype=torch.bfloat16)
    *ours, of_table = with_gradients(sparse_matmul, values, indices, table, grad=grad)
    expected = with_gradients(dense_matmul, values.double(), indices - 2**21, table[-3:].double(), grad=grad)
    torch.testing.assert_close([*ours, of_table[-3:]], [each.bfloat16() for each in expected], rtol=0, atol=0)
    assert not of_table[:-3].any()
    assert torch.equal(gather_linear(grad, table, indices), ours[1])


@pytest.mark.gpu
def test_an_input_and_a_result_of_more_than_2_to_the_31_elements():
    values, indices = torch.zeros(2**21 + 3, 1, dtype=torch.bfloat16, device=DEVICE), indices_into(5, 2**21 + 3, 1)
    values[-3:, 0], indices[-3:, 0] = integers(3).abs() + 1, torch.tensor([4, 0, 4], device=DEVICE)
    table, grad = integers(5, 1024, dtype=torch.bfloat16), values.new_zeros(len(values), 1024)
    grad[-3:] = integers(3, 1024)
    result, of_values, of_table = with_gradients(sparse_matmul, values, indices, table, grad=grad)
    expected = with_gradients(dense_matmul, values[-3:].double(), indices[-3:], table.double(), grad=grad[-3:])
    actual = [result[-3:], of_values[-3:], of_table]
    torch.testing.assert_close(actual, [each.bfloat16() for each in expected], rtol=0, atol=0)
    assert not result[:-3].any()
