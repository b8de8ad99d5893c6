"""`sparse_attention`."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.batching import one_by_one
from triton_ops.core.compat import is_known, require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Named, Operands, Options, only_if, optional_runtime, per_row, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.attention import reference
from triton_ops.ops.attention.attention_backward import SparseAttentionBackward
from triton_ops.ops.attention.attention_probs import SparseAttentionProbs
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import MOST_WIDTH, AttentionProblem, Config
from triton_ops.ops.attention.plan import plan_attention
from triton_ops.ops.attention.space import ATTENTION
from triton_ops.ops.common.matmul import MATMUL_DTYPES
from triton_ops.ops.common.queries import as_leading_dimension, under_autocast
from triton_ops.tuning.tunable import Tunable

_MOST_SCALE = 1e30
_MOST_KV_HEADS = 2**15


class Attention(NamedTuple):
    """What `sparse_attention` returns with either `return_` option. What was not asked for is None.

    Attributes:
        output: Of shape (..., queries, heads, dv).
        logsumexp: float32, of shape (..., queries, heads). It includes the sink, is -inf where there is nothing, and
            has a gradient.
        probs: float32, of the shape of `indices`: each entry's probability, averaged over the heads that share it.
            Padding and later repeats get 0. It has no gradient.
    """

    output: Tensor
    logsumexp: Tensor | None
    probs: Tensor | None


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    indices: Tensor,
    *,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    key_mask: Tensor | None = None,
    block: int = 1,
    scale: float | None = None,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    return_logsumexp: bool = False,
    return_probs: bool = False,
) -> Any:
    """Attention over the keys that each query both chose and sees, of shape (..., queries, heads, dv).

    It gives what dense attention gives under that mask, and 0 for a query with no such key. Both passes have the same
    bits on every run. A key that no query both chooses and sees may hold anything. It follows autocast and the TF32
    setting, but never rounds the sinks.

    Args:
        query: Floats of shape (..., queries, heads, d), in float16, bfloat16 or float32. d is at most 576.
        key: Floats of shape (..., keys, kv heads, d), with the dtype of `query`. Each kv head serves heads / kv heads
            neighbouring heads. The leading dimensions broadcast.
        value: The same with a width dv of at most 576, or None if the values are the first columns of the keys.
        indices: Integers of shape (..., queries, k), or (..., queries, kv heads, k): the chosen keys or blocks, in any
            order. A negative one is padding, and a repeat counts once.
        starts: Integers that broadcast to (..., queries): the first key that each query sees.
        lengths: Integers that broadcast to (..., queries): how many keys each query sees from there.
        key_mask: Bools of shape (..., keys), whose leading dimensions broadcast. False hides a key from every query.
        block: The keys go in blocks of so many, from key 0, and `indices` counts blocks.
        scale: Multiplies the scores. It is 1 / sqrt(d) by default.
        sinks: Floats of shape (heads,): a logit for each head that joins the softmax and has no value.
        value_dim: With `value=None`, how many columns of a key are its value. All are by default.
        return_logsumexp: Returns an `Attention` with each head's logsumexp.
        return_probs: Returns an `Attention` with each entry's probability, which is the target of an indexer's loss.
    """
    name, (query, key, value) = "sparse_attention", under_autocast(query, key, value)
    if scale is not None:
        if not abs(scale := checks.as_number(name, "scale", scale)) <= _MOST_SCALE:
            raise ValueError(f"{name}: scale must be from -1e30 to 1e30, not {scale}")
        scale = scale * 1.0  # torch's dispatcher takes no int above 64 bits
    checks.as_bool(name, "return_logsumexp", return_logsumexp)
    checks.as_bool(name, "return_probs", return_probs)
    choice = (indices, starts, lengths, key_mask, scale)
    output, logsumexp = call(SparseAttention, (query, key, value, *choice, sinks), (block, value_dim))
    probs = None
    if return_probs:
        (probs,) = call(SparseAttentionProbs, (query.detach(), key.detach(), *choice, logsumexp.detach()), (block,))
    return (
        Attention(output, only_if(return_logsumexp, logsumexp), probs) if return_logsumexp or return_probs else output
    )


def _as_optional_int(function: str, name: str, value: Any) -> Any:
    return value if value is None else checks.as_int(function, name, value)


@register
class SparseAttention(OverChosenKeys, Tunable):
    query: TensorSpec = rows()
    key: TensorSpec = table()
    value: TensorSpec | None = table()
    indices: TensorSpec = rows()
    starts: TensorSpec | None = per_row(default=None)
    lengths: TensorSpec | None = per_row(default=None)
    key_mask: TensorSpec | None = table(default=None)
    scale: Any = optional_runtime()
    sinks: TensorSpec | None = table(default=None)
    block: int = 1
    value_dim: int | None = field(default=None, metadata={"check": _as_optional_int})

    name = "sparse_attention"
    schema = (
        "(Tensor query, Tensor key, Tensor? value, Tensor indices, Tensor? starts=None, Tensor? lengths=None,"
        " Tensor? key_mask=None, Scalar? scale=None, Tensor? sinks=None, int block=1, SymInt? value_dim=None)"
        " -> (Tensor output, Tensor logsumexp)"
    )
    result_names, differentiable, space = ("output", "logsumexp"), ("query", "key", "value", "sinks"), ATTENTION

    @property
    def dv(self) -> int:
        return (self.value or self.key).shape[-1] if self.value_dim is None else self.value_dim

    def outputs(self) -> list[TensorSpec]:
        self.check_factors("keys, kv heads, d")
        self._check_heads()
        self._check_values()
        self._check_indices()
        self.check_visibility()
        each_head = self.query.shape[:-1]
        return [contiguous((*each_head, self.dv), self.query.dtype), contiguous(each_head, torch.float32)]

    def _check_heads(self) -> None:
        name, (heads, d), kv_heads = self.name, self.query.shape[-2:], self.key.shape[-2]
        require(d <= MOST_WIDTH, lambda: f"{name}: query has width {d}, and the limit is {MOST_WIDTH}")
        for holds in (kv_heads >= 1, kv_heads <= _MOST_KV_HEADS):
            require(holds, lambda: f"{name}: key has {kv_heads} heads, but it must have from 1 to {_MOST_KV_HEADS}")
        cause = f"query has {heads} heads, which is not a multiple of the {kv_heads} of key"
        require(heads % kv_heads == 0, lambda: f"{name}: {cause}. Tokens come before heads in both")
        if self.sinks:
            checks.check_dtype(name, "sinks", self.sinks.dtype, MATMUL_DTYPES)
            if not checks.has_shape(self.sinks, (heads,)):
                raise RuntimeError(f"{name}: sinks has shape {list(self.sinks.shape)}, but query has {heads} heads")

    def _check_values(self) -> None:
        name, d, dv = self.name, self.key.shape[-1], self.value_dim
        if not (value := self.value):
            for holds in () if dv is None else (dv >= 0, dv <= d):
                require(holds, lambda: f"{name}: value_dim = {dv} is out of range: key has width {d}")
            return
        if dv is not None:
            raise ValueError(f"{name}: value_dim is only for value=None. Slice value instead")
        self.check_like_query("value")
        sizes = (*self.key.shape[-3:-1], *value.shape[-1:])
        self.check_for_each_batch("value", sizes, f"key has {self.n} keys and {self.key.shape[-2]} heads")
        require(self.dv <= MOST_WIDTH, lambda: f"{name}: value has width {self.dv}, and the limit is {MOST_WIDTH}")

    def _check_indices(self) -> None:
        checks.check_dtype(self.name, "indices", self.indices.dtype, checks.INTEGER_DTYPES)
        each_query, kv_heads = self.query.shape[:-2], self.key.shape[-2]
        own = (1 if is_known(self.choices == 1) else kv_heads,) if self.own_dims["indices"] == 3 else ()
        if not checks.has_shape(self.indices, (*each_query, *own, *self.indices.shape[-1:])):
            sizes = ", ".join(map(str, each_query))
            raise RuntimeError(
                f"{self.name}: indices has shape {list(self.indices.shape)}, but query {list(self.query.shape)} and "
                f"key {list(self.key.shape)} need [{sizes}, k] or [{sizes}, {kv_heads}, k]"
            )

    def check_values(self, *operands: Any) -> None:
        blocks, indices = ceil_div(self.n, self.block), operands[self.position("indices")]
        limit = f"key has {self.n} keys" + f", which are {blocks} blocks of {self.block}" * (self.block > 1)
        checks.check_index_range(self.name, "indices", indices, blocks, limit)

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return reference.attend(self.inputs(operands), self.by_name(operands).sinks)

    def problem(self, gpu: Gpu) -> AttentionProblem:
        return self.attending(gpu)

    def plan(self, problem: AttentionProblem, config: Config | None) -> Plan:
        return plan_attention(self, problem, config)

    def saved(self) -> Sequence[str | None]:
        return *self.operand_names, *self.result_names

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        wants = {name: bool((x := self.spec(name)) and x.requires_grad) for name in self.differentiable}
        grad = torch.zeros_like(saved.output) if grads.output is None else grads.output
        if grad.stride(-1) != 1:  # as after a sum; the fast loads need whole rows
            grad = grad.contiguous()
        operands = [getattr(saved, name) for name in SparseAttentionBackward.forward_names]
        options = (self.block, wants["key"] or wants["value"])
        query, key, value, deltas = call(SparseAttentionBackward, (grad, grads.logsumexp, *operands), options)
        return self.by_operand(
            query=only_if(wants["query"], query),
            key=key.sum_to_size(saved.key.shape) if wants["key"] else None,
            value=value.sum_to_size(saved.value.shape) if wants["value"] else None,
            sinks=reference.sink_gradient(saved.sinks, saved.logsumexp, deltas) if wants["sinks"] else None,
        )

    @classmethod
    def batched(cls, operands: Operands, dims: Sequence[int | None], options: Options, batch_size: int) -> Any:
        *_, of_sinks = dims
        return (as_leading_dimension if of_sinks is None else one_by_one)(cls, operands, dims, options, batch_size)
