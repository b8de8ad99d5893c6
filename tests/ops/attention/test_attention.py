"""Each algorithm against dense attention under a mask."""

import random

import pytest
import torch

from tests.ops.attention.support import (
    CONFIGS,
    blocks,
    both_passes,
    check,
    factors,
    gather,
    masked,
    random_indices,
    with_gradients,
)
from tests.ops.indexer.support import causal, tensor
from tests.support import DEVICE
from triton_ops import Attention, sparse_attention
from triton_ops.ops.attention import blocks_plan, gather_plan, key_plan, masked_plan


@pytest.fixture(params=["gather", "masked"])
def algorithm(request):
    with both_passes(CONFIGS[request.param]):
        yield request.param


def with_blocks(*sizes):
    """Gives a test each `block` under each algorithm that takes it."""
    pairs = [(name, block) for name in CONFIGS for block in sizes if name != "blocks" or 1 < block <= 128]
    return pytest.mark.parametrize(("algorithm", "block"), pairs, indirect=["algorithm"])


def column(values, dtype=torch.float32):
    return tensor(values, dtype)[:, None, None]


def assert_values(result, expected):
    assert result.flatten().tolist() == pytest.approx(expected, abs=2e-4)


def test_a_key_that_no_query_chose_is_never_felt(algorithm):
    query, key, indices = column([1, 1]), column([torch.inf, 1, 2, torch.inf]), tensor([[1, 2, -1, -1], [-1] * 4])
    results = with_gradients(
        lambda q, k: [sparse_attention(q, k, k, indices, scale=1)], (query, key), [torch.ones_like(query)]
    )
    for result, expected in zip(results, ([1.7311, 0], [0.1966, 0], [0, 0.0723, 0.9277, 0]), strict=True):
        assert_values(result, expected)


def test_a_block_is_cut_by_the_window(algorithm):
    zeros, indices = column([0] * 4), tensor([[0], [0], [1], [1]])
    output = sparse_attention(zeros, zeros, column([1, 2, 3, 4]), indices, lengths=causal(4), block=2)
    assert_values(output, [1, 1.5, 3, 3.5])


def test_probs_are_averaged_over_the_heads_after_the_softmax():
    query, key = torch.eye(2, device=DEVICE)[None], tensor([[2.0, 0], [0, 2], [5, -5]])[:, None]
    result = sparse_attention(query, key, None, tensor([[0, 1, 2, 1, -1]]), scale=1.0, return_probs=True)
    assert isinstance(result, Attention)
    assert result.logsumexp is None
    assert (result.probs[0, :2] / result.probs[0, :2].sum()).tolist() == pytest.approx([0.158, 0.842], abs=1e-3)
    assert_values(torch.stack([result.probs.sum(), *result.probs[0, 3:]]), [1, 0, 0])


@pytest.mark.parametrize("heads", [8, 24, 48, 96])
def test_any_number_of_heads(algorithm, heads):
    check(*factors(3, 40, heads, 1, dtype=torch.bfloat16), random_indices(3, 30, blocks=40))


@pytest.mark.parametrize(("d", "dv"), [(160, 128), (1, 3), (20, 72)])
def test_any_widths(algorithm, d, dv):
    check(*factors(3, 40, d=d, dv=dv, dtype=torch.float16), random_indices(3, 30, blocks=40))


