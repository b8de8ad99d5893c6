"""Bad input to `indexer_topk` gets an error that names the argument."""

import re

import pytest
import torch

from tests.ops.indexer.support import exact_factors, leaves, tiles
from tests.ops.support import pinned
from tests.support import DEVICE
from triton_ops import indexer_topk


def zeros(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(shape)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"query": zeros(3, 8)}, RuntimeError, "query must have shape (..., queries, heads, d), not [3, 8]"),
        ({"query": zeros(2, 5, 129, 8)}, RuntimeError, "query has 129 heads, and the limit is 128"),
        (
            {"query": zeros(2, 5, 3, 257), "key": zeros(7, 257)},
            RuntimeError,
            "query has width 257, and the limit is 256",
        ),
        ({"query": zeros(2, 5, 3, 8, dtype=torch.float64)}, NotImplementedError, "query has dtype torch.float64"),
        ({"query": [1]}, TypeError, "query must be a Tensor, not list"),
        ({"key": zeros(8)}, RuntimeError, "key must have shape (..., keys, d), not [8]"),
        ({"key": zeros(2, 7, 4)}, RuntimeError, "key has shape [2, 7, 4], but query has width 8"),
        ({"key": zeros(2, 7, 1, 8)}, RuntimeError, "key has shape [2, 7, 1, 8], whose leading dimensions do not broad"),
        ({"key": zeros(2, 7, 8, dtype=torch.half)}, RuntimeError, "key has dtype torch.float16, but query has torch.f"),
        ({"key": zeros(2**28 + 1, 8)}, RuntimeError, "key has 268435457 keys, and the limit is 2**28"),
        ({"key": torch.zeros(7, 8, device="meta")}, RuntimeError, "key is on meta, but query is on"),
        (
            {"weights": zeros(2, 3, 5)},
            RuntimeError,
            "weights has shape [2, 3, 5], but query [2, 5, 3, 8] needs [2, 5, 3]",
        ),
        ({"weights": zeros(2, 5, 3, dtype=torch.int32)}, NotImplementedError, "weights has dtype torch.int32"),
        ({"weights": 4}, TypeError, "weights must be a Tensor, not int"),
        ({"k": -1}, RuntimeError, "k = -1 is out of range"),
        ({"k": 2**28 + 1}, RuntimeError, "k = 268435457 is out of range"),
        ({"k": 2.0}, TypeError, "k must be an int, not float"),
        ({"lengths": zeros(5)}, NotImplementedError, "lengths has dtype torch.float32"),
        (
            {"starts": zeros(2, dtype=torch.int64)},
            RuntimeError,
            "starts has shape [2], which does not broadcast to [2, 5]",
        ),
        ({"key_mask": zeros(7, dtype=torch.int64)}, NotImplementedError, "key_mask has dtype torch.int64"),
        ({"key_mask": zeros(2, 5, dtype=torch.bool)}, RuntimeError, "key_mask has shape [2, 5], but key has 7 keys"),
        ({"key_mask": zeros(2, 5, 7, dtype=torch.bool)}, RuntimeError, "key_mask has shape [2, 5, 7], whose leading"),
        ({"block": 0}, ValueError, "block must be at least 1, but it is 0"),
        ({"block": None}, TypeError, "block must be an int, not NoneType"),
        ({"relu": 1}, TypeError, "relu must be a bool, not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(path, changes, kind, message):
    arguments = {"query": zeros(2, 5, 3, 8), "key": zeros(2, 7, 8), "weights": None, "k": 2} | changes
    with pytest.raises(kind, match=re.escape(f"indexer_topk: {message}")):
        indexer_topk(**arguments)


def test_a_call_with_too_many_chunks_is_refused_at_once():
    with pytest.raises(RuntimeError, match=r"query is too large: its shape \[16777216, 1, 8\] against 16777216 keys"):
        indexer_topk(zeros(2**24, 1, 8), zeros(2**24, 8), None, 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [(tiles(2, keys=32), "from 64 to 256 keys"), (tiles(1), "queries must be from 2 to"), (tiles(3), "power of two")],
)
def test_a_config_that_could_change_a_bit_or_cannot_run_is_refused(config, message):
    with pinned("indexer_topk", config), pytest.raises(ValueError, match=message):
        indexer_topk(*exact_factors(2, 3, heads=32), 1)


def test_a_second_derivative_and_forward_mode_are_refused():
    query, key, weights = leaves(*exact_factors(2, 3, dtype=torch.float32))
    (gradient,) = torch.autograd.grad(indexer_topk(query, key, weights, 1).scores.sum(), query, create_graph=True)
    with pytest.raises(NotImplementedError, match="a second derivative is not supported"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode differentiation is not supported"):
        torch.func.jvp(lambda query: indexer_topk(query, key, weights, 1).scores, (query,), (query,))
