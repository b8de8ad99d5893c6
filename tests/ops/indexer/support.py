"""Inputs for the indexer, and an oracle that shares no code with it."""

import itertools
import math

import torch

from tests.ops.support import config_of
from tests.support import DEVICE
from triton_ops import indexer_topk
from triton_ops.ops.indexer.indexer_backward import IndexerBackward


def tiles(queries, chunk=2048, keys=64, programs=4, stages=2, warps=4):
    return config_of("tiles", chunk=chunk, queries=queries, keys=keys, programs=programs, stages=stages, warps=warps)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def integers(*shape, dtype=torch.bfloat16, most=3):
    return torch.randint(-most, most + 1, shape, device=DEVICE).to(dtype)


def exact_factors(queries, keys, heads=3, d=8, dtype=torch.bfloat16, leading=()):
    """Small integers, whose scores are exact in any order and often tie. Some weights are negative."""
    query, key = integers(*leading, queries, heads, d, dtype=dtype), integers(*leading, keys, d, dtype=dtype)
    return query, key, integers(*leading, queries, heads, dtype=torch.float32)


def random_factors(queries, keys, heads=3, d=8, dtype=torch.bfloat16, leading=()):
    query, key = (torch.randn(*leading, *shape, device=DEVICE).to(dtype) for shape in ((queries, heads, d), (keys, d)))
    return query, key, torch.randn(*leading, queries, heads, device=DEVICE)


def causal(queries):
    return torch.arange(1, queries + 1, device=DEVICE)


def dense_scores(query, key, weights, relu=True, dtype=torch.float64):
    products = torch.einsum("...qhd,...kd->...qhk", query.to(dtype), key.to(dtype))
    passed = products.relu() if relu else products
    return (passed if weights is None else passed * weights.to(dtype)[..., None]).sum(-2)


def _rank(pair):
    """NaN is best, and ties go to the lowest index."""
    index, score = pair
    return (0, 0, index) if math.isnan(score) else (1, -score, index)


def oracle(query, key, weights, k, starts=None, lengths=None, key_mask=None, relu=True, block=1, sorted=False):
    """Returns the indices, and the key behind each."""
    scores = dense_scores(query, key, weights, relu).detach().float().cpu()
    rows, n = scores.shape[:-1], scores.shape[-1]
    starts, lengths = (
        torch.as_tensor(y if x is None else x).cpu().expand(rows) for x, y in ((starts, 0), (lengths, 2**62))
    )
    shown = (torch.ones(n, dtype=torch.bool) if key_mask is None else key_mask.cpu()).expand(*rows[:-1], n)
    keys = torch.full((*rows, k), -1)
    for row in itertools.product(*map(range, rows)):
        first, end, is_shown = int(starts[row]), int(starts[row]) + int(lengths[row]), shown[row[:-1]].tolist()
        seen = [(at, x) for at, x in enumerate(scores[row].tolist()) if first <= at < end and is_shown[at]]
        best = [min(group, key=_rank) for _, group in itertools.groupby(seen, lambda pair: pair[0] // block)]
        best.sort(key=_rank)
        chosen = [at for at, _ in best[:k]]
        chosen.sort(key=lambda at: 0 if sorted else at)
        keys[row][: len(chosen)] = torch.tensor(chosen)
    return keys.where(keys < 0, keys // block).int().to(DEVICE), keys.to(DEVICE)


def scores_at(keys, query, key, weights, relu=True, dtype=torch.float64):
    return dense_scores(query, key, weights, relu, dtype).gather(-1, keys.clamp(min=0)).where(keys >= 0, -torch.inf)


def leaves(*tensors):
    return [x if x is None else x.detach().requires_grad_() for x in tensors]


def gradients(scores, factors, grad):
    return torch.autograd.grad(scores, [x for x in factors if x is not None], grad.to(scores.dtype))


def check(query, key, weights, k, with_gradients=True, **options):
    """For `exact_factors`. Small upstream gradients keep the sums exact too, and padding gets NaN."""
    factors = leaves(query, key, weights)
    scores, indices = indexer_topk(*factors, k, **options)
    expected, keys = oracle(*factors, k, **options)
    assert (scores.dtype, indices.dtype) == (torch.float32, torch.int32)
    assert indices.tolist() == expected.tolist()
    in_float64 = leaves(*(x if x is None else x.double() for x in factors))
    dense = scores_at(keys, *in_float64, options.get("relu", True))
    torch.testing.assert_close(scores, dense.float(), rtol=0, atol=0, equal_nan=True)
    if with_gradients:
        grad = integers(*scores.shape, dtype=torch.float32, most=1).where(indices >= 0, torch.nan)
        for ours, theirs in zip(gradients(scores, factors, grad), gradients(dense, in_float64, grad), strict=True):
            torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=0, atol=0)
    return scores, indices


def indexer_backward_of(call):
    """The description of a call's backward pass, with every gradient."""
    operands = [getattr(call, name) for name in call.operand_names]
    return IndexerBackward(*call.outputs(), *operands, call.relu, call.block, True, True, bool(call.weights))
