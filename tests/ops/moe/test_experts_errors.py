"""Each error of the experts' ops names the function, the argument and the cause."""

import re

import pytest
import torch

from tests.ops.moe.support import block_operands
from triton_ops import moe_combine, moe_dispatch, moe_experts
from triton_ops.ops.moe.grouped_linear import grouped_linear

OPERANDS = dict(zip(("input", "experts", "weights", "gate_up", "down"), block_operands(3, 2, 5, 8, 6), strict=True))
x, at, weights, gate_up, down = OPERANDS.values()


def experts_with(**changes):
    return lambda: moe_experts(**OPERANDS | changes)


def repeated(count, *tensors):
    return [each[:1].expand(count, *each.shape[1:]) for each in tensors]


def second_derivative():
    leaf = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(experts_with(input=leaf)().sum(), leaf, create_graph=True)
    first.sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: moe_dispatch(x, weights, 5), NotImplementedError, "moe_dispatch: experts has dtype torch.float32"),
        (lambda: moe_dispatch(x, at[:2], 5), RuntimeError, "experts has shape [2, 2], but input [3, 8] need [3, any]"),
        (lambda: moe_dispatch(x.long(), at, 5), NotImplementedError, "moe_dispatch: input has dtype torch.int64"),
        (lambda: moe_dispatch(x, at, 0), RuntimeError, "num_experts must be from 1 to 2**20, not 0"),
        (lambda: moe_dispatch(x, at, 2**40), RuntimeError, "num_experts must be from 1 to 2**20"),
        (lambda: moe_dispatch(x, at, 5.0), TypeError, "num_experts must be an int, not float"),
        (lambda: moe_dispatch(*repeated(2**30, x, at), 5), RuntimeError, "moe_dispatch: experts is too large"),
        (lambda: moe_combine(x, weights), NotImplementedError, "moe_combine: slots has dtype torch.float32"),
        (lambda: moe_combine(x[0], at), RuntimeError, "outputs must have shape (rows, d), but it has [8]"),
        (lambda: moe_combine(None, at), TypeError, "moe_combine: outputs must be a Tensor, not NoneType"),
        (lambda: moe_combine(x.double(), at), NotImplementedError, "outputs has dtype torch.float64"),
        (lambda: moe_combine(x, at, weights[:, 0]), RuntimeError, "weights has shape [3], but slots has [3, 2]"),
        (lambda: moe_combine(x, at, at), NotImplementedError, "moe_combine: weights has dtype torch.int64"),
        (experts_with(experts=weights), NotImplementedError, "moe_experts: experts has dtype torch.float32"),
        (experts_with(experts=at[0]), RuntimeError, "experts has shape [2], but input [3, 8] need [3, any]"),
        (experts_with(weights=weights.T), RuntimeError, "weights has shape [2, 3], but experts has [3, 2]"),
        (experts_with(weights=None), TypeError, "weights must be a Tensor, not NoneType"),
        (experts_with(gate_up=gate_up.mT), RuntimeError, "gate_up has shape [5, 8, 12], but input of width 8 needs"),
        (experts_with(gate_up=gate_up[:, 1:]), RuntimeError, "needs [experts, 2 * inner, 8]"),
        (experts_with(gate_up=gate_up[0]), RuntimeError, "gate_up has shape [12, 8]"),
        (experts_with(down=down.mT), RuntimeError, "down has shape [5, 6, 8], but gate_up [5, 12, 8] needs [5, 8, 6]"),
        (experts_with(down=down[1:]), RuntimeError, "down has shape [4, 8, 6]"),
        (experts_with(down=down.half()), RuntimeError, "down has dtype torch.float16, but input has torch.float32"),
        (experts_with(down=down.to("meta")), RuntimeError, "down is on meta, but input is on"),
        (
            experts_with(gate_up_bias=down[..., 0]),
            RuntimeError,
            "gate_up_bias has shape [5, 8], but gate_up [5, 12, 8]",
        ),
        (experts_with(down_bias=down[..., 0].half()), RuntimeError, "down_bias has dtype torch.float16"),
        (experts_with(limit=0), ValueError, "moe_experts: limit must be positive, not 0"),
        (experts_with(up_offset=torch.nan), ValueError, "up_offset must be finite in float32"),
        (experts_with(alpha="2"), TypeError, "alpha must be a Python number, not str"),
        (experts_with(alpha=2, activation="gelu"), ValueError, 'alpha is for the activation "silu"'),
        (experts_with(interleaved=None), TypeError, "interleaved must be a bool"),
        (experts_with(activation="swish"), ValueError, "moe_experts: activation must be"),
        (experts_with(activation=torch.relu), (TypeError, ValueError), "moe_experts: activation must be"),
        (lambda: moe_experts(*repeated(2**29, x, at, weights), gate_up, down), RuntimeError, "experts is too large"),
        (lambda: moe_experts(x, at, weights, *repeated(2**21, gate_up, down)), RuntimeError, "the limit is 2**20"),
        (lambda: grouped_linear(x, gate_up, at[0].int()), RuntimeError, "offsets has shape [2], but weight"),
        (lambda: grouped_linear(x[:, :0], down[:2, :, :0], at[0].int(), x[:2]), RuntimeError, "a width of at least 1"),
        (second_derivative, NotImplementedError, "a second derivative is not supported; use moe_dispatch, torch's"),
        (
            lambda: torch.func.jvp(lambda x: experts_with(input=x)(), (x,), (x,)),
            NotImplementedError,
            "moe_experts: forward-mode differentiation is not supported",
        ),
    ],
)
def test_error(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
