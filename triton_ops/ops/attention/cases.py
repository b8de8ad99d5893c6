"""The flags, inputs and baselines of `sparse_attention` and of its backward pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from typing_extensions import Self

from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.attention import reference
from triton_ops.ops.attention.attention_backward import SparseAttentionBackward
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.sparse_attention import SparseAttention
from triton_ops.ops.indexer.cases import KEY_FLAGS, key_fields, visibility_inputs
from triton_ops.ops.topk.reference import outside
from triton_ops.tuning import data, verify
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import Flag, K, switch

_FLAGS = (
    K,
    *KEY_FLAGS,
    Flag("kv-heads", "the heads of the keys.", 1),
    Flag("dv", "the width of the values; that of the keys by default.", None, stands_for="other_dv"),
    switch("latent", "value=None, so that the values are the first columns of the keys."),
    switch("per-head", "with indices for each kv head."),
)


class _AttentionCase(OverChosenKeys, OpCase):
    """--shape is that of the query, such as 32768x64x576. The kind of data is that of the choice."""

    family, hard_data = "attention", data.CHOICE_KINDS

    @property
    def shown(self) -> TensorSpec:
        return self.query

    @property
    def k(self) -> int:
        return self.indices.shape[-1]

    @property
    def keys(self) -> int | None:
        return None if self.n == self.query.shape[-3] else self.n

    @property
    def kv_heads(self) -> int:
        return self.key.shape[-2]

    @property
    def other_dv(self) -> int | None:
        return None if self.dv == self.query.shape[-1] else self.dv

    @property
    def latent(self) -> bool:
        return not self.given("value")

    @property
    def per_head(self) -> bool:
        return self.choices > 1

    @property
    def elements(self) -> int:
        return math.prod(self.query.shape[:-1]) * min(self.k * self.block, self.n)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        """The logsumexp of a query with no keys is -inf."""
        result, expected = (x.nan_to_num(torch.nan, torch.inf, 0) for x in (result, expected))
        return verify.is_close_in_norm(result, expected, self.query.dtype)

    is_right_gradient = is_right


class SparseAttentionCase(_AttentionCase, SparseAttention):
    flags = (*_FLAGS, switch("sinks", "with a sink for each head."))

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        n, visibility = key_fields(first, fields)
        (*leading, q_len, heads, d), kv_heads, dv = first.shape, fields["kv_heads"], fields["other_dv"]
        if kv_heads < 1 or (dv is not None and dv < 1):
            raise ValueError("--kv-heads and --dv must be at least 1")
        key, value = (contiguous((*leading, n, kv_heads, width), first.dtype) for width in (d, dv or d))
        indices = contiguous((*leading, q_len, *[kv_heads] * fields["per_head"], fields["k"]), torch.int32)
        sinks = contiguous((heads,), torch.float32) if fields.get("sinks") else None
        options = {"block": fields["block"], "value_dim": dv if fields["latent"] else None}
        return cls(first, key, None if fields["latent"] else value, indices, **visibility, sinks=sinks, **options)

    @property
    def differentiated(self) -> Sequence[int]:
        return [self.position(name) for name in self.differentiable if self.spec(name)]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        floats = enumerate((self.query, self.key, self.value, self.sinks))
        query, key, value, sinks = (x and data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in floats)
        starts, lengths, key_mask = visibility_inputs(self, device)
        first = torch.zeros(self.query.shape[:-2], dtype=torch.int64, device=device) if starts is None else starts
        ends = torch.full_like(first, self.n) if lengths is None else first + lengths
        chosen = data.chosen_keys(
            kind, first // self.block, -(-ends // self.block), ceil_div(self.n, self.block), self.choices, self.k
        )
        return [query, key, value, chosen.view(self.indices.shape), starts, lengths, key_mask, None, sinks]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        """Is dense attention under a mask, with the keys repeated for each head, as in transformers.

        A sink is one more key, whose logit comes from the mask.
        """
        query, key, value, *choice, _, sinks = inputs
        mask, value = self._mask(*choice), key[..., : self.dv] if value is None else value
        key, value = (x.repeat_interleave(query.shape[-2] // self.kv_heads, -2) for x in (key, value))
        # Heads that share a choice form a batch, so that they can share its mask.
        query, key, value = (
            x.transpose(-2, -3).reshape(len(mask), -1, x.shape[-3], x.shape[-1]) for x in (query, key, value)
        )
        if sinks is not None:
            key, value = pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1))
            bias = torch.where(mask, 0.0, -torch.inf).expand(*query.shape[:-1], -1)
            last = sinks.repeat(math.prod(self.leading)).view(len(mask), -1, 1, 1).expand(*query.shape[:-1], 1)
            mask = torch.cat([bias, last], -1).to(query.dtype)
        output = scaled_dot_product_attention(query, key, value, mask)
        return (output.reshape(*self.leading, -1, *output.shape[-2:]).transpose(-2, -3),)

    def _mask(self, indices: Tensor, starts: Any, lengths: Any, key_mask: Any) -> Tensor:
        """(batches * choices, 1, queries, keys)"""
        blocks, q_len = ceil_div(self.n, self.block), self.query.shape[-3]
        indices = indices.reshape(-1, q_len, self.choices, self.k).transpose(1, 2).long() % (blocks + 1)
        mask = indices.new_zeros(*indices.shape[:-1], blocks + 1, dtype=torch.bool).scatter_(-1, indices, True)
        mask = (mask if self.block == 1 else mask.repeat_interleave(min(self.block, self.n), -1))[..., : self.n]
        columns = torch.arange(self.n, device=indices.device).expand(*self.query.shape[:-2], self.n)
        is_hidden = outside(columns, -1, lengths, starts)
        is_hidden = is_hidden if key_mask is None else is_hidden | ~key_mask[..., None, :]
        return (mask & ~is_hidden.reshape(len(mask), 1, q_len, self.n)).reshape(-1, 1, q_len, self.n)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return _WithGradients.apply(self, *inputs)


class _WithGradients(torch.autograd.Function):
    """The reference of both passes. Autograd would keep every gathered key of the forward one."""

    @staticmethod
    def forward(ctx: Any, case: SparseAttentionCase, *inputs: Any) -> Any:
        ctx.case, ctx.operands, results = case, inputs, case.reference(*inputs)
        ctx.save_for_backward(*results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (query, key, value, *_, sinks), (output, logsumexp) = ctx.operands, ctx.saved_tensors
        *of_factors, deltas = reference.gradients(ctx.case.inputs(ctx.operands), output, logsumexp, grads[0], None)
        pairs = zip(of_factors, (query, key, value), strict=True)
        of_sinks = sinks if sinks is None else reference.sink_gradient(sinks, logsumexp, deltas.view_as(logsumexp))
        return None, *(x if x is None else grad.reshape(x.shape) for grad, x in pairs), *[None] * 5, of_sinks


class SparseAttentionBackwardCase(_AttentionCase, SparseAttentionBackward):
    flags, differentiated = _FLAGS, ()

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        forward = SparseAttentionCase.from_fields(first, **fields)
        forward.outputs()  # for its checks
        operands = [forward.spec(name) for name in cls.forward_names]
        return cls(forward.result, None, *operands, forward.block)  # type: ignore[call-arg]

    @property
    def _forward(self) -> SparseAttentionCase:
        operands = {name: self.spec(name) for name in self.forward_names if name not in SparseAttention.result_names}
        return SparseAttentionCase(**operands, block=self.block, value_dim=self.dv if self.latent else None)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        *operands, _ = inputs = self._forward.make_inputs(kind, device)
        return [
            data.filled(self.grad, data.USUAL_DATA, -1, device, 9),
            None,
            *self._forward.reference(*inputs),
            *operands,
        ]

    def ours(self, *inputs: Any) -> Sequence[Any]:
        return call(SparseAttentionBackward, inputs, self.options)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        """It has to take the forward pass too."""
        grad, _, _, _, *operands = inputs
        factors = [x if x is None else x.detach().requires_grad_() for x in operands[:3]]
        (output,) = self._forward.baseline(*factors, *operands[3:], None)
        return torch.autograd.grad(output, [x for x in factors if x is not None], grad)

    def expected(self, *inputs: Any) -> Sequence[Any]:
        return self.reference(*inputs)
