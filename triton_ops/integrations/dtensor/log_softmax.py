"""The log-softmax ops where ranks share out the classes. They exchange each row's normalisers and chosen logits.

With the whole rows' normalisers, a part's gradient needs nothing from the other ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.autograd import describe, save
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options
from triton_ops.integrations.dtensor.rows import Parts, ShardedRows
from triton_ops.ops.common.softmax import partial_dtype, partial_fields
from triton_ops.ops.head.linear_log_softmax import LinearGatherLogSoftmax, LinearTopkLogSoftmax
from triton_ops.ops.head.log_softmax import GatherLogSoftmax, TopkLogSoftmax
from triton_ops.ops.head.reference import Scale, as_rows, padded, without_ignored

NO_CLASS = -2


def topk_log_softmax(whole: TopkLogSoftmax, rows: ShardedRows, *scaling: Any) -> tuple[Tensor, ...]:
    operands, options = (rows.local, *scaling), (min(whole.k, rows.length),)
    _, columns, normalisers = on_own_part(TopkLogSoftmax, operands, options)
    scores, indices = rows.merge(rows.local.detach().gather(-1, columns), columns, whole.k)
    normalisers = (scale := Scale.of(*scaling)).merged(rows.from_all_parts(normalisers))
    results = (scale.log_probs(scores, normalisers), rows.own_indices(indices), normalisers)
    return with_gradients(TopkLogSoftmax, operands, options, results)[0], indices


def linear_topk_log_softmax(whole: LinearTopkLogSoftmax, local: Operands, parts: Parts) -> tuple[Tensor, ...]:
    options = (min(whole.k, parts.length), whole.autocast, whole.round_logits)
    _, columns, normalisers, scores = on_own_part(LinearTopkLogSoftmax, local, options)
    scores, indices = parts.merge(scores, columns, whole.k)
    normalisers = (scale := Scale.of(*local[3:])).merged(parts.from_all_parts(normalisers))
    results = (scale.log_probs(scores, normalisers), parts.own_indices(indices), normalisers, scores)
    return with_gradients(LinearTopkLogSoftmax, local, options, results)[0], indices.contiguous()


def gather_log_softmax(whole: GatherLogSoftmax, rows: ShardedRows, indices: Tensor, *others: Any) -> Sequence[Any]:
    indices, (*scaling, ignore_index) = indices.long(), others
    columns, chosen = own_classes(rows, indices, ignore_index), as_rows(indices, rows.local.ndim)
    operands = (rows.local, columns, *scaling, None)
    normalisers = on_own_part(type(whole), operands, ())[1] if rows.length else of_no_classes(whole, rows.local)
    results = of_whole_rows(rows, chosen, rows.own_values(chosen), normalisers, Scale.of(*scaling), indices.shape)
    log_probs, _, *stats = with_gradients(type(whole), operands, (), results[: len(whole.outputs())])
    return padded(log_probs, indices, whole.logits.shape[-1], ignore_index), None, *stats


def linear_gather_log_softmax(whole: LinearGatherLogSoftmax, local: Operands, parts: Parts) -> Sequence[Any]:
    (input, weight, bias, indices, *scaling, ignore_index), options = local, whole.options
    indices, columns = indices.long(), own_classes(parts, indices, ignore_index)
    operands = (input, weight, bias, columns, *scaling, None if ignore_index is None else NO_CLASS)
    if parts.length:
        _, normalisers, _, _, scores = on_own_part(LinearGatherLogSoftmax, operands, options)
    else:
        normalisers, scores = of_no_classes(whole, input), torch.zeros_like(columns, dtype=whole.logit_dtype)
    chosen, held = as_rows(indices, input.ndim), as_rows(scores, input.ndim)
    results = of_whole_rows(parts, chosen, held, normalisers, Scale.of(*scaling), indices.shape)
    log_probs, _, *stats, _ = with_gradients(LinearGatherLogSoftmax, operands, options, (*results, scores))
    return padded(log_probs, indices, whole.weight.shape[0], ignore_index), None, *stats, None


def own_classes(parts: Parts, indices: Tensor, ignore_index: int | None) -> Tensor:
    """Counts the indices from this part's start. Another rank's class becomes -1, and what names none `NO_CLASS`."""
    return parts.own_indices(indices).masked_fill(without_ignored(indices, ignore_index) < 0, NO_CLASS)


def on_own_part(op: Any, operands: Operands, options: Options) -> Any:
    return call(op, [x.detach() if torch.is_tensor(x) else x for x in operands], options)


def of_no_classes(whole: Any, first: Tensor) -> Tensor:
    return first.new_zeros(*first.shape[:-1], partial_fields(whole.moments), dtype=partial_dtype(first.dtype))


def of_whole_rows(
    parts: Parts, chosen: Tensor, held: Tensor, normalisers: Tensor, scale: Scale, shape: Sequence[int]
) -> tuple[Any, ...]:
    """The log-probabilities, the normalisers and the stats. `held` has the chosen logits that are this part's."""
    message = torch.cat([held.to(normalisers.dtype).masked_fill(~parts.holds(chosen), -torch.inf), normalisers], -1)
    scores, normalisers = parts.from_all_parts(message).split([chosen.shape[-1], normalisers.shape[-1]], -1)
    normalisers = scale.merged(normalisers)
    stats = scale.stats(normalisers) if normalisers.shape[-1] == 3 else (None, None)
    return scale.log_probs(scores.amax(0), normalisers).reshape(shape), normalisers, *stats


def with_gradients(op: Any, operands: Operands, options: Options, results: Sequence[Any]) -> Any:
    """The whole rows' `results`, in the graph as if the op had made them from this part's `operands`."""
    return _OfPart.apply((describe(op, operands, options), results), *operands)


class _OfPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: tuple[Any, ...], *operands: Any) -> Any:
        part, given = site
        save(ctx, part, operands, given)
        results = tuple([x if x is None else x.clone(memory_format=torch.contiguous_format) for x in given])
        ctx.mark_non_differentiable(*[results[part.result_names.index(name)] for name in part.constant_results()])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        part, saving, numbers = ctx.state
        return None, *part.backward(saving.saved((*ctx.saved_tensors, *numbers)), saving.grads(grads), is_part=True)
