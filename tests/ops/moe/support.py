"""The experts' block as a plain loop, and operands on which it is exact."""

import functools
from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import gelu, relu, silu

from tests.ops.sparse.support import assert_exact, integers
from tests.support import DEVICE
from triton_ops import moe_experts
from triton_ops.core.tensors import contiguous

ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": partial(gelu, approximate="tanh"), "relu": relu}


def rounded(x, forward=None, backward=None):
    """Its value, its gradient or both, to these dtypes."""
    x = x + (x.detach().to(forward or x.dtype) - x.detach())
    if backward and x.requires_grad:
        x.register_hook(lambda grad: grad.to(backward).to(grad.dtype))
    return x


def plain_experts(input, experts, weights, gate_up, down, activation="silu", dtype=None):
    """With a `dtype`, it rounds where the manual says that `moe_experts` does."""
    tokens, weights = input.reshape(-1, input.shape[-1]), weights.reshape(-1, weights.shape[-1])
    total = torch.zeros_like(tokens)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, choice = (experts.reshape(weights.shape) == expert).nonzero(as_tuple=True)
        gate, up = rounded(rounded(tokens[token], None, dtype) @ first.T, dtype, dtype).chunk(2, -1)
        gated, scale = ACTIVATIONS[activation](gate) * up, weights[token, choice, None]
        if dtype == torch.float16:
            outputs = rounded(rounded(gated, dtype) @ second.T, dtype) * scale.detach()
            outputs = outputs + (gated @ second.T).detach() * (scale - scale.detach())  # its gradient is not rounded
        else:
            outputs = rounded(rounded(gated * scale, dtype) @ second.T, dtype)
        total = total.index_add(0, token, outputs)
    return total.view(input.shape)


def experts_among(count, *shape, dtype=torch.int64):
    """Some repeat, and some are padding at either end."""
    return torch.randint(-1, count + 1, shape).to(DEVICE, dtype)


def block_operands(tokens, k, count, d, inner, dtype=torch.float32):
    """Small integers. Some experts repeat, and some are padding."""
    floats = functools.partial(integers, dtype=dtype, most=1)
    routing = experts_among(count, tokens, k), integers(tokens, k, most=2)
    return [floats(tokens, d), *routing, floats(count, 2 * inner, d), floats(count, d, inner)]


def random_operands(tokens, k, count, d, inner, dtype=torch.float32):
    weights, experts = torch.randn(tokens, count, device=DEVICE).softmax(-1).topk(k)
    shapes = (count, 2 * inner, d), (count, d, inner)
    stacks = [torch.randn(each, dtype=dtype, device=DEVICE).mul_(each[-1] ** -0.5) for each in shapes]
    return [torch.randn(tokens, d, dtype=dtype, device=DEVICE), experts, weights, *stacks]


def assert_exact_block(*operands, dtype=None, function=moe_experts):
    plain = functools.partial(plain_experts, activation="relu", dtype=dtype or operands[0].dtype)
    grad = integers(*operands[0].shape, most=1)
    return assert_exact(functools.partial(function, activation="relu"), plain, *operands, grad=grad)


def with_every_gate_option(call):
    """Yields the description of a pass as for DeepSeek-V4, and as for GPT-OSS."""
    yield replace(call, limit=float)
    options = dict.fromkeys(("limit", "alpha", "up_offset"), float) | {"activation": "silu", "interleaved": True}
    for name in ("gate_up", "down"):
        if stack := getattr(call, name, None):
            _, rows, columns = stack.shape
            options[name] = stack._replace(strides=(rows * columns, 1, rows))
            if call.name == "moe_experts":
                options[f"{name}_bias"] = contiguous(stack.shape[:2], stack.dtype)
    yield replace(call, **options)
