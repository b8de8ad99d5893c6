"""What only a GPU can show of the experts' ops: real sizes, their errors, their memory and their bits."""

import functools

import pytest
import torch

from tests.ops.head.support import relative_error
from tests.ops.moe.support import plain_experts, random_operands
from tests.ops.sparse.support import in_float64, integers, with_gradients
from tests.support import DEVICE, assert_same_bits
from triton_ops import moe_combine, moe_dispatch, moe_experts

pytestmark = pytest.mark.gpu
bf16 = torch.bfloat16


def with_half_on_one_expert(operands):
    operands[1][::2, 0] = 1
    return operands


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((8192, 8, 32, 1024, 768), bf16),
        ((16384, 8, 128, 512, 128), bf16),
        ((2048, 2, 4, 1024, 4200), torch.float16),
        ((3000, 3, 7, 1001, 333), bf16),
        ((37, 8, 2304, 256, 64), bf16),
    ],
    ids=str,
)
def test_the_error_is_no_worse_than_that_of_the_plain_loop(sizes, dtype):
    input, experts, weights, *stacks = operands = with_half_on_one_expert(random_operands(*sizes, dtype))
    grad = torch.randn_like(input)
    exact = with_gradients(plain_experts, *map(in_float64, operands), grad=grad)
    plain = with_gradients(plain_experts, input, experts, weights.to(dtype), *stacks, grad=grad)
    for ours, theirs, expected in zip(with_gradients(moe_experts, *operands, grad=grad), plain, exact, strict=True):
        assert relative_error(ours, expected) <= relative_error(theirs, expected)


@pytest.mark.parametrize("sizes", [(4096, 8, 16, 1024, 768), (16384, 8, 128, 512, 128)], ids=str)
def test_a_call_has_the_same_bits_100_times(sizes):
    operands = with_half_on_one_expert(random_operands(*sizes, bf16))
    step = functools.partial(with_gradients, moe_experts, *operands, grad=torch.randn_like(operands[0]))
    first = step()
    assert all(all(map(torch.equal, step(), first)) for _ in range(100))


def test_dispatch_and_combine_past_2_to_the_31_elements():
    input, experts = integers(38000, 7168, dtype=bf16).requires_grad_(), torch.randint(256, (38000, 8), device=DEVICE)
    tokens, _, slots = moe_dispatch(input, experts, 256)
    assert torch.equal(tokens[-9000:], input[experts.flatten().argsort(stable=True)[-9000:] // 8])
    weights = integers(38000, 8).requires_grad_()
    result = moe_combine(tokens, slots, weights)
    assert torch.equal(result, input * weights.sum(-1, keepdim=True).to(bf16))
    of_input, of_weights = torch.autograd.grad(result, (input, weights), input.detach())
    assert torch.equal(of_input, result)
    assert torch.equal(of_weights, input.float().square().sum(-1, keepdim=True).expand(-1, 8))


def test_padding_past_2_to_the_31_elements_is_cleared():
    input, experts = integers(38000, 7168, dtype=bf16), torch.randint(256, (38000, 8), device=DEVICE)
    experts[:1000] = -1
    input.new_ones(experts.numel(), 7168)  # the result gets this memory
    tokens, _, _ = moe_dispatch(input, experts, 256)
    assert not tokens[-8000:].any()
    assert torch.equal(tokens[-8001], input[experts.flatten().argsort(stable=True)[-1] // 8])


@pytest.mark.parametrize(("d", "inner"), [(7168, 64), (7168, 320), (64, 7168)])
def test_the_block_past_2_to_the_31_elements(d, inner):
    """Only the tokens that are checked have a gradient, and the last expert's rows have the largest offsets."""
    input, experts, weights, *stacks = operands = random_operands(38000, 8, 64, d, inner, bf16)
    grad, part = torch.zeros_like(input), slice(-300, None)
    grad[part] = torch.randn_like(grad[part])
    ours = with_gradients(moe_experts, *operands, grad=grad)
    few = [input[part], experts[part], weights[part], *stacks]
    exact = with_gradients(plain_experts, *map(in_float64, few), grad=grad[part])
    for actual, expected in zip([*(x[part] for x in ours[:3]), *ours[3:]], exact, strict=True):
        assert relative_error(actual, expected) < torch.finfo(bf16).eps


@pytest.mark.parametrize(
    ("sizes", "unused"), [((500, 2, 2, 4096, 2048), 258), ((20000, 2, 2, 1024, 512), 2050)], ids=["whole", "in pieces"]
)
def test_weights_past_2_to_the_31_elements(sizes, unused):
    input, experts, weights, *stacks = random_operands(*sizes, bf16)
    padded = [torch.cat([x.new_zeros(unused, *x.shape[1:]), x]) for x in stacks]
    grad = torch.randn_like(input)
    ours = with_gradients(moe_experts, input, experts + unused, weights, *padded, grad=grad)
    exact = with_gradients(plain_experts, *map(in_float64, (input, experts, weights, *stacks)), grad=grad)
    for actual, expected in zip([*ours[:3], *(x[unused:] for x in ours[3:])], exact, strict=True):
        assert relative_error(actual, expected) < torch.finfo(bf16).eps
    assert_same_bits(ours[3][unused - 1], torch.zeros_like(stacks[0][0]))


def test_the_peak_memory_of_both_passes():
    operands = random_operands(16384, 8, 128, 2048, 768, bf16)
    grad = torch.randn_like(operands[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(moe_experts, *operands, grad=grad)
    assert torch.cuda.max_memory_allocated() - before < 2300e6
