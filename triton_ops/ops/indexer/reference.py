"""The indexer in plain torch. It computes in float64, a few queries at a time, and rounds once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from triton_ops.ops.topk.reference import outside, ranking

_PRODUCTS_AT_ONCE = 2**25


@dataclass(frozen=True)
class Scoring:
    query: Tensor
    key: Tensor
    weights: Tensor | None
    starts: Tensor | None
    lengths: Tensor | None
    key_mask: Tensor | None
    relu: bool
    block: int

    def chunks(self, per_head: int) -> Iterator[tuple[slice, "Scoring"]]:
        """Cuts the queries into chunks, where each head of a query needs so many numbers."""
        *leading, queries, heads, _ = self.query.shape
        size = max(_PRODUCTS_AT_ONCE // max(math.prod(leading) * max(heads, 1) * per_head, 1), 1)
        for part in (slice(first, first + size) for first in range(0, queries, size)):
            starts, lengths = (
                x if x is None else x.expand(*leading, queries)[..., part] for x in (self.starts, self.lengths)
            )
            weights = self.weights if self.weights is None else self.weights[..., part, :]
            yield (
                part,
                replace(self, query=self.query[..., part, :, :], weights=weights, starts=starts, lengths=lengths),
            )

    def sum_heads(self, products: Tensor) -> Tensor:
        """(..., queries, heads, keys) -> (..., queries, keys)"""
        passed = products.relu() if self.relu else products
        return (passed if self.weights is None else passed * self.weights.double()[..., None]).sum(-2)

    def is_visible(self) -> Tensor:
        shape = (*self.query.shape[:-2], self.key.shape[-2])
        columns = torch.arange(shape[-1], device=self.key.device).expand(shape)
        is_visible = ~outside(columns, -1, self.lengths, self.starts)
        return is_visible if self.key_mask is None else is_visible & self.key_mask[..., None, :]

    def best_keys(self) -> tuple[Tensor, Tensor]:
        """Returns each block's score and its first best key, or -inf and -1 if none of its keys is visible."""
        products = self.query.flatten(-3, -2).double() @ self.key.double().mT
        scores = self.sum_heads(products.unflatten(-2, self.query.shape[-3:-1])).float() + 0.0
        n, is_visible = scores.shape[-1], self.is_visible()
        block = min(self.block, n)
        scores, is_visible = (
            scores.where(is_visible, -torch.inf),
            pad(is_visible, (0, -n % block)).unflatten(-1, (-1, block)),
        )
        scores = pad(scores, (0, -n % block), value=-torch.inf).unflatten(-1, (-1, block))
        best = scores.amax(-1, keepdim=True)
        is_best = is_visible & ((scores == best) | scores.isnan())
        keys = is_best.int().argmax(-1) + torch.arange(0, n, block, device=scores.device)
        return best[..., 0], keys.where(is_best.any(-1), -1)


def indexer_topk(scoring: Scoring, k: int, sorted: bool) -> tuple[Tensor, Tensor]:
    parts = []
    for _, chunk in scoring.chunks(scoring.key.shape[-2]):
        scores, keys = chunk.best_keys()
        blocks, order = scores.shape[-1], ranking(scores, "value").sort(dim=-1, descending=True, stable=True).indices
        is_hidden = keys.gather(-1, order) < 0
        order = order.masked_fill(is_hidden, blocks).gather(-1, is_hidden.sort(dim=-1, stable=True).indices)[..., :k]
        order = pad(order if sorted else order.sort(-1).values, (0, k - order.shape[-1]), value=blocks)
        parts.append((pad(scores, (0, 1), value=-torch.inf).gather(-1, order), order.where(order < blocks, -1).int()))
    return torch.cat([scores for scores, _ in parts], -2), torch.cat([indices for _, indices in parts], -2)


def gradients(scoring: Scoring, indices: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns those of the query, the key and the weights, in float64."""
    (heads, d), n = scoring.query.shape[-2:], scoring.key.shape[-2]
    key = scoring.key.double().flatten(0, -2)
    first_keys = torch.arange(0, len(key), n, device=key.device).view(*scoring.key.shape[:-2], 1, 1)
    of_query, of_key, of_weights = [], torch.zeros_like(key), []
    for part, chunk in scoring.chunks(max(n * (scoring.block > 1), indices.shape[-1] * (1 + d // max(heads, 1)))):
        is_filled, keys = indices[..., part, :] >= 0, indices[..., part, :].long().clamp(min=0)
        keys = (keys if scoring.block == 1 else chunk.best_keys()[1].gather(-1, keys).clamp(min=0)) + first_keys
        query, gathered = chunk.query.double(), key[keys].where(is_filled[..., None], 0)
        products, upstream = query @ gathered.mT, grad[..., part, None, :].double()
        passed = upstream if chunk.weights is None else upstream * chunk.weights.double()[..., None]
        passed = passed.where(is_filled[..., None, :] & ~((products <= 0) & scoring.relu), 0)
        terms = upstream * (products.relu() if scoring.relu else products)
        of_query.append(passed @ gathered)
        of_weights.append(terms.where(is_filled[..., None, :], 0).sum(-1))
        of_key.index_add_(0, keys.flatten(), (passed.mT @ query).where(is_filled[..., None], 0).flatten(0, -2))
    return torch.cat(of_query, -3), of_key.view(scoring.key.shape), torch.cat(of_weights, -2)
