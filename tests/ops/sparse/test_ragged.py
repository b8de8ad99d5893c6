"""`linear_batch_topk`, and `sparse_matmul` with offsets, against dense matmuls."""

import pytest
import torch
from torch.nn.functional import linear

from tests.ops.sparse.support import assert_exact, dense_matmul, indices_into, integers
from tests.ops.sparse.test_derivatives import along
from tests.support import DEVICE
from triton_ops import linear_batch_topk, sparse_matmul
from triton_ops.tuning.calls import parse_line


def ends(*offsets, dtype=torch.int32):
    return torch.tensor(offsets, dtype=dtype, device=DEVICE)


def dense_batch_topk(input, weight, k, bias=None):
    scores = linear(input, weight, bias)
    order = scores.detach().flatten().sort(descending=True, stable=True).indices
    winners = order[: k * scores[..., 0].numel()].sort().values
    counts = (winners // len(weight)).bincount(minlength=scores[..., 0].numel())
    return scores.flatten()[winners], winners % len(weight), counts.cumsum(0).int().view(input.shape[:-1])


def dense_ragged(values, indices, table, offsets):
    slots, stops = torch.arange(len(values), device=DEVICE), offsets.flatten().long()[:, None]
    is_own = (slots < stops) & (slots >= torch.cat([stops[:1] * 0, stops[:-1]]))
    return dense_matmul(values.where(is_own, 0), indices.expand(is_own.shape), table).view(*offsets.shape, -1)


def batch_topk(input, weight, k, bias=None):
    return linear_batch_topk(input, weight, k, bias=bias)


def ragged(values, indices, table, offsets):
    return sparse_matmul(values, indices, table, offsets=offsets)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(("leading", "dtype"), [((2, 3), torch.float32), ((5,), torch.bfloat16), ((), torch.float16)])
def test_ties_go_to_the_first_row_and_then_to_the_lowest_column(leading, dtype):
    input, weight, bias = (integers(*shape, dtype=dtype, most=1) for shape in ((*leading, 8), (43, 8), (43,)))
    assert_exact(batch_topk, dense_batch_topk, input, weight, 3, bias)


@pytest.mark.usefixtures("path")
def test_one_token_may_win_thousands_of_latents():
    """The first position of a language model has such an activation."""
    input, weight = integers(2, 40, 4, most=1), integers(4000, 4, most=1)
    input[0, 0] *= 100
    input[0, 0, 0] = 500
    values, indices, offsets = linear_batch_topk(input, weight, 25)
    assert offsets[0, 0] > 1000
    torch.testing.assert_close((values, indices, offsets), dense_batch_topk(input, weight, 25), rtol=0, atol=0)


@pytest.mark.usefixtures("path")
def test_nothing_or_everything_wins():
    input, weight = integers(3, 4), integers(5, 4)
    assert [each.tolist() for each in linear_batch_topk(input, weight, 0)] == [[], [], [0, 0, 0]]
    assert [each.shape for each in linear_batch_topk(input[:0], weight, 2)] == [(0,)] * 3
    assert torch.equal(linear_batch_topk(input, weight, 5).values, linear(input, weight).flatten())
    assert (
        linear_batch_topk(input[:, :0], weight[:, :0], 1, bias=ends(0, 0, 7, 0, 0).float()).indices.tolist() == [2] * 3
    )


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(("d", "dtype"), [(8, torch.bfloat16), (5, torch.float32)])
def test_rows_that_are_empty_short_and_cut_into_pieces(d, dtype):
    offsets = ends([0, 3, 3], [203, 204, 270], dtype=torch.int64).T.contiguous().T
    values, table = integers(2 * 280, dtype=dtype, most=1)[::2], integers(9, d, dtype=dtype, most=1)
    assert_exact(
        ragged,
        dense_ragged,
        values,
        indices_into(9, 280, dtype=torch.int32),
        table,
        offsets,
        grad=integers(2, 3, d, most=1),
    )


@pytest.mark.usefixtures("path")
def test_padding_is_never_felt():
    table = torch.tensor([[torch.nan], [2]], device=DEVICE, requires_grad=True)
    values = torch.tensor([torch.inf, 3, torch.nan], device=DEVICE, requires_grad=True)
    result = ragged(values, ends(-1, 1, 99), table, ends(2))
    assert [each.tolist() for each in (result, *torch.autograd.grad(result, (values, table)))] == [
        [[6]],
        [0, 2, 0],
        [[0], [3]],
    ]


@pytest.mark.usefixtures("path")
def test_no_slots_or_no_rows():
    values, table = integers(2).requires_grad_(), integers(3, 4).requires_grad_()
    for result in (ragged(values[:0], ends(), table, ends(0, 0)), ragged(values, ends(0, 1), table, ends())):
        assert result.shape[1:] == (4,)
        assert not any(each.any() for each in (result, *torch.autograd.grad(result.sum(), (values, table))))


def test_a_gradient_that_has_no_memory_counts_as_zeros():
    leaves = input, weight, values = [integers(*shape).requires_grad_() for shape in ((3, 4), (5, 4), (6,))]
    chosen, indices, offsets = linear_batch_topk(input, weight, 2)
    results = chosen, ragged(values, indices, weight, offsets)
    grads = [torch._efficientzerotensor(x.shape, device=DEVICE) for x in results]
    for leaf, gradient in zip(leaves, torch.autograd.grad(results, leaves, grads), strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.parametrize(
    ("indices", "offsets", "error", "message"),
    [
        ((0, 1, 2), (2, 1), ValueError, "offsets must not fall, but goes from 2 to 1 in row 1"),
        ((0, 1, 2), (-1, 0), ValueError, "from 0 to -1 in row 0"),
        ((0, 1, 2), (1, 4), ValueError, "offsets ends at 4, but values has 3 slots"),
        ((3, 1, 2), (1, 3), IndexError, "indices holds 3"),
    ],
)
def test_a_mistake_is_an_error_on_the_cpu_and_nan_from_a_kernel(indices, offsets, error, message, path):
    operands = integers(3), ends(*indices), integers(3, 4), ends(*offsets)
    if path == "kernels":
        assert ragged(*operands)[0].isnan().all()
    else:
        with pytest.raises(error, match=message):
            ragged(*operands)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, at: ragged(x, at, x, at[0]), RuntimeError, r"with offsets, values must be flat"),
        (lambda x, at: ragged(x[0], at[0], x, x[0]), NotImplementedError, "offsets has dtype torch.float32"),
        (lambda x, at: ragged(x[0], at[0], x, [1]), TypeError, "offsets must be a Tensor"),
        (lambda x, at: linear_batch_topk(x, x, 3), RuntimeError, "k = 3 is out of range"),
        (lambda x, at: linear_batch_topk(x, x[:, :1], 1), RuntimeError, "input has width 2, but weight"),
        (lambda x, at: linear_batch_topk(x[:1].expand(2**30, 2), x, 2), RuntimeError, r"the limit is 2\*\*31 - 1"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(integers(2, 2), ends([0, 1], [1, 1]))


@pytest.mark.parametrize("modes", ["forward", "reverse reverse", "reverse forward", "forward reverse"])
def test_higher_derivatives(modes):
    def through(encode, decode):
        def loss(x, weight, bias):
            values, indices, offsets = encode(x, weight, 2, bias)
            return decode(values, indices, weight, offsets).square().sum()

        return loss

    floats = integers(3, 2, most=2), integers(4, 2, most=2), integers(4, most=2)
    _, indices, offsets = dense_batch_topk(*floats[:2], 2, floats[2])
    rows = torch.searchsorted(offsets, torch.arange(6, device=DEVICE), right=True)
    functions = [
        through(batch_topk, ragged),
        through(lambda x, w, k, b: (linear(x, w, b)[rows, indices], indices, offsets), dense_ragged),
    ]
    for mode in modes.split():
        directions = tuple(integers(*x.shape, most=1) for x in floats)
        functions = [along(each, mode, directions) for each in functions]
    actual, expected = (each(*floats) for each in functions)
    assert actual == expected != 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("linear_batch_topk --shape 2048x256 --n 16384 --k 32 --dtype bf16 --bias", "randn"),
        ("linear_batch_topk --shape 1001x72 --n 9001 --k 7 --dtype fp16 --float32-table", "constant"),
        ("sparse_matmul --shape 4096x768 --n 32768 --k 32 --dtype bf16 --ragged", "clustered"),
        ("sparse_matmul --shape 301x77 --n 999 --k 400 --transposed --ragged", "clustered"),
    ],
)
def test_both_passes_at_full_size_in_a_graph(line, kind):
    (call,) = parse_line(line)
    inputs, graph = call.make_inputs(kind, DEVICE), torch.cuda.CUDAGraph()
    leaves = [inputs[at].requires_grad_() for at in call.differentiated]
    grad = integers(*call.result.shape, dtype=call.dtype)
    torch.autograd.grad(call.ours(*inputs)[0], leaves, grad)  # cuBLAS cannot start up in a capture
    with torch.cuda.graph(graph):
        results = call.ours(*inputs)
        gradients = torch.autograd.grad(results[0], leaves, grad)
        results = [each.detach() for each in results]
    graph.replay()
    expected = call.expected(*inputs)
    assert all(map(call.is_right, results, [each.detach() for each in expected]))
    assert all(map(call.is_right_gradient, gradients, torch.autograd.grad(expected[0], leaves, grad)))


@pytest.mark.gpu
def test_winners_and_table_rows_that_lie_past_2_to_the_31():
    input, weight = (torch.zeros(rows, 64, dtype=torch.float16, device=DEVICE) for rows in (65, 2**25 + 8))
    input[-1, 0], weight[-65:, 0] = 1, 2
    values, indices, offsets = linear_batch_topk(input, weight.requires_grad_(), 1)
    assert (indices.tolist(), offsets.tolist()) == (list(range(len(weight) - 65, len(weight))), [0] * 64 + [65])
    result = ragged(values, indices, weight, offsets)
    assert result[:, 0].tolist() == [0] * 64 + [260]
    (gradient,) = torch.autograd.grad(result[-1, 0], weight)
    assert gradient[-66:, 0].tolist() == [0] + [4] * 65
