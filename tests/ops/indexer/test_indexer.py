"""What `indexer_topk` chooses, and its gradients, on scores that are exact."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.indexer.support import causal, check, exact_factors, integers, leaves, tensor, tiles
from tests.ops.support import pinned
from tests.support import DEVICE, MATMUL_DTYPES
from triton_ops import indexer_topk

INF, NAN = torch.inf, torch.nan


def with_scores(scores, queries=1):
    """Factors whose scores without a ReLU are these, for each query."""
    return torch.ones(queries, 1, 1, device=DEVICE), tensor(scores, torch.float32)[:, None], None


def test_the_relu_comes_before_the_sum_over_the_heads(path):
    query, key = tensor([[[3.0, 1.0], [-4.0, 1.0]]]), torch.eye(2, device=DEVICE)
    assert [x.tolist() for x in indexer_topk(query, key, None, 2)] == [[[3, 2]], [[0, 1]]]
    assert indexer_topk(query, key, None, 1).indices.tolist() == [[0]]
    assert indexer_topk(query, key, None, 1, relu=False).indices.tolist() == [[1]]


@pytest.mark.parametrize("by", ["starts", "key_mask"])
def test_left_padding_is_never_chosen(path, by):
    hiding = {"starts": tensor(2), "lengths": causal(5) - 2}
    hiding = hiding if by == "starts" else {"lengths": causal(5), "key_mask": causal(5) > 2}
    chosen = indexer_topk(*with_scores([9, 9, 1, 2, 3], 5), 2, sorted=True, **hiding)
    assert chosen.indices.tolist() == [[-1, -1], [-1, -1], [2, -1], [3, 2], [4, 3]]
    assert chosen.scores.tolist() == [[-INF, -INF], [-INF, -INF], [1, -INF], [2, 1], [3, 2]]


@pytest.mark.parametrize(
    "options", [{}, {"block": 4}, {"key_mask": tensor([True, False] * 3), "sorted": True}], ids=str
)
def test_k_may_exceed_the_keys(path, options):
    assert check(*exact_factors(6, 6), 2048, lengths=causal(6), **options)[1].shape == (6, 2048)


def test_scores_that_are_all_zero_give_the_lowest_indices(path):
    query, key, weights = exact_factors(2, 150)
    assert check(-query.abs(), key.abs(), weights, 3)[1].tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("block", [1, 2])
@pytest.mark.parametrize("sorted", [False, True])
def test_a_visible_minus_infinity_keeps_its_index_and_nan_is_best(path, block, sorted):
    factors, options = with_scores([5, NAN, -INF, -INF, INF, 1, NAN, -INF]), {"block": block, "sorted": sorted}
    for key_mask in (None, tensor([False, False, False, True, True, False, True, True])):
        for k in (1, 3, 8):
            check(*factors, k, False, relu=False, key_mask=key_mask, **options)


def test_an_infinite_key_meets_no_head_that_is_not_there(path):
    query, key = torch.ones(1, 11, 2, device=DEVICE), tensor([[1, 1], [INF, 1], [-INF, 1]])
    assert check(query, key, None, 3, False)[0].tolist() == [[22, INF, 0]]


@pytest.mark.parametrize("block", [1, 4])
def test_what_no_query_sees_is_never_felt(path, block):
    query, key, weights = exact_factors(3, 70)
    options = {"starts": tensor([1, 2, 70]), "lengths": tensor(66), "key_mask": causal(70) % 5 != 0, "block": block}
    spoilt, results = key.clone(), []
    spoilt[0], spoilt[4::5], spoilt[68:] = NAN, NAN, INF
    for factors in (leaves(query, key, weights), leaves(query, spoilt, weights)):
        scores, indices = indexer_topk(*factors, 60, **options)
        results.append((scores, indices, *torch.autograd.grad(scores, factors, torch.ones_like(scores))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("heads", "d"), [(1, 1), (2, 17), (5, 64), (16, 16), (24, 8), (33, 8), (128, 8), (4, 256)])
def test_any_heads_and_width(heads, d):
    query, key, weights = exact_factors(3, 70, heads, d)
    check(query.sign(), key.sign(), weights.sign(), 5, lengths=tensor([70, 3, 65]))


@pytest.mark.parametrize("dtype", MATMUL_DTYPES, ids=str)
@pytest.mark.parametrize("weights_dtype", [None, torch.float16, torch.float32], ids=str)
def test_dtypes(path, dtype, weights_dtype):
    query, key, weights = exact_factors(2, 9, d=40, dtype=dtype)
    check(query, key, weights_dtype and weights.to(weights_dtype), 4, relu=weights_dtype is not None)


def test_the_weights_are_never_rounded(path):
    ones, weights = torch.ones(1, 1, 1, device=DEVICE), tensor([[1 + 2**-20]])
    assert indexer_topk(ones.bfloat16(), ones[0].bfloat16(), weights, 1).scores.item() == 1 + 2**-20
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert indexer_topk(ones + 2**-12, ones[0].half(), weights, 1).scores.item() == 1 + 2**-20


@pytest.mark.parametrize("block", [2, 3, 64, 100, 128, 10**12])
def test_a_block_has_the_score_of_its_first_best_visible_key(path, block):
    factors = exact_factors(4, 270, heads=2, d=2)
    windows = {"starts": tensor([0, 131, 65, 7]), "lengths": tensor([270, 100, 1, 0])}
    with pinned("indexer_topk", tiles(8)):
        check(*factors, 3, block=block, **windows)
        check(*factors, 70, block=block, key_mask=(causal(270) % 3 == 0) & (causal(270) // 100 != 1), **windows)


@pytest.mark.parametrize("shape", [(2, 3), (3,), (2, 1), ()], ids=str)
def test_the_keys_and_the_mask_broadcast(path, shape):
    query, _, weights = exact_factors(2, 0, leading=(2, 3))
    key_mask = integers(*shape[-1:], 12) > -2
    check(query, integers(*shape, 12, 8), weights, 4, key_mask=key_mask, lengths=tensor([[[9]], [[12]]], torch.uint8))


@pytest.mark.parametrize("batched", [(0, None, None), (None, 1, None), (None, None, 0), (0, 1, 0)], ids=str)
def test_vmap_over_any_operand(batched):
    query, _, weights = exact_factors(2, 0, leading=(2,))
    samples = [(query + at, integers(9, 8), tensor(3 + at)) for at in range(3)]
    samples = [
        [x if dim is not None else first for x, first, dim in zip(each, samples[0], batched, strict=True)]
        for each in samples
    ]
    stacked = [xs[0] if dim is None else torch.stack(xs, dim) for *xs, dim in zip(*samples, batched, strict=True)]

    def chosen(query, key, lengths):
        return indexer_topk(query, key, weights, 4, lengths=lengths)

    expected = [torch.stack(each) for each in zip(*(chosen(*sample) for sample in samples), strict=True)]
    torch.testing.assert_close(list(torch.vmap(chosen, batched)(*stacked)), expected, rtol=0, atol=0)


def test_any_strides():
    query, weights = integers(3, 2, 5, 17)[..., 1:].permute(1, 2, 0, 3), integers(3, 5, 2).permute(2, 1, 0)
    windows = {"starts": tensor([[0, 9, 1, 9]] * 5).T[::2], "key_mask": (integers(40, 2) > -3).T[:, ::2]}
    for key in (integers(2, 16, 20).mT, integers(20, 2, 16).transpose(0, 1), integers(2, 41, 17)[:, 1::2, 1:]):
        check(query, key, weights, 6, block=2, **windows)
        check(query[:, :1].expand(2, 5, 3, 16), key[:, :1].expand(2, 20, 16), weights, 6)


@pytest.mark.parametrize("key_mask", [None, causal(20) % 3 > 0], ids=["plain", "masked"])
def test_chunks_may_end_inside_a_batch(key_mask, monkeypatch):
    monkeypatch.setattr("triton_ops.ops.indexer.backward_plan.MOST_SCRATCH", 1000)
    query, key, weights = exact_factors(5, 20, heads=16, leading=(3,))
    with pinned("indexer_topk", tiles(4, chunk=12)):
        check(query, key, weights.sign(), 6, starts=causal(5), lengths=3 * causal(5), key_mask=key_mask)


def test_every_query_may_choose_one_key():
    query, key, weights = exact_factors(140, 3, heads=1, d=2)
    assert not check(query.abs(), key.abs().sort(0, descending=True).values, weights.abs(), 1)[1].any()


def test_extreme_windows_do_not_overflow(path):
    most = torch.iinfo(torch.int64).max
    check(
        *exact_factors(4, 6),
        3,
        starts=tensor([most, 2, -most - 1, -most + 2]),
        lengths=tensor([most, most, -most, most]),
    )


@pytest.mark.parametrize(
    "sizes",
    [
        (0, 2, 3, 2, 4, 2),
        (1, 0, 3, 2, 4, 2),
        (1, 2, 0, 2, 4, 2),
        (1, 2, 3, 0, 4, 2),
        (1, 2, 3, 2, 0, 2),
        (1, 2, 3, 2, 4, 0),
    ],
)
def test_empty_tensors(path, sizes):
    batch, queries, keys, heads, d, k = sizes
    factors = leaves(*exact_factors(queries, keys, heads, d, leading=(batch,)))
    scores, indices = indexer_topk(*factors, k)
    assert indices.tolist() == [[list(range(k)) if keys else [-1] * k] * queries] * batch
    assert torch.equal(scores, torch.zeros_like(scores).where(indices >= 0, -INF))
    for factor, gradient in zip(factors, torch.autograd.grad(scores.sum(), factors), strict=True):
        assert torch.equal(gradient, torch.zeros_like(factor))


@pytest.mark.parametrize("block", [1, 2])
def test_a_gradient_that_has_no_memory_gives_zeros(path, block):
    factors = leaves(*exact_factors(2, 5))
    scores, _ = indexer_topk(*factors, 3, block=block)
    grad = torch._efficientzerotensor(scores.shape, device=DEVICE)
    for factor, gradient in zip(factors, torch.autograd.grad(scores, factors, grad), strict=True):
        assert torch.equal(gradient, torch.zeros_like(factor))


@settings(max_examples=25)
@given(st.data())
def test_random_calls(data):
    queries, keys, k = (data.draw(st.integers(1, most)) for most in (5, 150, 40))
    each_query = st.none() | st.lists(st.integers(-5, keys + 5), min_size=queries, max_size=queries).map(tensor)
    options = {name: data.draw(each_query) for name in ("starts", "lengths")}
    options |= {"block": data.draw(st.sampled_from([1, 1, 4, 5])), "sorted": data.draw(st.booleans())}
    check(
        *exact_factors(queries, keys), k, key_mask=integers(keys) > 0 if data.draw(st.booleans()) else None, **options
    )
