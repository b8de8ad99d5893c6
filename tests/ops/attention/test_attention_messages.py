"""Bad input to `sparse_attention` gets an error that names the argument."""

import re

import pytest
import torch

from tests.ops.attention.support import blocks, both_passes, factors, gather, masked
from tests.ops.indexer.support import leaves, tensor
from tests.ops.indexer.test_indexer_messages import zeros
from triton_ops import sparse_attention


def integers(*shape):
    return zeros(*shape, dtype=torch.int64)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"query": zeros(4, 8)}, RuntimeError, "query must have shape (..., queries, heads, d), not [4, 8]"),
        ({"query": zeros(2, 5, 3, 8)}, RuntimeError, "query has 3 heads, which is not a multiple of the 2 of key"),
        ({"query": zeros(2, 5, 4, 577), "key": zeros(7, 1, 577)}, RuntimeError, "query has width 577, and the limit"),
        ({"query": zeros(2, 5, 4, 8, dtype=torch.float64)}, NotImplementedError, "query has dtype torch.float64"),
        ({"query": None}, TypeError, "query must be a Tensor, not NoneType"),
        ({"key": zeros(7, 8)}, RuntimeError, "key must have shape (..., keys, kv heads, d), not [7, 8]"),
        ({"key": zeros(2, 7, 2, 4)}, RuntimeError, "key has shape [2, 7, 2, 4], but query has width 8"),
        ({"key": zeros(3, 7, 2, 8)}, RuntimeError, "key has shape [3, 7, 2, 8], whose leading dimensions do not broad"),
        ({"key": zeros(2, 7, 0, 8)}, RuntimeError, "key has 0 heads, but it must have from 1 to"),
        ({"key": zeros(7, 2, 8, dtype=torch.half)}, RuntimeError, "key has dtype torch.float16, but query has torch.f"),
        ({"key": zeros(2**28 + 1, 2, 8)}, RuntimeError, "key has 268435457 keys, and the limit is 2**28"),
        ({"value": zeros(2, 6, 2, 8)}, RuntimeError, "value has shape [2, 6, 2, 8], but key has 7 keys and 2 heads"),
        ({"value": zeros(2, 7, 1, 8)}, RuntimeError, "value has shape [2, 7, 1, 8], but key has 7 keys and 2 heads"),
        ({"value": zeros()}, RuntimeError, "value has shape [], but key has 7 keys and 2 heads"),
        ({"value": zeros(7, 2, 600)}, RuntimeError, "value has width 600, and the limit is 576"),
        ({"value": zeros(7, 2, 8, dtype=torch.half)}, RuntimeError, "value has dtype torch.float16, but query has"),
        ({"value": zeros(7, 2, 8), "value_dim": 4}, ValueError, "value_dim is only for value=None"),
        ({"value_dim": 9}, RuntimeError, "value_dim = 9 is out of range: key has width 8"),
        ({"value_dim": -1}, RuntimeError, "value_dim = -1 is out of range"),
        ({"value_dim": 4.0}, TypeError, "value_dim must be an int, not float"),
        ({"indices": zeros(2, 5, 3)}, NotImplementedError, "indices has dtype torch.float32"),
        (
            {"indices": integers(5, 3)},
            RuntimeError,
            "indices has shape [5, 3], but query [2, 5, 4, 8] and key [2, 7, 2",
        ),
        ({"indices": integers(2, 5, 4, 3)}, RuntimeError, "need [2, 5, k] or [2, 5, 2, k]"),
        ({"indices": integers()}, RuntimeError, "indices has shape [], but"),
        ({"indices": (integers(2, 5, 3),)}, TypeError, "indices must be a Tensor, not tuple"),
        ({"indices": torch.zeros(2, 5, 3, device="meta").long()}, RuntimeError, "indices is on meta, but query is on"),
        ({"lengths": zeros(5)}, NotImplementedError, "lengths has dtype torch.float32"),
        ({"starts": integers(4)}, RuntimeError, "starts has shape [4], "),
        ({"key_mask": integers(7)}, NotImplementedError, "key_mask has dtype torch.int64"),
        ({"key_mask": zeros(5, dtype=torch.bool)}, RuntimeError, "key_mask has shape [5], but key has 7 keys"),
        ({"sinks": zeros(2)}, RuntimeError, "sinks has shape [2], but query has 4 heads"),
        ({"sinks": integers(4)}, NotImplementedError, "sinks has dtype torch.int64"),
        ({"block": 0}, ValueError, "block must be at least 1, but it is 0"),
        ({"block": 2.0}, TypeError, "block must be an int, not float"),
        ({"scale": float("nan")}, ValueError, "scale must be from -1e30 to 1e30, not nan"),
        ({"scale": zeros().requires_grad_()}, TypeError, "scale must be a Python number"),
        ({"return_probs": 1}, TypeError, "return_probs must be a bool, not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(changes, kind, message):
    arguments = {"query": zeros(2, 5, 4, 8), "key": zeros(2, 7, 2, 8), "value": None, "indices": integers(2, 5, 3)}
    with pytest.raises(kind, match=f"^sparse_attention: .*{re.escape(message)}"):
        sparse_attention(**arguments | changes)


@pytest.mark.parametrize("path", ["reference"], indirect=True)
def test_the_cpu_refuses_an_index_past_the_end(path):
    query, key, value = (x.cpu() for x in factors(1, 9))
    with pytest.raises(
        IndexError, match="indices holds 3, which is out of range: key has 9 keys, which are 3 blocks of 4"
    ):
        sparse_attention(query, key, value, torch.tensor([[3]], device="cpu"), block=4)


def test_a_call_with_too_many_chunks_is_refused_at_once():
    with pytest.raises(RuntimeError, match=r"query is too large: its shape \[268435456, 1, 1\] against 65536 keys"):
        sparse_attention(zeros(2**28, 1, 1), zeros(2**16, 1, 1), None, integers(2**28, 2**14))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gather(heads=4), "from 8 to 128 heads"),
        (gather(slots=24), "power of two"),
        (masked(keys=16), "from 32 to 128 keys"),
        (masked(128, 128, stages=8, warps=8), "bytes of shared memory"),
        (blocks(), "blocks of 2 to 128 keys"),
        ({"algorithm": "latent"}, "keys of 512 or 576"),
    ],
)
def test_a_config_that_cannot_run_is_refused(config, message):
    with both_passes(config), pytest.raises(ValueError, match=message):
        sparse_attention(*factors(2, 3, d=128), tensor([[0], [1]]))


def test_a_second_derivative_and_forward_mode_are_refused():
    (query, key, value), indices = leaves(*factors(2, 3)), tensor([[0, 2], [1, 2]])
    (gradient,) = torch.autograd.grad(sparse_attention(query, key, value, indices).sum(), query, create_graph=True)
    with pytest.raises(NotImplementedError, match="a second derivative is not supported"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode differentiation is not supported"):
        torch.func.jvp(lambda query: sparse_attention(query, key, value, indices), (query,), (query,))
