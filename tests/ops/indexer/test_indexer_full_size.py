"""The indexer at the sizes of real models, which need a GPU."""

import pytest
import torch

from tests.ops.indexer.support import causal, exact_factors, gradients, integers, leaves, scores_at
from tests.support import DEVICE
from triton_ops import indexer_topk

pytestmark = pytest.mark.gpu


def assert_rows_are_right(chosen, rows, factors, starts, ends):
    query, key, weights = factors
    k = chosen.indices.shape[-1]
    for row in rows:
        first, end = int(starts[row]), int(ends[row])
        scores = weights[row].double() @ (query[row].double() @ key[first:end].double().T).relu()
        best = scores.sort(descending=True, stable=True).indices[:k].sort().values
        assert chosen.indices[row].tolist() == (best + first).tolist() + [-1] * (k - len(best))
        assert chosen.scores[row].tolist() == scores[best].tolist() + [-torch.inf] * (k - len(best))


def with_peak(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(), torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(("tokens", "most"), [(8192, 250e6), (32768, 850e6), (131072, 131072 * 2048 * 8 + 350e6)])
def test_a_causal_sequence_takes_little_more_memory_than_its_result(tokens, most):
    """The longest has 2**33 visible scores."""
    factors, ends = exact_factors(tokens, tokens, 32, 128), causal(tokens)
    chosen, peak = with_peak(lambda: indexer_topk(*factors, 2048, lengths=ends))
    assert peak < most
    assert_rows_are_right(chosen, [0, 2047, 2048, *range(4099, tokens, tokens // 40 + 1), -1], factors, 0 * ends, ends)
    assert torch.equal((chosen.indices >= 0).sum(-1), ends.clamp(max=2048))


def test_packed_documents():
    sizes = torch.tensor([5, 9001, 1, 2048, 2049, 17000, 300, 4097], device=DEVICE)
    starts, ends = (sizes.cumsum(0) - sizes).repeat_interleave(sizes), causal(int(sizes.sum()))
    factors = exact_factors(len(ends), len(ends), 32, 128)
    chosen = indexer_topk(*factors, 2048, starts=starts, lengths=ends - starts)
    assert_rows_are_right(chosen, [*(sizes.cumsum(0) - 1).tolist(), *range(0, len(ends), 499)], factors, starts, ends)


def test_one_query_against_a_cache_of_more_than_2_to_the_31_elements():
    query, _, weights = exact_factors(1, 0, 32, 128)
    key = torch.zeros(2**24 + 70, 128, dtype=torch.bfloat16, device=DEVICE)
    key[-1000:], weights = integers(1000, 128), weights.abs() + 1
    factors = leaves(query, key, weights)
    scores, indices = indexer_topk(*factors, 1000)
    assert torch.equal(indices[0], torch.arange(len(key) - 1000, len(key), device=DEVICE).int())
    last = leaves(query.double(), key[-1000:].double(), weights.double())
    expected = scores_at(causal(1000)[None] - 1, *last)
    assert torch.equal(scores, expected.float())
    of_query, of_key, _ = gradients(scores, factors, torch.ones_like(scores))
    expected = gradients(expected, last, torch.ones_like(scores))
    torch.testing.assert_close((of_query, of_key[-1000:]), tuple(x.bfloat16() for x in expected[:2]), rtol=0, atol=0)
    assert not of_key[:-1000].any()


def test_both_passes_of_a_query_of_more_than_2_to_the_31_elements():
    """Only the last queries are not zero, so they alone give the keys a gradient."""
    last, key, _ = exact_factors(3, 9, 128, 128)
    query = last.new_zeros(2**17 + 3, 128, 128)
    query[-3:] = last.sign()
    results = []
    for factors in (leaves(query, key), leaves(query[-3:].clone(), key)):
        scores, indices = indexer_topk(*factors, None, 2)
        of_query, of_key = gradients(scores, factors, torch.ones_like(scores))
        results.append((scores[-3:], indices[-3:], of_query[-3:], of_key))
    assert results[1][2].any()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_results_of_more_than_2_to_the_31_elements():
    query, key, weights = exact_factors(2**20 + 3, 40, 1, 16)
    indices = indexer_topk(query, key, weights, 2048, lengths=causal(2**20 + 3) % 41).indices
    assert indices[-1].tolist() == [*range((2**20 + 3) % 41), *[-1] * (2048 - (2**20 + 3) % 41)]
    assert torch.equal(indices[:, :41].amax(-1) + 1, (causal(2**20 + 3) % 41).int())


def test_the_gradients_of_a_batch_over_many_chunks_when_every_query_chooses_key_0():
    query, key, weights = exact_factors(3000, 3000, 32, 128, leading=(2,))
    key[:, 0], query = 3, query.abs().sign()
    factors = leaves(query, key, weights.abs().sign())
    scores, indices = indexer_topk(*factors, 2048, lengths=causal(3000))
    assert not indices[..., 0].any()
    grad = integers(*scores.shape, dtype=torch.float32, most=1)
    ours, peak = with_peak(lambda: gradients(scores, factors, grad))
    assert peak < 400e6
    dense = leaves(*(x.float() for x in factors))
    expected = gradients(scores_at(indices.long(), *dense, dtype=torch.float32), dense, grad)
    torch.testing.assert_close(ours, tuple(x.to(y.dtype) for x, y in zip(expected, ours, strict=True)), rtol=0, atol=0)
