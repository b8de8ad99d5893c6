"""The experts of the transformers library, through its own interface for other implementations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops.ops.common.matmul import autocast_dtype
from triton_ops.ops.moe.grouped_linear import grouped_linear
from triton_ops.ops.moe.moe_combine import moe_combine
from triton_ops.ops.moe.moe_dispatch import moe_dispatch
from triton_ops.ops.moe.moe_experts import moe_experts

# The library's name for each activation that `moe_experts` has.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}


def register_with_transformers() -> None:
    """Makes `experts_implementation="triton_ops"` work in the transformers library, from version 5.7.

    Call it before a model is built or loaded, or before `model.set_experts_implementation("triton_ops")`.
    """
    try:
        from transformers.utils.versions import require_version

        require_version("transformers>=5.7")  # earlier versions refuse any name but their own
        from transformers.activations import ACT2FN
        from transformers.integrations import moe
    except ImportError as error:
        raise ImportError(f"register_with_transformers needs transformers 5.7 or later: {error}") from error
    activations = {type(ACT2FN[theirs]): ours for theirs, ours in _ACTIVATIONS.items()}
    forward = functools.partial(_forward, moe._default_apply_gate, activations)
    moe.ExpertsInterface.register("triton_ops", forward)


def _forward(
    usual_gate: Callable[..., Tensor],
    activations: dict[type, str],
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Expert parallelism gives an absent expert the number of experts as its id, which to our ops is padding."""
    # The library's own `grouped_mm` experts also round the tokens to their weights' dtype.
    tokens = hidden_states if autocast_dtype(hidden_states) else hidden_states.to(module.down_proj.dtype)
    activation = activations.get(type(getattr(module, "act_fn", None)))
    has_usual_gate = module.has_gate and vars(module).get("_apply_gate", type(module)._apply_gate) is usual_gate
    if activation and has_usual_gate and not (module.has_bias or module.is_transposed or _has_norm(module)):
        projections = module.gate_up_proj, module.down_proj
        result = moe_experts(tokens, top_k_index, top_k_weights, *projections, activation=activation)
    else:
        result = _in_steps(module, tokens, top_k_index, top_k_weights)
    return result.to(hidden_states.dtype)


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _in_steps(module: Any, input: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Runs the experts with the module's own functions between the matmuls."""
    count = module.down_proj.shape[0]
    tokens, offsets, slots = moe_dispatch(input, experts, count)

    def project(rows: Tensor, name: str) -> Tensor:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return grouped_linear(rows, weight.mT if module.is_transposed else weight, offsets, bias)

    if module.has_gate:
        hidden = module._apply_gate(project(tokens, "gate_up_proj"))
    else:
        hidden = module.act_fn(project(tokens, "up_proj"))
    outputs = project(hidden, "down_proj")
    if _has_norm(module):
        rows = torch.arange(tokens.shape[0], dtype=torch.int32, device=tokens.device)
        outputs = module._apply_post_expert_norm(
            outputs, torch.bucketize(rows, offsets, right=True).clamp(max=count - 1)
        )
    return moe_combine(outputs, slots, weights)
