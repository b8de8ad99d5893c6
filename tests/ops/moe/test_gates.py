"""The biases and the clamped gates of `moe_experts`, against a plain loop in float64."""

import pytest
import torch
from torch.nn.functional import linear

from tests.ops.head.support import relative_error
from tests.ops.moe.support import ACTIVATIONS, block_operands, experts_among, random_operands
from tests.ops.sparse.support import assert_exact, in_float64, integers, with_gradients
from tests.support import DEVICE
from triton_ops import moe_experts
from triton_ops.core.gpu import Gpu

GPT_OSS = {"limit": 1.5, "alpha": 1.702, "up_offset": 1, "interleaved": True}


def ours(**options):
    def run(*operands):
        biases = dict(zip(("gate_up_bias", "down_bias"), operands[5:], strict=False))
        return moe_experts(*operands[:5], **biases, **options)

    return run


def plain(activation="silu", limit=torch.inf, alpha=1, up_offset=0, interleaved=False):
    def run(input, experts, weights, *stacks):
        total = 0
        for expert, (gate_up, down, *biases) in enumerate(zip(*stacks, strict=True)):
            hidden = linear(input, gate_up, *biases[:1])
            gate, up = hidden.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else hidden.chunk(2, -1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            outputs = linear(ACTIVATIONS[activation](gate * alpha) / alpha * (up + up_offset), down, *biases[1:])
            total = total + outputs * (weights * (experts == expert)).sum(-1, keepdim=True)
        return total

    return run


def with_biases(operands, is_transposed=False, make=torch.randn_like):
    *others, gate_up, down = operands
    stacks = [x.mT.contiguous().mT if is_transposed else x for x in (gate_up, down)]
    return [*others, *stacks, *(make(x[..., 0]) for x in stacks)]


def check(operands, most_error, **options):
    grad = integers(*operands[0].shape)
    exact = with_gradients(plain(**options), *map(in_float64, operands), grad=grad)
    for actual, expected in zip(with_gradients(ours(**options), *operands, grad=grad), exact, strict=True):
        assert relative_error(actual, expected) < most_error


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(
    "options",
    [{}, {"limit": 0.5}, {"limit": 1, "activation": "gelu"}, {"alpha": 0.5, "up_offset": -2}, GPT_OSS],
    ids=str,
)
def test_each_option_in_float32_with_padding(options):
    operands = with_biases(random_operands(9, 2, 3, 21, 70))
    operands[1] = experts_among(3, 9, 2)
    check(operands, 5e-6, **options)


@pytest.mark.parametrize("has_tma", [True, False])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("dtype", "interleaved"), [(torch.bfloat16, True), (torch.float16, False)], ids=str)
def test_small_integers_are_exact_also_at_the_limit(dtype, interleaved, is_transposed, has_tma, monkeypatch, plans_run):
    monkeypatch.setattr(Gpu, "has_tma", has_tma)
    operands = with_biases(block_operands(5, 2, 3, 8, 40, dtype), is_transposed, lambda x: x.roll(1))
    options = {"activation": "relu", "limit": 2, "up_offset": 1, "interleaved": interleaved}
    assert_exact(ours(**options), plain(**options), *operands, grad=integers(5, 8, most=1))
    if interleaved:  # the weights are read as they lie in memory
        assert not any(each.kernel.__name__ == "tiled_kernel" for each in plans_run[0].launches)


def test_float32_parameters_under_autocast():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(with_biases(random_operands(9, 2, 3, 16, 24), is_transposed=True), 2**-6, **GPT_OSS | {"limit": 9})


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "is_transposed"), [({"limit": 30}, False), (GPT_OSS | {"limit": 30}, True)])
def test_at_full_size(options, is_transposed):
    """The limit is out of reach, because rounding would move a few values across it."""
    check(with_biases(random_operands(4096, 4, 8, 1440, 1440, torch.bfloat16), is_transposed), 2**-7, **options)


def test_a_gradient_with_no_memory_gives_zeros():
    operands = with_biases(random_operands(9, 2, 3, 16, 24))
    grad = torch._efficientzerotensor(9, 16, device=DEVICE)
    leaves = [x.requires_grad_() for x in operands if x.is_floating_point()]
    assert not any(each.any() for each in torch.autograd.grad(ours(**GPT_OSS)(*operands), leaves, grad))


@pytest.mark.gpu
@pytest.mark.alone
def test_an_expert_whose_weights_lie_past_2_to_the_31():
    *tokens, gate_up, down, gate_up_bias, down_bias = with_biases(
        random_operands(300, 1, 1, 4096, 2048, torch.bfloat16)
    )
    tokens[1] = torch.zeros_like(tokens[1])
    stacks, grad = (gate_up, down, gate_up_bias, down_bias), integers(300, 4096)
    alone = with_gradients(ours(**GPT_OSS), *tokens, *stacks, grad=grad)
    tokens[1] = tokens[1] + 129
    last = with_gradients(
        ours(**GPT_OSS), *tokens, *(torch.cat([x.new_zeros(129, *x.shape[1:]), x]) for x in stacks), grad=grad
    )
    for actual, expected in zip(last, alone, strict=True):
        assert relative_error(actual[-len(expected) :], expected.double()) < 2**-8
