"""The experts give finite results wherever torch's lines do."""

import pytest
import torch

from tests.ops.moe.support import plain_experts
from tests.ops.sparse.support import with_gradients
from tests.support import DEVICE
from triton_ops import moe_experts, pin_config


def one_expert(token, gate, up, weight, down, dtype):
    """It has one token, and a width of 1."""
    floats = [torch.tensor(each, dtype=dtype, device=DEVICE) for each in ([[token]], [[[gate], [up]]], [[[down]]])]
    return floats[0], torch.tensor([[0]], device=DEVICE), torch.tensor([[weight]], device=DEVICE), *floats[1:]


def relu_experts(*operands):
    return moe_experts(*operands, activation="relu")


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize(
    ("gate", "weight", "down", "grad"),
    [(100, 8.0, 0.01, 2**-8), (2**-6, 2.0**-15, 2**12, 2**10)],
    ids=["large", "small"],
)
def test_a_routers_weight_takes_no_float16_out_of_its_range(gate, weight, down, grad, copies, path):
    operands, grad = one_expert(1, gate, gate, weight, down, torch.float16), torch.tensor([[grad]], device=DEVICE)
    config = {"algorithm": "grouped", "rows": 16, "columns": 64, "stages": 2, "copies": copies}
    with pin_config("moe_experts_backward", config):
        actual = with_gradients(relu_experts, *operands, grad=grad)
    precise = [x.double() if x.is_floating_point() else x for x in operands]
    expected = with_gradients(plain_experts, *precise, "relu", grad=grad)
    assert actual[0].item() == pytest.approx(gate * gate * weight * down, rel=1e-3)
    torch.testing.assert_close([x.double() for x in actual], expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_closed_relu_stops_an_infinite_gradient(dtype, path):
    grad = torch.tensor([[torch.inf]], device=DEVICE)
    of_gate, _ = with_gradients(relu_experts, *one_expert(1, -1, 2, 1.0, 3, dtype), grad=grad)[3].flatten()
    assert of_gate == 0


@pytest.mark.parametrize("rows", [0, 1])
def test_no_tokens_or_a_zero_tensor_upstream_give_float16_gradients_of_zeros(rows, path):
    token, expert, weight, *stacks = one_expert(1, 1, 2, 0.5, 3, torch.float16)
    leaves = [each.requires_grad_() for each in (token[:rows], weight[:rows], *stacks)]
    result = moe_experts(leaves[0], expert[:rows], *leaves[1:])
    grad = torch._efficientzerotensor(result.shape, dtype=result.dtype, device=DEVICE)
    for gradient, leaf in zip(torch.autograd.grad(result, leaves, grad), leaves, strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))
