"""The flags, inputs and baseline of `indexer_topk`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from triton_ops.core.integers import ceil_div
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.queries import OverKeys
from triton_ops.ops.indexer import reference
from triton_ops.ops.indexer.indexer_topk import IndexerTopk
from triton_ops.ops.topk.cases import LENGTHS, STARTS
from triton_ops.ops.topk.reference import outside
from triton_ops.tuning import data, verify
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import MAX_ELEMENTS, Flag, K, switch

_BASELINE_QUERIES = 2048  # at once; all of 32768 would need 275 GB for 32 heads
KEY_FLAGS = (
    Flag("keys", "the keys of each batch; as many as its queries by default.", None),
    Flag("block", "the keys in a block.", 1),
    LENGTHS,
    STARTS,
    switch("key-mask", "with a key mask."),
)
_FLAGS = (
    *KEY_FLAGS,
    switch("no-weights", "weights=None.", "weights"),
    switch("no-relu", "relu=False.", "relu"),
    switch("sorted", "sorted=True."),
)


def key_fields(query: TensorSpec, fields: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Takes the flags for the keys out of `fields`, and returns their number and the operands that hide some."""
    if len(query.shape) < 3:
        raise ValueError("--shape must have the queries, the heads and their width, such as 8192x32x128")
    *leading, queries, _, d = query.shape
    n = queries if (keys := fields.pop("keys")) is None else keys
    if not 0 < math.prod(leading) * n * d <= MAX_ELEMENTS:
        raise ValueError(f"--keys {n} is out of range: the keys must have from 1 to 2**40 elements")
    window = contiguous(query.shape[:-2], torch.int64)
    specs = {"starts": window, "lengths": window, "key_mask": contiguous((*leading, n), torch.bool)}
    return n, {name: spec if fields.pop(name) else None for name, spec in specs.items()}


def visibility_inputs(call: OverKeys, device: torch.device) -> list[Any]:
    """The queries are the last tokens of a causal sequence. With starts, four sequences are packed into it."""
    queries, n = call.query.shape[-3], call.n
    ends = torch.arange(1, queries + 1, device=device)
    ends, each = ends + n - queries if queries <= n else ends * n // queries, ceil_div(n, 4)
    starts = (ends - 1).clamp(min=0) // each * each * bool(call.starts)
    pairs = ((starts, call.starts), (ends - starts, call.lengths))
    key_mask = call.key_mask and data.random_indices(call.key_mask.shape, 8, device) > 0
    return [*(spec and x.expand(spec.shape).contiguous() for x, spec in pairs), key_mask]


class IndexerTopkCase(OpCase, IndexerTopk):
    """--shape is that of the query, such as 32768x32x128."""

    family, flags = "attention", (K, *_FLAGS)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        n, visibility = key_fields(first, fields)
        key = contiguous((*first.shape[:-3], n, first.shape[-1]), first.dtype)
        weights = contiguous(first.shape[:-1], torch.float32) if fields.pop("weights") else None
        return cls(first, key, weights, **visibility, **fields)

    @property
    def keys(self) -> int | None:
        return None if self.n == self.query.shape[-3] else self.n

    @property
    def elements(self) -> int:
        return math.prod(self.query.shape[:-1]) * self.n

    @property
    def differentiated(self) -> Sequence[int]:
        return (0, 1, 2) if self.weights else (0, 1)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is the keys', from key to key. The scores are exact, so only one result is right."""
        heads, d = self.query.shape[-2:]
        query, key = data.filled(self.query, data.USUAL_DATA, -1, device), data.filled(self.key, kind, -2, device, 1)
        weights = self.weights and data.filled(self.weights, data.USUAL_DATA, -1, device, 2).mul_(4).round_().div_(4)
        return [
            *(data.for_exact_sums(x, 4 * heads * d) for x in (query, key)),
            weights,
            *visibility_inputs(self, device),
        ]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        """Scores every pair of tokens for every head in float32, as transformers does, but in chunks of queries."""
        query, key, weights, starts, lengths, key_mask = inputs
        parts = []
        for part in (slice(at, at + _BASELINE_QUERIES) for at in range(0, query.shape[-3], _BASELINE_QUERIES)):
            queries, keys = query[..., part, :, :].float(), key.float().mT
            is_single = query.shape[-2] == 1  # as in MiniMax-M3, whose matmul does not repeat the keys for each query
            scores = (queries[..., 0, :] @ keys).unsqueeze(-2) if is_single else queries @ keys.unsqueeze(-3)
            scores = scores.relu() if self.relu else scores
            scores = scores.sum(-2) if weights is None else (weights[..., part, None, :] @ scores).squeeze(-2)
            window = (x if x is None else x[..., part] for x in (lengths, starts))
            is_hidden = outside(torch.arange(self.n, device=key.device).expand(scores.shape), -1, *window)
            scores = scores.masked_fill(
                is_hidden if key_mask is None else is_hidden | ~key_mask[..., None, :], -torch.inf
            )
            if (block := min(self.block, self.n)) > 1:
                scores = torch.nn.functional.pad(scores, (0, -self.n % block), value=-torch.inf)
                scores = scores.unflatten(-1, (-1, block)).amax(-1)
            best, indices = scores.topk(min(self.k, scores.shape[-1]), sorted=self.sorted)
            parts.append((best, indices.masked_fill(best == -torch.inf, -1).int()))
        return [torch.cat(each, -2) for each in zip(*parts, strict=True)]

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return _WithGradients.apply(self, *inputs)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_values(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close_in_norm(result, expected, self.query.dtype)


class _WithGradients(torch.autograd.Function):
    """The reference of both passes. Autograd would keep every product of the forward one."""

    @staticmethod
    def forward(ctx: Any, case: IndexerTopkCase, *inputs: Any) -> Any:
        ctx.scoring = case.scoring(*inputs)
        scores, indices = case.reference(*inputs)
        ctx.save_for_backward(indices)
        return scores, indices

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        of_query, of_key, of_weights = reference.gradients(ctx.scoring, ctx.saved_tensors[0], grads[0])
        return None, of_query, of_key, of_weights if ctx.scoring.weights is not None else None, None, None, None
