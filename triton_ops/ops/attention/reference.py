"""Sparse attention in plain torch. It gathers a few queries' keys at a time, computes in float64, and rounds once."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from triton_ops.core.integers import ceil_div, clamp
from triton_ops.ops.topk.reference import outside

_ELEMENTS_AT_ONCE = 2**26


class _Chunk(NamedTuple):
    """Some queries. A *slot* is one key of one entry of their indices."""

    rows: slice
    query: Tensor  # (rows, kv heads, group, d)
    slots: Tensor  # (rows, kv heads, slots): each one's row in the keys, or their last row if it does not count
    is_seen: Tensor  # (rows, kv heads, 1, slots)
    key: Tensor  # (rows, kv heads, slots, d)
    logits: Tensor  # (rows, kv heads, group, slots)
    is_mistake: Tensor  # (rows, kv heads, 1, 1)

    def probs(self, logsumexp: Tensor) -> Tensor:
        logsumexp = logsumexp.double()[..., None]
        return (self.logits - logsumexp).exp().where(self.is_seen & (logsumexp != -torch.inf), 0)


class Inputs(NamedTuple):
    """The operands with their leading dimensions flattened. The keys and the values end in a row of zeros."""

    shape: torch.Size  # of the query as it was given
    query: Tensor  # (rows, kv heads, group, d)
    key: Tensor  # (batches * n * kv heads + 1, d)
    value: Tensor | None
    indices: Tensor  # (rows, choices, k)
    starts: Tensor | None  # (rows, 1)
    lengths: Tensor | None
    key_mask: Tensor | None  # (batches, n + 1)
    scale: float
    block: int
    dv: int
    n: int

    @classmethod
    def of(
        cls,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        indices: Tensor,
        starts: Tensor | None,
        lengths: Tensor | None,
        key_mask: Tensor | None,
        scale: float | None,
        block: int,
        dv: int,
    ) -> "Inputs":
        (*leading, q_len, heads, d), (n, kv_heads) = query.shape, key.shape[-3:-1]
        rows, choices = math.prod(leading) * q_len, indices.shape[-2] if indices.ndim == query.ndim else 1

        def table(x: Tensor) -> Tensor:
            return pad(x.expand(*leading, *x.shape[-3:]).flatten(0, -2), (0, 0, 0, 1))

        return cls(
            query.shape,
            query.reshape(rows, kv_heads, heads // kv_heads, d),
            table(key),
            value if value is None else table(value),
            indices.reshape(rows, choices, indices.shape[-1]),
            starts if starts is None else starts.expand(*leading, q_len).reshape(rows, 1),
            lengths if lengths is None else lengths.expand(*leading, q_len).reshape(rows, 1),
            key_mask if key_mask is None else pad(key_mask.expand(*leading, n).reshape(math.prod(leading), n), (0, 1)),
            max(d, 1) ** -0.5 if scale is None else scale,
            clamp(block, 1, n),
            dv,
            n,
        )

    def by_head(self, x: Tensor, *width: int) -> Tensor:
        return x.reshape(*self.query.shape[:-1], *width)

    def values_of(self, chunk: _Chunk) -> Tensor:
        return chunk.key[..., : self.dv] if self.value is None else self.value[chunk.slots].double()

    def chunks(self) -> Iterator[_Chunk]:
        rows, kv_heads, group, d = self.query.shape
        size = max(
            _ELEMENTS_AT_ONCE // max(kv_heads * self.indices.shape[-1] * self.block * (d + self.dv + group), 1), 1
        )
        return (self._chunk(slice(first, min(first + size, rows))) for first in range(0, rows, size))

    def _chunk(self, rows: slice) -> _Chunk:
        device, kv_heads, indices = self.key.device, self.query.shape[1], self.indices[rows].long()
        is_past = indices >= ceil_div(self.n, self.block)
        ascending, order = indices.sort(dim=-1, stable=True)
        is_first = torch.empty_like(is_past).scatter_(
            -1, order, ascending != pad(ascending, (1, 0), value=-1)[..., :-1]
        )
        blocks = indices.where(is_first & (indices >= 0) & ~is_past, self.n)
        keys = (blocks[..., None] * self.block + torch.arange(self.block, device=device)).flatten(-2).clamp(max=self.n)
        window = (x if x is None else x[rows].expand(keys.shape[:-1]) for x in (self.lengths, self.starts))
        is_seen = (keys < self.n) & ~outside(keys, -1, *window)
        batch = torch.arange(rows.start, rows.stop, device=device)[:, None, None] // self.shape[-3]
        if self.key_mask is not None:
            is_seen &= self.key_mask[batch, keys]
        slots = (batch * self.n + keys) * kv_heads + torch.arange(kv_heads, device=device)[:, None]
        slots, is_seen = slots.where(is_seen, len(self.key) - 1), is_seen[:, :, None]
        query, key = self.query[rows].double(), self.key[slots].double()
        logits = (query @ key.mT * self.scale).where(is_seen, -torch.inf)
        return _Chunk(rows, query, slots, is_seen, key, logits, is_past.any(-1)[..., None, None])


def attend(inputs: Inputs, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    each_head = inputs.query.shape[:-1]
    output, logsumexps = (
        inputs.query.new_empty(*each_head, inputs.dv),
        inputs.query.new_empty(each_head, dtype=torch.float32),
    )
    for chunk in inputs.chunks():
        logsumexp = chunk.logits.logsumexp(-1)
        if sinks is not None:
            logsumexp = logsumexp.logaddexp(sinks.double().view(each_head[1:]))
        output[chunk.rows] = (chunk.probs(logsumexp) @ inputs.values_of(chunk)).masked_fill(chunk.is_mistake, torch.nan)
        logsumexps[chunk.rows] = logsumexp.masked_fill(chunk.is_mistake[..., 0], torch.nan)
    return output.view(*inputs.shape[:-1], inputs.dv), logsumexps.view(inputs.shape[:-1])


def probs(inputs: Inputs, logsumexp: Tensor) -> Tensor:
    result, (_, choices, k) = logsumexp.new_empty(inputs.indices.shape), inputs.indices.shape
    for chunk in inputs.chunks():
        of_heads = chunk.probs(inputs.by_head(logsumexp)[chunk.rows]).unflatten(-1, (k, inputs.block)).sum(-1)
        of_heads = of_heads if choices > 1 else of_heads.flatten(1, 2)[:, None]
        means = of_heads.sum(2) / max(of_heads.shape[2], 1)
        result[chunk.rows] = means.masked_fill(chunk.is_mistake[..., 0], torch.nan)
    return result


def gradients(
    inputs: Inputs, output: Tensor, logsumexp: Tensor, grad: Tensor, logsumexp_grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns those of the query, the key and the value, and the deltas."""
    of_query, of_key = torch.empty_like(inputs.query), torch.zeros_like(inputs.key, dtype=torch.float64)
    of_value = of_key[:, : inputs.dv] if inputs.value is None else torch.zeros_like(inputs.value, dtype=torch.float64)
    output, grad, logsumexp = (
        inputs.by_head(output, inputs.dv),
        inputs.by_head(grad, inputs.dv),
        inputs.by_head(logsumexp),
    )
    deltas = torch.zeros_like(logsumexp) if logsumexp_grad is None else -inputs.by_head(logsumexp_grad)
    for chunk in inputs.chunks():
        upstream, probs = grad[chunk.rows].double(), chunk.probs(logsumexp[chunk.rows])
        own = (upstream * output[chunk.rows]).sum(-1).where(chunk.is_seen.any(-1), 0) + deltas[chunk.rows]
        of_probs = upstream @ inputs.values_of(chunk).mT
        of_scores = (probs * (of_probs - own[..., None]) * inputs.scale).where(chunk.is_seen, 0)
        of_query[chunk.rows], deltas[chunk.rows] = of_scores @ chunk.key, own
        of_key.index_add_(0, chunk.slots.flatten(), (of_scores.mT @ chunk.query).flatten(0, -2))
        of_value.index_add_(0, chunk.slots.flatten(), (probs.mT @ upstream).flatten(0, -2))
    return of_query, of_key[:-1], of_value[:-1], deltas


def sink_gradient(sinks: Tensor, logsumexp: Tensor, deltas: Tensor) -> Tensor:
    """A sink is a key whose value is 0. This serves every device."""
    terms = ((sinks - logsumexp).exp() * deltas).where(logsumexp != -torch.inf, 0)
    return -terms.flatten(0, -2).sum(0).to(sinks.dtype)
