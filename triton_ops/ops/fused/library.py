"""The training ops as torch sees them: their schemas and their derivatives."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops.ops.fused.in_top_k import InTopKCall
from triton_ops.ops.fused.log_softmax import GatherLogSoftmaxCall, TopkLogSoftmaxCall
from triton_ops.ops.fused.log_softmax_backward import LogSoftmaxBackwardCall
from triton_ops.ops.fused.mask import KeepCall, TopkMaskCall
from triton_ops.ops.fused.registration import define
from triton_ops.ops.fused.route import RouteBackwardCall, RouteCall


def _save(ctx: Any, tensors: Sequence[Tensor | None], options: Sequence[Any], constant: Sequence[Tensor] = ()) -> None:
    """What the backward op takes after the gradients, and the results that have no gradient."""
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.options = options
    ctx.mark_non_differentiable(*constant)
    ctx.set_materialize_grads(False)


def _only_first(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _remember_topk_log_softmax(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    (logits, temperature, _), (_, indices, normalisers) = inputs, output
    _save(ctx, (logits, indices, normalisers), (temperature, True), constant=(indices, normalisers))


def _remember_gather(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, indices, temperature = inputs
    _save(ctx, (logits, indices, output[1]), (temperature, False), constant=output[1:])


def _log_softmax_gradients(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    return _only_first(ctx, None if grad is None else log_softmax_backward(grad, *ctx.saved_tensors, *ctx.options))


def _remember_mask(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, _, _, dim, by, keep_ties = inputs
    _save(ctx, (output[1], input.detach() if keep_ties else None), (dim, by), constant=output[1:])


def _remember_keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _save(ctx, inputs[1:3], inputs[3:])


def _kept(ctx: Any, source: Tensor | None, *_: object) -> Tensor | None:
    """Keeping is linear and its own transpose, so this gives every derivative of `topk_mask`."""
    return None if source is None else _keep(source, *ctx.saved_tensors, *ctx.options)


def _keep_gradients(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    return _only_first(ctx, _kept(ctx, grad))


def _remember_route(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, _, scale, k, score, *_, normalize, ctx.has_scores, _ = inputs
    if normalize and logits.requires_grad and type(k) is int and k == 1:
        warnings.warn(
            "moe_route: with k=1 and normalize=True every weight is `scale`, so the weights give the logits no "
            "gradient. Pass normalize=False to train the router through them",
            stacklevel=1,  # so that it is shown once, wherever the calls are
        )
    _, experts, scores, counts = output
    _save(ctx, (logits, experts), (scale, score, normalize), (experts, counts, *([] if ctx.has_scores else [scores])))


def _route_gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    wanted = grads[0], grads[2] if ctx.has_scores else None
    return _only_first(ctx, _route_backward(*wanted, *ctx.saved_tensors, *ctx.options))


in_top_k = define(InTopKCall, "(Tensor predictions, Tensor targets, SymInt k, str ties, bool finite_only) -> Tensor")
topk_log_softmax = define(
    TopkLogSoftmaxCall,
    "(Tensor logits, Scalar temperature, SymInt k) -> (Tensor, Tensor, Tensor)",
    _remember_topk_log_softmax,
    _log_softmax_gradients,
)
gather_log_softmax = define(
    GatherLogSoftmaxCall,
    "(Tensor logits, Tensor indices, Scalar temperature) -> (Tensor, Tensor)",
    _remember_gather,
    _log_softmax_gradients,
)
log_softmax_backward = define(
    LogSoftmaxBackwardCall,
    "(Tensor grad, Tensor logits, Tensor indices, Tensor normalisers, Scalar temperature, bool distinct,"
    " bool is_part=False) -> Tensor",
)
topk_mask = define(
    TopkMaskCall,
    "(Tensor input, Scalar fill, SymInt k, int dim, str by, bool keep_ties) -> (Tensor, Tensor)",
    _remember_mask,
    _keep_gradients,
    lambda ctx, tangent, *_: (_kept(ctx, tangent), None),
)
_keep = define(
    KeepCall,
    "(Tensor source, Tensor kept, Tensor? ranked, int dim, str by) -> Tensor",
    _remember_keep,
    _keep_gradients,
    _kept,
)
moe_route = define(
    RouteCall,
    "(Tensor logits, Tensor? bias, Scalar scale, SymInt k, str score, SymInt groups, SymInt top_groups,"
    " SymInt group_top, bool normalize, bool return_scores, bool return_counts) -> (Tensor, Tensor, Tensor, Tensor)",
    _remember_route,
    _route_gradients,
)
_route_backward = define(
    RouteBackwardCall,
    "(Tensor? weights_grad, Tensor? scores_grad, Tensor logits, Tensor experts, Scalar scale, str score,"
    " bool normalize) -> Tensor",
)