@pytest.mark.parametrize(("d", "dv", "block"), [(576, 512, 1), (512, None, 1), (576, 512, 16), (80, 70, 2), (24, 9, 1)])
def test_the_keys_as_the_values(d, dv, block):
    query, key, _ = factors(2, 40, 16, 1, d, dtype=torch.bfloat16)
    for config in (None, masked()) if d <= 256 else (None,):
        with both_passes(config):
            check(query, key, None, random_indices(2, 30, blocks=40 // block), value_dim=dv, block=block)


def test_all_causal_keys_with_a_k_of_2051(algorithm):
    check(*factors(5, 5, 2, 1), torch.arange(2051, device=DEVICE).expand(5, -1) % 5, lengths=causal(5))


@with_blocks(2, 3, 32, 100, 128, 200, 10**6)
def test_blocks_under_a_window_and_a_key_mask(algorithm, block):
    indices = random_indices(3, 2, 4, blocks=-(-300 // block))
    visibility = {"starts": tensor([-5, 3, 130]), "lengths": tensor([280, 200, 999]), "block": block}
    check(*factors(3, 300), indices, key_mask=torch.rand(300, device=DEVICE) > 0.3, **visibility)


@pytest.mark.parametrize("algorithm", CONFIGS, indirect=True)
@pytest.mark.parametrize("seed", range(8))
def test_random_calls(algorithm, seed):
    check_a_random_call(random.Random(seed), [4, 7, 64] + [1, 1] * (algorithm != "blocks"))


@pytest.mark.parametrize("path", ["reference"], indirect=True)
def test_the_reference(path):
    for seed in range(40):
        check_a_random_call(random.Random(seed), [1, 1, 3, 64, 999])


def check_a_random_call(draw, block_sizes):
    leading, queries, keys = draw.choice([(), (2,), (2, 1)]), draw.randint(1, 4), draw.randint(2, 280)
    kv_heads, block, dtype = (
        draw.randint(1, 2),
        draw.choice(block_sizes),
        draw.choice([torch.float32, torch.bfloat16]),
    )
    query, key, value = factors(queries, keys, kv_heads * draw.randint(1, 10), kv_heads, 16, 8, dtype, leading)
    own = (kv_heads,) * draw.randint(0, 1)
    indices = random_indices(*leading, queries, *own, draw.randint(1, 70), blocks=-(-keys // block))
    options = {
        "starts": torch.randint(-3, keys // 2 + 1, (queries,), device=DEVICE),
        "lengths": torch.randint(-3, keys + 9, (*leading, queries), device=DEVICE),
        "key_mask": torch.rand(*leading, keys, device=DEVICE) > 0.2,
        "sinks": torch.randn(query.shape[-2], device=DEVICE),
        "scale": draw.choice([0.3, -0.2, 0]),
    }
    value, value_dim = draw.choice([(value, None), (value, None), (None, 8)])
    check(
        query,
        key,
        value,
        indices,
        block=block,
        value_dim=value_dim,
        **{name: x for name, x in options.items() if draw.random() < 0.5},
    )


@pytest.mark.parametrize("config", [gather(16, 16), gather(8, 128), masked(16, 32), masked(64, 128)], ids=str)
def test_other_tiles(config):
    with both_passes(config):
        check(*factors(4, 200, 20, 1, dtype=torch.bfloat16), random_indices(4, 150, blocks=200))


def test_indices_are_a_set(algorithm):
    tensors, indices = factors(3, 50), torch.rand(3, 50, device=DEVICE).argsort()[:, :20]
    others = torch.cat([indices, -1 - indices, indices[:, :7]], 1)[:, torch.randperm(47)].to(torch.int8)
    grads = [torch.randn_like(tensors[0])]
    first, second = (
        with_gradients(lambda *x, i=i: [sparse_attention(*x, i)], tensors, grads) for i in (indices, others)
    )
    assert all(map(torch.equal, first, second))


@with_blocks(1, 4)
def test_what_is_hidden_may_hold_nan(algorithm, block):
    """Query 1 sees nothing, keys 0 and 1 lie before every window, key 5 is masked, and nothing from 8 on is chosen."""
    tensors, grads = factors(3, 12), [torch.randn(3, 4, 16, device=DEVICE), torch.randn(3, 4, device=DEVICE)]
    options = {"starts": tensor([2, 5, 3]), "lengths": tensor([9, 1, 4]), "key_mask": causal(12) != 6, "block": block}
    indices = torch.arange(8 // block, device=DEVICE).expand(3, -1)

    def run():
        return with_gradients(
            lambda *x: sparse_attention(*x, indices, return_logsumexp=True, **options)[:2], tensors, grads
        )

    clean = run()
    tensors[0][1] = grads[0][1] = grads[1][1] = torch.nan
    tensors[1][[0, 1, 5, 8, 11]] = tensors[2][[0, 1, 5, 8, 11]] = torch.nan
    assert all(map(torch.equal, run(), clean))
    assert (clean[0][1].abs().max(), clean[1][1].max()) == (0, -torch.inf)


def test_what_is_hidden_from_latent_attention_may_hold_nan():
    (query, key, _), indices = factors(3, 5, 8, 1, 576, dtype=torch.bfloat16), tensor([[1, 2], [-1, -1], [3, 5]])
    query[1] = key[0] = key[4] = torch.nan
    output = sparse_attention(query.requires_grad_(), key, None, indices, value_dim=512)
    assert output.isnan().flatten(1).any(1).tolist() == [False, False, True]
    assert torch.autograd.grad(output[:2].sum(), query)[0][:2].isfinite().all()
    results = with_gradients(
        lambda *x: [sparse_attention(*x, None, indices[:2], value_dim=512)], (query[:2], key), [output[:2]]
    )
    assert all(each.isfinite().all() for each in results)


@with_blocks(2)
def test_an_index_past_the_end_gives_nan_in_its_own_heads(algorithm, block):
    indices = tensor([[[0, 1], [2, 5]], [[2**40, 1], [3, 4]], [[5, 5], [0, -7]]])
    result = sparse_attention(
        *factors(3, 9), indices, block=block, lengths=tensor([9, 9, 0]), return_logsumexp=True, return_probs=True
    )
    is_mistake = (indices >= 5).any(-1)
    assert torch.equal(result.output.isnan(), is_mistake.repeat_interleave(2, 1)[..., None].expand(3, 4, 16))
    assert torch.equal(result.logsumexp.isnan(), is_mistake.repeat_interleave(2, 1))
    assert torch.equal(result.probs.isnan().all(-1), is_mistake)


def test_huge_logits_do_not_overflow(algorithm):
    query, key, value = column([3e9]), column([7e9, 5e9, -7e9]), column([1, 2, 3])
    assert_values(sparse_attention(query, key, value, tensor([[0, 1, 2]])), [1])
    assert_values(sparse_attention(query, key, value, tensor([[2]])), [3])


def test_partial_attentions_merge_to_the_whole(algorithm):
    tensors, indices, grads = factors(2, 30), causal(30).expand(2, -1) - 1, [torch.randn(2, 4, 16, device=DEVICE)]

    def merged(*x):
        outputs, logsumexps, _ = zip(
            *(sparse_attention(*x, i, return_logsumexp=True) for i in indices.split(20, 1)), strict=True
        )
        return [(torch.stack(outputs) * torch.stack(logsumexps).softmax(0)[..., None]).sum(0)]

    whole = with_gradients(lambda *x: [sparse_attention(*x, indices)], tensors, grads)
    torch.testing.assert_close(with_gradients(merged, tensors, grads), whole)


def test_any_strides_and_keys_that_broadcast(algorithm):
    memory = torch.full((3, 4, 20, 36), torch.nan, device=DEVICE)
    query, key, value = (
        memory[:2, :, :3, 1:17].transpose(1, 2),
        memory[2, :2, :, :32:2].transpose(0, 1),
        memory[2:, 2:, :, 2:10].transpose(1, 2),
    )
    for each in (query, key, value):
        each.normal_()
    indices, sinks = random_indices(9, 3, 2, blocks=20).permute(2, 1, 0), torch.randn(8, device=DEVICE)[::2]
    check(query, key, value, indices, sinks, lengths=tensor([[20], [11]]), key_mask=(causal(40) % 3 > 0)[::2])


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_alone(algorithm, wanted):
    tensors, indices, grad = factors(2, 9), random_indices(2, 5, blocks=9), torch.randn(2, 4, 16, device=DEVICE)
    output, *every = with_gradients(lambda *x: [sparse_attention(*x, indices)], tensors, [grad])
    assert torch.equal(sparse_attention(*tensors, indices), output)
    sparse_attention(*tensors[:wanted], tensors[wanted].requires_grad_(), *tensors[wanted + 1 :], indices).backward(
        grad
    )
    assert torch.equal(tensors[wanted].grad, every[wanted])


@with_blocks(2)
@pytest.mark.parametrize("results", [(0,), (1,), (0, 1)], ids=["output", "logsumexp", "both"])
def test_a_gradient_that_has_no_memory_gives_zeros(algorithm, block, results):
    leaves = [x.requires_grad_() for x in (*factors(2, 9), torch.randn(4, device=DEVICE))]
    indices = random_indices(2, 3, blocks=5)
    attention = sparse_attention(*leaves[:3], indices, block=block, sinks=leaves[3], return_logsumexp=True)
    outputs = [attention[each] for each in results]
    grads = [torch._efficientzerotensor(x.shape, device=DEVICE) for x in outputs]
    for leaf, gradient in zip(leaves, torch.autograd.grad(outputs, leaves, grads), strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.parametrize("block", [1, 100])
def test_a_mask_that_is_filled_in_several_rounds(monkeypatch, block):
    monkeypatch.setattr(masked_plan, "_MOST_BITMASKS", 8)
    with both_passes(masked()):
        check(*factors(2, 300), random_indices(2, 30, blocks=300 // block), block=block, starts=tensor([0, 70]))


def test_a_list_of_keys_that_are_far_apart():
    """They take several rounds of marks."""
    indices = tensor([[140_000, 3, 65_535, 65_536, 3, 70_000, 131_072, -1]])
    query, key, value = factors(1, 140_001, 1, 1, d=2)
    picked = indices[0, :-1].unique()
    result = sparse_attention(query, key, value, indices, starts=tensor([2]), return_probs=True)
    ranks = torch.searchsorted(picked, indices).where(indices >= 0, -1)
    expected = sparse_attention(query, key[picked], value[picked], ranks, return_probs=True)
    assert torch.equal(result.output, expected.output)
    assert torch.equal(result.probs, expected.probs)


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"_FORWARD_SCRATCH": 9000, "_BACKWARD_SCRATCH": 150_000}.items():
        monkeypatch.setattr(gather_plan, name, value)
    for name in ("_FORWARD_SCRATCH", "_BACKWARD_SCRATCH"):
        monkeypatch.setattr(blocks_plan, name, 90_000)
    for name, value in {"_ROUND_SCRATCH": 330_000, "_CHUNK_SCRATCH": 1, "MOST_COEFFICIENT_BYTES": 230_000}.items():
        monkeypatch.setattr(masked_plan, name, value)


@with_blocks(1, 8)
def test_chunks_that_cut_across_batches(algorithm, small_chunks, block):
    indices = random_indices(3, 5, 2, 6, blocks=130 // block)
    check(*factors(5, 130, 14, leading=(3,)), indices, block=block, lengths=causal(5) * 26)


@pytest.mark.parametrize("config", [gather(), blocks()], ids=str)
def test_a_block_that_every_query_chose_is_added_up_in_pieces(monkeypatch, config):
    monkeypatch.setattr(key_plan, "_PIECE_HEADS", 1)
    indices = torch.stack([causal(53) * 0, causal(53) % 3], 1)
    with both_passes(config):
        check(*factors(53, 20, 1, 1), indices, block=8)


@pytest.mark.parametrize("sizes", [(0, 5, 4, 3), (2, 0, 4, 3), (2, 5, 0, 3), (2, 5, 4, 0)], ids=str)
def test_empty_tensors(sizes):
    queries, keys, heads, k = sizes
    tensors, sinks = factors(queries, keys, heads), torch.randn(heads, device=DEVICE)
    indices, grads = (
        torch.full((queries, k), -1, device=DEVICE),
        [tensors[0], torch.ones(queries, heads, device=DEVICE)],
    )
    output, logsumexp, probs, *of_factors, of_sinks = with_gradients(
        lambda *x: sparse_attention(*x[:3], indices, sinks=x[3], return_logsumexp=True, return_probs=True),
        (*tensors, sinks),
        grads,
    )
    torch.testing.assert_close([output, probs, *of_factors], [(x * 0).float() for x in (tensors[0], indices, *tensors)])
    torch.testing.assert_close([logsumexp, of_sinks], [sinks.expand(queries, -1), torch.full_like(sinks, queries)])


@pytest.mark.parametrize("choices", [1, 2])
def test_neighbours_that_share_most_keys(choices):
    """The third query's neighbour is in another batch, and the last has none."""
    query, key, _ = factors(3, 300, 48, d=24, dtype=torch.bfloat16, leading=(3,))
    indices = torch.rand(3, 3, choices, 220, device=DEVICE).argsort()[..., :200]
    with both_passes(gather(32, 64)):
        check(query, key, None, indices, lengths=tensor([300, 190, 300]))
