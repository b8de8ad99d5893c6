"""The indexer on real numbers: the same bits everywhere, and the error against float64."""

import pytest
import torch

from tests.ops.indexer.support import causal, gradients, leaves, random_factors, scores_at, tensor, tiles
from tests.ops.support import pinned
from tests.support import DEVICE, MATMUL_DTYPES, assert_same_bits
from triton_ops import indexer_topk

ON_GPU = DEVICE.type == "cuda"
TOKENS, K = (1100, 256) if ON_GPU else (6, 3)
HEADS_AND_DTYPES = [(32, 128, torch.bfloat16), (3, 24, torch.float32)]
HEADS_AND_DTYPES += [
    pytest.param(*each, marks=pytest.mark.gpu)
    for each in [(64, 128, torch.bfloat16), (96, 256, torch.float16), (1, 64, torch.bfloat16)]
]


def assert_same_choice(chosen, expected, shift=0):
    assert_same_bits(chosen[0], expected[0])
    assert torch.equal(chosen[1], expected[1].where(expected[1] < 0, expected[1] + shift))


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"


def check_same_everywhere(heads, d, dtype, block=1):
    query, key, weights = random_factors(TOKENS, TOKENS, heads, d, dtype, leading=(2,))
    key[:, 1::3] = key[:, :1]  # so that there are ties
    k, lengths, before = K // block + 1, causal(TOKENS), (TOKENS - 1) // block * block

    def chosen(*factors, **windows):
        return indexer_topk(*factors, k, block=block, **windows)

    alone = chosen(query[1], key[1], weights[1], lengths=lengths)
    assert_same_choice([x[1] for x in chosen(*leaves(query, key, weights), lengths=lengths)], alone)
    packed = [torch.cat([x[0, :before], x[1]]) for x in (query, key, weights)]
    starts = torch.cat([0 * causal(before), before + 0 * lengths])
    behind = chosen(*packed, starts=starts, lengths=causal(before + TOKENS) - starts)
    assert_same_choice([x[before:] for x in behind], alone, before // block)
    masked = chosen(query[1], packed[1], weights[1], lengths=before + lengths, key_mask=starts == before)
    assert_same_choice(masked, alone, before // block)
    for token in (0, TOKENS // 2, TOKENS - 1):
        step = slice(token, token + 1)
        assert_same_choice(chosen(query[1, step], key[1, : token + 1], weights[1, step]), [x[step] for x in alone])


@pytest.mark.parametrize(("heads", "d", "dtype"), HEADS_AND_DTYPES, ids=str)
def test_a_query_gets_the_same_bits_alone_in_a_batch_packed_padded_and_by_itself(heads, d, dtype):
    check_same_everywhere(heads, d, dtype)


def test_so_do_blocks():
    check_same_everywhere(2, 32, torch.bfloat16, block=4)


@pytest.mark.gpu
def test_so_does_tf32(tf32):
    check_same_everywhere(16, 64, torch.float32)


@pytest.mark.parametrize(("heads", "d", "dtype"), HEADS_AND_DTYPES[:3], ids=str)
def test_no_config_and_no_layout_changes_a_bit(heads, d, dtype):
    query, key, weights = random_factors(TOKENS, 200 + TOKENS, heads, d, dtype)
    expected, fewest = indexer_topk(query, key, weights, K), 64 // max(heads + heads % 2, 8)
    for config in (tiles(fewest, chunk=300), tiles(2 * fewest, keys=128, programs=1, warps=8)):
        with pinned("indexer_topk", config):
            assert_same_choice(indexer_topk(query, key, weights, K), expected)
    assert_same_choice(indexer_topk(query.mT.contiguous().mT, key.T.contiguous().T, weights, K), expected)


def error(actual, exact):
    return (actual.double() - exact).nan_to_num(0).norm().item()


def errors_beside_torchs(heads, d, dtype, scale=1.0):
    """Of the scores and of each gradient: ours, and that of torch's lines in float32."""
    factors = leaves(*random_factors(TOKENS // 2, 400, heads, d, dtype))
    scores, indices = indexer_topk(*factors, 100, lengths=causal(TOKENS // 2) + 90)
    grad, in_float64 = torch.randn_like(scores) * scale, leaves(*(x.double() for x in factors))
    theirs, exact = scores_at(indices.long(), *factors, dtype=torch.float32), scores_at(indices.long(), *in_float64)
    results = [(x, *gradients(x, of, grad)) for x, of in ((scores, factors), (theirs, factors), (exact, in_float64))]
    return [(error(a, c), error(b, c)) for a, b, c in zip(*results, strict=True)]


@pytest.mark.parametrize("dtype", MATMUL_DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "d"), [(32, 128), (40, 24)])
def test_the_error_is_within_twice_that_of_torchs_lines(dtype, heads, d):
    for ours, theirs in errors_beside_torchs(heads, d, dtype):
        assert ours <= 2 * theirs


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 1.0), (torch.float16, 1e-6)], ids=str
)
def test_the_querys_gradient_is_rounded_once_and_small_ones_do_not_underflow(dtype, scale):
    _, (ours, theirs), of_key, _ = errors_beside_torchs(8, 32, dtype, scale)
    assert ours <= 1.02 * theirs
    assert of_key[0] <= (1.02 if dtype == torch.float16 else 1.5) * of_key[1]


def test_float32_follows_the_tf32_setting(tf32):
    factors = tensor([[[1 + 2**-12]]]), tensor([[1.0]]), None
    assert indexer_topk(*factors, 1).scores.item() == 1
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert indexer_topk(*factors, 1).scores.item() == 1 + 2**-12


@pytest.mark.parametrize("block", [1, 4])
def test_the_gradients_repeat_bit_for_bit(block):
    factors = leaves(*random_factors(TOKENS, TOKENS, 16, 64))
    scores, _ = indexer_topk(*factors, K, lengths=causal(TOKENS), block=block)
    grad = torch.randn_like(scores)
    first, second = (torch.autograd.grad(scores, factors, grad, retain_graph=True) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        assert_same_bits(a, b)
    for wanted, expected in enumerate(first):
        only = [x if at == wanted else x.detach() for at, x in enumerate(factors)]
        scores, _ = indexer_topk(*only, K, lengths=causal(TOKENS), block=block)
        assert_same_bits(torch.autograd.grad(scores, factors[wanted], grad)[0], expected)


def kl_loss(scores, indices, target):
    """As the manual writes it."""
    log_probs = scores.masked_fill(indices < 0, torch.finfo(scores.dtype).min).log_softmax(-1)
    return torch.nn.functional.kl_div(log_probs, target, reduction="sum")


def test_a_kl_loss_with_padding_gives_no_nan(path):
    query, key = leaves(torch.ones(3, 1, 1, device=DEVICE), tensor([[0.0], [-40.0]]))
    chosen = indexer_topk(query, key, None, 3, lengths=tensor([2, 1, 0]), relu=False)
    loss = kl_loss(*chosen, tensor([[0.5, 0.5, 0], [1, 0, 0], [0, 0, 0]]))
    assert loss.item() == pytest.approx(19.307, abs=1e-3)
    of_query, of_key = torch.autograd.grad(loss, (query, key))
    assert (of_query.flatten().tolist(), of_key.flatten().tolist()) == ([20, 0, 0], [0.5, -0.5])
