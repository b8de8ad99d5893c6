"""`moe_dispatch` and `moe_combine`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.moe.support import experts_among
from tests.ops.sparse.support import assert_exact, dense_matmul, integers
from tests.support import DEVICE, MATMUL_DTYPES, assert_same_bits, random_bits
from triton_ops import moe_combine, moe_dispatch


def plain_dispatch(input, experts, count):
    """With Python's own stable sort."""
    ids, rows = experts.flatten().tolist(), input.reshape(input.shape[:-1].numel(), input.shape[-1])
    order = sorted((at for at, each in enumerate(ids) if 0 <= each < count), key=ids.__getitem__)
    slots = torch.full((len(ids),), -1, device=DEVICE)
    slots[order] = torch.arange(len(order), device=DEVICE)
    offsets = [sum(0 <= each <= expert for each in ids) for expert in range(count)]
    tokens = rows[[at // experts.shape[-1] for at in order]], rows.new_zeros(len(ids) - len(order), rows.shape[1])
    return torch.cat(tokens), torch.tensor(offsets, dtype=torch.int32, device=DEVICE), slots.view(experts.shape)


def plain_combine(outputs, slots, weights=None):
    return dense_matmul(outputs.new_ones(slots.shape) if weights is None else weights, slots, outputs)


@settings(max_examples=15)
@given(
    leading=st.sampled_from([(), (1,), (7,), (2, 3), (90,)]),
    k=st.integers(1, 4),
    count=st.sampled_from([1, 3, 300]),
    d=st.sampled_from([1, 8, 21, 600]),
    dtype=st.sampled_from(MATMUL_DTYPES),
    index_dtype=st.sampled_from([torch.int16, torch.int32, torch.int64]),
)
def test_both_directions_are_exact(leading, k, count, d, dtype, index_dtype):
    input, experts = integers(*leading, d, dtype=dtype), experts_among(count, *leading, k, dtype=index_dtype)
    tokens, _, slots, _ = assert_exact(moe_dispatch, plain_dispatch, input, experts, count)
    assert_exact(moe_combine, plain_combine, tokens, slots, *[integers(*slots.shape)] * (k % 2))


@pytest.mark.parametrize("dtype", MATMUL_DTYPES)
def test_every_bit_of_a_strided_token_is_copied(dtype):
    input, experts = random_bits((40, 6), dtype).T[:, 1::2], experts_among(3, 2, 6).T
    for actual, expected in zip(moe_dispatch(input, experts, 3), plain_dispatch(input, experts, 3), strict=True):
        assert_same_bits(actual, expected)


def test_padding_has_no_row_and_adds_nothing():
    input, experts = integers(2, 8).requires_grad_(), torch.tensor([[0, -1], [-1, -1]], device=DEVICE)
    tokens, offsets, slots = moe_dispatch(input, experts, 2)
    assert (offsets.tolist(), slots.tolist(), tokens[1:].any()) == ([1, 1], [[0, -1], [-1, -1]], False)
    weights = torch.tensor([[2, torch.nan], [torch.inf, 1]], device=DEVICE, requires_grad=True)
    result = moe_combine(tokens.index_fill(0, torch.arange(1, 4, device=DEVICE), torch.nan), slots, weights)
    assert result.tolist() == [(2 * input[0]).tolist(), [0] * 8]
    result.sum().backward()
    assert (input.grad.tolist(), weights.grad.tolist()) == ([[2] * 8, [0] * 8], [[input[0].sum(), 0], [0, 0]])


@pytest.mark.parametrize(("tokens", "k", "d"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_an_empty_result_stays_in_the_graph(tokens, k, d):
    input, experts = integers(tokens, d).requires_grad_(), experts_among(4, tokens, k)
    dispatch, weights = moe_dispatch(input, experts, 4), integers(tokens, k).requires_grad_()
    torch.testing.assert_close(tuple(dispatch), plain_dispatch(input, experts, 4))
    gradients = torch.autograd.grad(moe_combine(dispatch.tokens, dispatch.slots, weights).sum(), (input, weights))
    torch.testing.assert_close(gradients, (torch.zeros_like(input), torch.zeros_like(weights)))


def test_float32_weights_are_not_rounded_to_the_outputs_dtype():
    outputs = torch.tensor([[256.0], [-256.0]], dtype=torch.bfloat16, device=DEVICE)
    slots, weights = torch.tensor([0, 1], device=DEVICE), torch.tensor([1 + 2**-12, 1], device=DEVICE)
    with torch.autocast(DEVICE.type, torch.float16):
        assert_same_bits(moe_combine(outputs, slots, weights), outputs.new_tensor([2**-4]))


def test_forward_mode_and_second_derivatives():
    def through(dispatch, combine):
        def loss(x):
            tokens, _, slots = dispatch(x, experts, 3)
            return combine(tokens.square(), slots, x[:, :2]).square().sum()

        gradient = torch.func.grad(loss)
        return torch.func.jvp(loss, (x,), (v,)), torch.func.grad(lambda x: (gradient(x) * v).sum())(x)

    x, v, experts = integers(4, 3), integers(4, 3), experts_among(3, 4, 2)
    selector, _, slots = plain_dispatch(torch.eye(4, device=DEVICE), experts, 3)
    expected = through(lambda x, *_: (selector @ x, None, slots), plain_combine)
    torch.testing.assert_close(through(moe_dispatch, moe_combine), expected, rtol=0, atol=0)
