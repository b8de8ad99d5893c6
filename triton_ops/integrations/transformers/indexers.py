"""What takes the place of an indexer's scores and of its top-k.

An indexed layer's mask holds *counts*: before each position, how many of the tokens are no padding. So a token's *rank*
is its place among those. A packed document starts with a jump to the next whole block, and a static cache's unused
positions count up to 0 from below. The indexers keep their keys by rank, and our choices stay ranks too.

    tokens      pad  pad  a  b  c
    counts   0  0    0    1  2  3
"""

import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops.ops.indexer.indexer_topk import indexer_topk


class Choice:
    """Goes through a layer's keyword arguments, from the layer to its indexer and to its attention function."""

    def __init__(self, counts: Tensor | None, hidden_states: Tensor) -> None:
        self.counts = counts if counts is None else torch.atleast_2d(counts)
        self.queries, self.dtype = hidden_states.shape[1], hidden_states.dtype
        self.indices: Any = None  # as the indexer leaves them
        self.keys = 0  # among which it chose

    def _around_queries(self) -> tuple[Tensor, Tensor]:
        counts: Any = self.counts
        return counts[:, -self.queries - 1 : -1], counts[:, -self.queries :]

    def starts(self) -> Tensor:
        """Returns the rank from which each query sees."""
        before, after = self._around_queries()
        return torch.where(after > before + 1, after - 1, 0).cummax(1).values

    def ends(self) -> Tensor:
        """Returns the rank up to which each query sees. Padding sees nothing."""
        before, after = self._around_queries()
        return torch.where(after > before, after, 0)

    def positions(self, ranks: int, keys: int) -> Tensor:
        """Returns the position of each rank among so many keys. A rank with no token gets any."""
        counts: Any = self.counts
        wanted = torch.arange(ranks, device=counts.device).expand(counts.shape[0], -1).contiguous()
        return (torch.searchsorted(counts, wanted, right=True) - 1 + counts[:, :1]).clamp(0, keys - 1)

    def among_positions(self, keys: int) -> tuple[Tensor, Tensor]:
        """Returns the position of each query, and which of so many keys are no padding."""
        counts: Any = self.counts
        unused, width = -counts[:, :1], counts.shape[1] - 1
        places = (torch.arange(keys, device=counts.device) + unused).clamp(max=width - 1)
        return torch.arange(width - self.queries, width, device=counts.device) - unused, counts.diff().gather(
            1, places
        ) > 0

    def take(self, scores: "Scores", k: int, starts: Tensor | None, ends: Tensor) -> Tensor:
        """The model has widened its factors to float32, which adds nothing to them."""
        query, key = scores.query.to(self.dtype), scores.key.to(self.dtype)
        lengths = ends if starts is None else (ends - starts).clamp(min=0)
        self.indices = indexer_topk(query, key, scores.weights, k, starts=starts, lengths=lengths).indices
        self.keys = key.shape[-2]
        return self.indices


class Scores:
    """The product of an indexer's queries and keys, which is never computed.

    All known indexers take its ReLU, weigh the heads and add them up. Their other factors are positive numbers, which
    change no choice. So only the weights need to be noted.
    """

    def __init__(self, query: Tensor, key: Tensor, weights: Tensor | None = None) -> None:
        self.query, self.key, self.weights = query, key, weights

    def unchanged(self, *args: Any, **kwargs: Any) -> "Scores":
        return self

    __mul__ = __truediv__ = relu = sum = squeeze = unchanged


def _matmul(left: Tensor, right: Any) -> Scores:
    if isinstance(right, Scores):
        return Scores(right.query, right.key, left[..., 0, :])
    return Scores(left, right[:, 0].mT)


def _tokens(scores: Scores, counts: Tensor, budget: int, *, triton_ops: Choice, **_: Any) -> Tensor:
    return triton_ops.take(scores, budget, triton_ops.starts(), triton_ops.ends())


def _blocks(
    scores: Scores, counts: Tensor, budget: int, group_size: int, include_tail: bool = True, **others: Any
) -> Tensor:
    """Chooses among the whole blocks. The *tail* is the block that the query has begun."""
    choice: Choice = others["triton_ops"]
    starts, ends = choice.starts(), choice.ends()
    blocks = choice.take(scores, budget // group_size, starts // group_size, ends // group_size)
    tail = torch.where(ends % group_size > 0, ends // group_size, -1).to(blocks.dtype)
    return torch.cat([blocks, tail[..., None]], -1) if include_tail else blocks


def _compressed_keys(scores: Scores, counts: Tensor, budget: int, group_size: int, **others: Any) -> Tensor:
    choice: Choice = others["triton_ops"]
    return choice.take(scores, budget, None, choice.ends() // group_size)


def _with_members(module: Any, **changes: Any) -> Any:
    return types.SimpleNamespace(**vars(module) | changes)


def _relu(scores: Scores) -> Scores:
    return scores


# Each set of globals is for `with_globals`.
BY_RANK = {"torch": _with_members(torch, matmul=_matmul), "F": _with_members(functional, relu=_relu)}
BY_RANK |= {"select_indexer_tokens": _tokens, "select_compression_indices": _blocks}
AMONG_COMPRESSED = {"select_compression_indices": _compressed_keys}


def blocks_of_each_head(indexer: Any, query: Tensor, key: Tensor, choice: Choice) -> Tensor:
    """Chooses as MiniMax-M3 does, from query (batch, heads, queries, d) and key (batch, 1, keys, d).

    The last few blocks up to the query's own are forced. Each that has a visible key takes a place in the budget.
    """
    block, forced, budget = indexer.block_size, indexer.local_blocks, indexer.topk_blocks
    positions, is_token = choice.among_positions(key.shape[-2])
    local = (positions // block)[..., None] - torch.arange(forced, device=key.device)
    ends = (local[..., -1] * block).clamp(min=0) if forced else positions + 1
    visibility = {"lengths": ends[:, None], "key_mask": is_token[:, None]}
    best = indexer_topk(
        query[..., None, :], key, None, budget, **visibility, relu=False, block=block, sorted=True
    ).indices
    counts, last = (
        functional.pad(is_token.cumsum(-1), (1, 0)),
        torch.minimum(positions[..., None] + 1, (local + 1) * block),
    )
    before, after = (counts.gather(1, x.clamp(min=0).flatten(1)).view_as(local) for x in (local * block, last))
    local = local.where(after > before, -1).to(best.dtype)[:, None].expand(-1, best.shape[1], -1, -1)
    blocks = torch.cat([local, best], -1)
    # The real ones move to the front, so that the list can end at the budget.
    choice.indices = blocks.gather(-1, (blocks < 0).to(torch.int8).argsort(stable=True)[..., :budget])
    return choice.indices
