"""An index past the end is a mistake, and never padding: an IndexError from the reference, and NaN from a kernel."""

import pytest
import torch

import triton_ops
from tests.support import DEVICE, assert_same_bits

N, D = 4, 8


def table(*shape, dtype=torch.float32):
    return torch.linspace(-1, 1, torch.Size(shape).numel(), device=DEVICE).mul(99).sin().view(shape).to(dtype)


def dispatched(x, at):
    tokens, _, slots = triton_ops.moe_dispatch(x, at, N - 1)
    return triton_ops.moe_combine(tokens, slots)


def replayed(x, at, **options):
    return triton_ops.moe_route(x[:, : N - 1], 2, experts=at, return_counts=True, **options)


def experts(x, at, dtype=torch.float32):
    stacks = table(N - 1, 16, D, dtype=dtype), table(N - 1, D, 8, dtype=dtype)
    return triton_ops.moe_experts(x.to(dtype), at, x[:, :2], *stacks)


# For each of them, N is the least index that is a mistake.
OPS = {
    "sparse_matmul": lambda x, at: triton_ops.sparse_matmul(x[:, :2], at, table(N, D)),
    "gather_linear": lambda x, at: triton_ops.gather_linear(x, table(N, D), at, bias=table(N)),
    "moe_combine": lambda x, at: triton_ops.moe_combine(table(N, D), at, x[:, :2]),
    "moe_dispatch": dispatched,
    "moe_experts": experts,
    "moe_experts-float16": lambda x, at: experts(x, at, torch.float16),
    "moe_route": lambda x, at: replayed(x, at).weights,
    "moe_route-unnormalized": lambda x, at: replayed(x, at, score="sigmoid", normalize=False).weights,
    "moe_route-then-experts": lambda x, at: experts(x, replayed(x, at).experts),
    "gather_log_softmax": lambda x, at: triton_ops.gather_log_softmax(x[:, :N], at),
    "linear_gather_log_softmax": lambda x, at: triton_ops.linear_gather_log_softmax(x, table(N, D), at),
    "linear_gather_log_softmax-bfloat16": lambda x, at: triton_ops.linear_gather_log_softmax(
        x.bfloat16(), table(N, D, dtype=torch.bfloat16), at, ignore_index=N + 1
    ),
}


def with_gradient(op, at):
    result = op(x := table(3, D).requires_grad_(), torch.tensor(at, device=DEVICE))
    return result, *torch.autograd.grad(result, x, torch.ones_like(result))


@pytest.mark.parametrize("mistake", [N, 2**32 + 1])
@pytest.mark.parametrize("name", OPS)
def test_it_is_refused_or_spoils_its_own_row_and_that_rows_gradient(name, mistake, path):
    at = [[0, 1], [2, mistake], [-1, 2]]
    if path == "reference":
        with pytest.raises(IndexError, match=rf"^{name.partition('-')[0]}: \w+ holds {mistake}, which is out of range"):
            with_gradient(OPS[name], at)
        return
    for actual, padded in zip(*(with_gradient(OPS[name], each) for each in (at, [at[0], [2, -1], at[2]])), strict=True):
        assert actual[1].isnan().any()
        assert not padded.isnan().any()
        assert_same_bits(actual[::2], padded[::2])


@pytest.mark.parametrize("name", [each for each in OPS if each.startswith("moe") and each != "moe_combine"])
def test_the_number_of_experts_is_padding(name, path):
    torch.testing.assert_close(*(with_gradient(OPS[name], [[0, 1], [2, each], [each] * 2]) for each in (N - 1, -1)))


def test_a_mistaken_expert_gets_a_slot_past_the_end_and_is_not_counted():
    x, at = table(2, D), torch.tensor([[0, N], [N - 1, 0]], device=DEVICE)
    tokens, offsets, slots = triton_ops.moe_dispatch(x, at, N - 1)
    assert (slots.tolist(), offsets.tolist(), bool(tokens[2:].any())) == ([[0, 4], [-1, 1]], [2, 2, 2], False)
    assert replayed(x, at).counts.tolist() == [2, 0, 0]


def test_what_is_ignored_or_masked_is_no_mistake(path):
    x, at = table(2, D).requires_grad_(), torch.tensor([[0, 1], [255, 255]], device=DEVICE, dtype=torch.uint8)
    log_probs = triton_ops.gather_log_softmax(x, at, ignore_index=255)
    weights = replayed(x, at, mask=torch.tensor([True, False], device=DEVICE)).weights
    for result in (log_probs, weights):
        assert result[1].tolist() == [0, 0]
        assert torch.autograd.grad(result.sum(), x)[0][1].tolist() == [0] * D
    assert triton_ops.in_top_k(x, at[:, 0], D).tolist() == [True, False]


@pytest.mark.parametrize(
    "op",
    [
        lambda x, at: triton_ops.sparse_matmul(x[:, :1], at, table(0, D)),
        lambda x, at: triton_ops.gather_linear(x, table(0, D), at),
        lambda x, at: triton_ops.moe_combine(table(0, D), at),
        lambda x, at: triton_ops.moe_experts(x, at, x[:, :1], table(0, 4, D), table(0, D, 2)),
    ],
)
def test_an_empty_table_has_an_end_too(op, path):
    x, at = table(2, D), torch.tensor([[-1], [1]], device=DEVICE)
    if path == "reference":
        with pytest.raises(IndexError, match="holds 1, which is out of range"):
            op(x, at)
    else:
        padded, mistaken = op(x, at)
        assert (bool(padded.any()), bool(mistaken.isnan().all())) == (False, True)
