"""The experts of the transformers library. Its own interface for other implementations says what they compute."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.activations import ACT2FN

from triton_ops.integrations.transformers.probing import probing
from triton_ops.integrations.transformers.replacing import Replacement, Unsupported, check_floats, original_forward
from triton_ops.ops.common.matmul import MATMUL_DTYPES, autocast_dtype
from triton_ops.ops.moe.grouped_linear import grouped_linear
from triton_ops.ops.moe.moe_combine import moe_combine
from triton_ops.ops.moe.moe_dispatch import moe_dispatch
from triton_ops.ops.moe.moe_experts import moe_experts
from triton_ops.ops.moe.reference import ACTIVATIONS, Gate

_OTHER_NAMES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
# From a function, or the class of one of the library's activations, to its name in `moe_experts`.
_ACTIVATIONS = {function: name for name, function in ACTIVATIONS.items()} | {
    type(ACT2FN[name]): _OTHER_NAMES.get(name, name) for name in ("silu", "gelu", "relu", *_OTHER_NAMES)
}
_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")
_ABSENT = "absent"  # A setting that a module lacks differs from one that is None.


def are_experts(module: Module) -> bool:
    """Only finds candidates. What a module computes is checked before it is replaced."""
    return hasattr(module, "has_gate") or type(module).__name__.endswith("Experts")


def replacement_for(module: Module) -> Replacement:
    interface = inspect.getclosurevars(original_forward(module)).nonlocals.get("experts_interface")
    if type(interface).__qualname__ != "ExpertsInterface" or not hasattr(module, "has_gate"):
        raise Unsupported("it does not use the interface that transformers has for experts")
    check_floats(module)
    return patched_forward


def patched_forward(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (forward if module.down_proj.dtype in MATMUL_DTYPES else original)(module, *args, **kwargs)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Expert parallelism gives an absent expert the number of experts as its id, which to our ops is padding."""
    # The library's own `grouped_mm` experts also round the tokens to their weights' dtype.
    tokens = hidden_states if autocast_dtype(hidden_states) else hidden_states.to(module.down_proj.dtype)
    if (gate := _gate_of(module)) is None:
        return _in_steps(module, tokens, top_k_index, top_k_weights).to(hidden_states.dtype)
    stacks = [x.mT if module.is_transposed else x for x in (module.gate_up_proj, module.down_proj)]
    options = _options(module, *gate)
    if module.has_bias:
        options |= {"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
    return moe_experts(tokens, top_k_index, top_k_weights, *stacks, **options).to(hidden_states.dtype)


def _options(module: Any, activation: str, limit: str, alpha: str, adds_one: bool, interleaved: bool) -> dict[str, Any]:
    """`limit` and `alpha` name attributes, or are empty."""
    numbers = {name: getattr(module, own) for name, own in (("limit", limit), ("alpha", alpha)) if own}
    return {"activation": activation, "up_offset": 1 if adds_one else 0, "interleaved": interleaved, **numbers}


def _gate_of(module: Any) -> tuple[Any, ...] | None:
    if not module.has_gate or _has_norm(module) or "_apply_gate" in vars(module):
        return None
    act_fn: Any = getattr(module, "act_fn", None)
    activation = _ACTIVATIONS.get(type(act_fn) if isinstance(act_fn, Module) else act_fn)
    numbers = [getattr(module, name, _ABSENT) for name in (*_LIMITS, *_ALPHAS)]
    if not all(x is None or isinstance(x, (int, float, str)) for x in numbers):
        return None
    return _known_gate(type(module)._apply_gate, activation, *numbers)


@torch.compiler.assume_constant_result
def _known_gate(*settings: Any) -> tuple[Any, ...] | None:
    """Dynamo traces through `functools.cache`, so the cached function cannot be marked as constant itself."""
    return _probed_gate(*settings)


class _Settings(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise Unsupported(name)  # an `AttributeError` would let the gate's code take a default that the module lacks


@functools.cache
def _probed_gate(apply_gate: Callable[..., Tensor], activation: str | None, *numbers: Any) -> tuple[Any, ...] | None:
    """Returns the arguments of `_options` that give this function's results, if it needs no other attribute."""
    settings = {name: x for name, x in zip((*_LIMITS, *_ALPHAS), numbers, strict=True) if x != _ABSENT}
    module = _Settings(**settings, **{"act_fn": ACTIVATIONS[activation]} if activation else {})
    limits, alphas = ([name for name in names if settings.get(name)] for names in (_LIMITS, _ALPHAS))
    candidates: Any = itertools.product(ACTIVATIONS, ["", *limits], ["", *alphas], *[(False, True)] * 2)
    with probing(), contextlib.suppress(Exception):
        hidden = torch.randn(64, 64, dtype=torch.float32) * torch.logspace(-2, 4, 64, dtype=torch.float32)[:, None]
        theirs = apply_gate(module, hidden)
        for candidate in candidates:
            gate = Gate(**_options(module, *candidate))
            if torch.allclose(torch.mul(*gate.factors(*gate.halves(hidden))), theirs, rtol=2e-5, atol=2e-5):
                return candidate
    return None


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
