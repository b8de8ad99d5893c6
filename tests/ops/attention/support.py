"""Inputs for sparse attention, and dense attention under a mask as an oracle that shares no code with it."""

import contextlib

import torch

from tests.ops.indexer.support import leaves
from tests.ops.support import config_of, pinned
from tests.support import DEVICE
from triton_ops import sparse_attention
from triton_ops.ops.attention.attention_probs import SparseAttentionProbs


def gather(heads=8, slots=32, stages=2, warps=4):
    return config_of("gather", heads=heads, slots=slots, stages=stages, warps=warps)


def masked(rows=32, keys=64, stages=2, warps=4):
    return config_of("masked", rows=rows, keys=keys, stages=stages, warps=warps)


def blocks(rows=16, stages=2, warps=4):
    return config_of("blocks", rows=rows, stages=stages, warps=warps)


CONFIGS = {"gather": gather(), "masked": masked(), "blocks": blocks()}


@contextlib.contextmanager
def both_passes(config, backward=None):
    with pinned("sparse_attention", config), pinned("sparse_attention_backward", backward or config):
        yield


def factors(queries, keys, heads=4, kv_heads=2, d=16, dv=None, dtype=torch.float32, leading=()):
    shapes = ((queries, heads, d), (keys, kv_heads, d), (keys, kv_heads, dv or d))
    return [torch.randn(*leading, *shape, device=DEVICE).to(dtype) for shape in shapes]


def random_indices(*shape, blocks):
    """They have repeats, and padding anywhere."""
    return torch.randint(-blocks // 4 - 1, blocks, shape, device=DEVICE)


def mask_of(query, key, indices, starts=None, lengths=None, key_mask=None, block=1):
    """(..., heads, queries, keys)"""
    keys, indices = torch.arange(key.shape[-3], device=DEVICE), indices.long()
    indices, blocks = indices if indices.ndim == query.ndim else indices[..., None, :], (len(keys) - 1) // block + 1
    chosen = torch.zeros(*indices.shape[:-1], blocks + 1, dtype=torch.bool, device=DEVICE)
    mask = chosen.scatter(-1, indices.where(indices >= 0, blocks), True)[..., keys // block]
    first = 0 if starts is None else starts[..., None, None].long()
    mask = mask & (keys >= first) & (keys < first + (2**40 if lengths is None else lengths[..., None, None].long()))
    mask = mask if key_mask is None else mask & key_mask[..., None, None, :]
    return mask.repeat_interleave(query.shape[-2] // mask.shape[-2], -2).transpose(-2, -3)


def by_head(query, key, value, value_dim=None):
    value = key[..., :value_dim] if value is None else value
    return [x.repeat_interleave(query.shape[-2] // x.shape[-2], -2).transpose(-2, -3) for x in (query, key, value)]


def oracle(query, key, value, indices, scale=None, sinks=None, value_dim=None, **visibility):
    """Returns the output, the logsumexp and the probabilities (..., heads, queries, keys), in the inputs' dtype."""
    mask, (q, k, v) = mask_of(query, key, indices, **visibility), by_head(query, key, value, value_dim)
    logits = (q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)).masked_fill(~mask, -torch.inf)
    is_empty = ~mask.any(-1, keepdim=True) & (sinks is None)
    last = torch.where(is_empty, 0.0, -torch.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([logits, last.expand(*logits.shape[:-1], 1).to(logits.dtype)], -1)
    probs, logsumexp = logits.softmax(-1)[..., :-1], logits.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)
    return (probs @ v).transpose(-2, -3), logsumexp.mT, probs


def entry_probs(probs, indices, block=1):
    """Each entry's probability, from those of every head and key."""
    each = indices if indices.ndim == probs.ndim else indices[..., None, :]
    means = probs.unflatten(-3, (each.shape[-2], -1)).mean(-3).transpose(-2, -3)
    sums = torch.nn.functional.pad(means, (0, -means.shape[-1] % block)).unflatten(-1, (-1, block)).sum(-1)
    is_repeat = (each[..., :, None] == each[..., None, :]).tril(-1).any(-1)
    return sums.gather(-1, each.long().clamp(min=0)).where((each >= 0) & ~is_repeat, 0).view(indices.shape)


def with_gradients(function, tensors, grads):
    """Returns the function's results, and then the gradients of those tensors that are not None."""
    tensors = leaves(*tensors)
    results = list(function(*tensors))
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=False)]
    return results + list(torch.autograd.grad(results[: len(grads)], [x for x in tensors if x is not None], grads))


def error(result, expected):
    return float((result.detach().double() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-3))


def assert_near(result, expected, dtype):
    """Within the dtype's rounding by the norm, and with no element far off."""
    assert result.shape == expected.shape
    is_empty = expected == -torch.inf
    assert torch.equal(result == -torch.inf, is_empty)
    result, expected = (x.detach().double().masked_fill(is_empty, 0) for x in (result, expected))
    bound = max(torch.finfo(dtype).eps, 2e-6)
    assert error(result, expected) <= bound
    assert (result - expected).abs().max() <= 4 * bound * expected.abs().max().clamp(min=1)


def check(query, key, value, indices, sinks=None, **options):
    """Compares every result and every gradient with the oracle's in float64."""

    def ours(q, k, v, sinks):
        return sparse_attention(q, k, v, indices, sinks=sinks, return_logsumexp=True, return_probs=True, **options)

    def theirs(q, k, v, sinks):
        output, logsumexp, probs = oracle(q, k, v, indices, sinks=sinks, **options)
        return output, logsumexp, entry_probs(probs, indices, options.get("block", 1))

    dv, tensors = options.get("value_dim") or (key if value is None else value).shape[-1], (query, key, value, sinks)
    grads = torch.randn(*query.shape[:-1], dv, device=DEVICE).to(query.dtype), torch.randn_like(query[..., 0].float())
    results = with_gradients(ours, tensors, grads)
    expected = with_gradients(theirs, [x if x is None else x.double() for x in tensors], grads)
    dtypes = (query.dtype, torch.float32, torch.float32, *(x.dtype for x in tensors if x is not None))
    for result, wanted, dtype in zip(results, expected, dtypes, strict=True):
        assert result.dtype == dtype
        assert_near(result, wanted, query.dtype)
    return results


def probs_of(call):
    """The description of the pass that gives a call's probabilities."""
    operands = [call.spec(name) for name in ("query", "key", "indices", "starts", "lengths", "key_mask", "scale")]
    return SparseAttentionProbs(*operands, call.spec("logsumexp"), call.block)
