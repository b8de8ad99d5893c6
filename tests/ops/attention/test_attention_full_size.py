"""Sparse attention at the sizes of real models, which need a GPU."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.ops.attention.support import (
    assert_near,
    both_passes,
    by_head,
    check,
    error,
    factors,
    mask_of,
    oracle,
    random_indices,
    with_gradients,
)
from tests.ops.indexer.support import causal, tensor
from tests.ops.indexer.test_indexer_full_size import with_peak
from tests.support import DEVICE
from triton_ops import sparse_attention
from triton_ops.core.gpu import gpu_of
from triton_ops.ops.attention import heuristic
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.space import encode
from triton_ops.tuning.timing import wall_microseconds

pytestmark = pytest.mark.gpu

LATENT = "64x576 --k 2048 --latent --dv 512"
MINIMAX = "64x128 --k 16 --block 128 --kv-heads 4 --per-head"
QWEN = "16x256 --k 512 --block 4 --kv-heads 2"
# Each algorithm, and each of gathering's ways to the keys' gradient.
WAYS = {
    "latent": (heuristic.choose_config, "48x576 --k 300 --latent --dv 512"),
    "latent-in-two-programs": (heuristic.choose_config, "72x512 --k 300 --latent"),
    "by-slot": (heuristic.choose_gather, "32x64 --k 300 --kv-heads 2"),
    "by-block": (heuristic.choose_gather, "8x128 --k 40 --block 8 --kv-heads 2 --per-head"),
    "masked": (heuristic.choose_masked, "12x128 --k 300 --kv-heads 4"),
    "masked-narrow": (heuristic.choose_masked, "9x64 --k 300 --kv-heads 3"),
    "masked-wide": (heuristic.choose_masked, "8x256 --k 80 --block 4"),
    "blocks": (heuristic.choose_blocks, "16x128 --k 5 --block 128 --kv-heads 2 --per-head"),
}


class Call:
    """A causal call of the tools, with its inputs."""

    def __init__(self, tokens, flags, dtype="bf16", kind="randn"):
        line = f"--shape {tokens}x{flags} --lengths --dtype {dtype}"
        self.passes = [parse_line(f"{op} {line}")[0] for op in ("sparse_attention", "sparse_attention_backward")]
        *self.factors, self.indices, _, lengths = self.passes[0].make_inputs(kind, DEVICE)[:6]
        self.visibility = {"lengths": lengths, "block": self.passes[0].block}
        self.options = self.visibility | {"value_dim": self.passes[0].value_dim}
        self.grad = torch.randn(self.passes[0].result.shape, dtype=self.factors[0].dtype, device=DEVICE)

    def taking(self, choose):
        return both_passes(*(encode(choose(each.problem(gpu_of(DEVICE)))) for each in self.passes))

    def ours(self):
        return with_gradients(
            lambda *x: [sparse_attention(*x, self.indices, **self.options)], self.factors, [self.grad]
        )

    def dense(self, *given):
        mask = mask_of(*given[:2], self.indices, **self.visibility)
        heads = (x[None] for x in by_head(*given, self.options["value_dim"]))
        return [scaled_dot_product_attention(*heads, mask[None])[0].transpose(0, 1)]


@pytest.mark.parametrize(("dtype", "size"), [("bf16", 1), ("fp16", 1), ("fp16", 1e-3), ("fp32", 1)])
@pytest.mark.parametrize("way", WAYS)
def test_the_error_is_within_twice_that_of_masked_sdpa(way, dtype, size):
    call = Call(
        1500, WAYS[way][1].replace("--block 128", "--block 32" if dtype == "fp32" else "--block 128"), dtype, "local"
    )
    call.grad *= size
    with call.taking(WAYS[way][0]):
        ours = call.ours()
    theirs, exact = (
        with_gradients(call.dense, [x if x is None else x.to(each) for x in call.factors], [call.grad])
        for each in (call.grad.dtype, torch.float64)
    )
    ratios = [error(a, wanted) / error(b, wanted) for a, b, wanted in zip(ours, theirs, exact, strict=True)]
    assert max(ratios) <= 2


@pytest.mark.parametrize("way", WAYS)
def test_100_runs_have_the_same_bits(way):
    call = Call(5000, WAYS[way][1], kind="local")
    with call.taking(WAYS[way][0]):
        first = call.ours()
        assert all(all(map(torch.equal, call.ours(), first)) for _ in range(100))


@pytest.mark.alone
@pytest.mark.parametrize(
    ("tokens", "flags", "most"),
    [(32768, LATENT, 4100e6), (131072, LATENT, 12e9), (131072, MINIMAX, 5e9), (32768, QWEN, 3e9), (65536, QWEN, 2e9)],
    ids=str,
)
def test_a_long_sequence_in_which_every_query_chooses_key_0(tokens, flags, most):
    """The longest has over 2**32 elements of queries. Only a few queries get a gradient, which the oracle can take."""
    call, rows = Call(tokens, flags, kind="local"), tensor([0, 2047, 2048, *range(4099, tokens, tokens // 5 + 1), -1])
    query, *tables = call.factors
    call.grad[torch.ones(tokens, dtype=torch.bool, device=DEVICE).index_fill(0, rows % tokens, False)] = 0
    (output, of_query, *of_tables), peak = with_peak(call.ours)
    assert peak - output.nbytes < most
    options = call.options | {"lengths": call.options["lengths"][rows]}
    doubles = [x if x is None else x.double() for x in (query[rows], *tables)]
    if tables[1] is None:  # the oracle would repeat the keys for each head
        doubles[0], options["lengths"] = doubles[0].flatten(0, 1)[:, None], options["lengths"].repeat_interleave(64)
    indices = call.indices[rows].repeat_interleave(len(doubles[0]) // len(rows), 0)
    grads = [call.grad[rows].view(*doubles[0].shape[:-1], -1)]
    expected = with_gradients(lambda *x: oracle(*x, indices, **options)[:1], doubles, grads)
    for result, wanted in zip((output[rows], of_query[rows], *of_tables), expected, strict=True):
        assert_near(result, wanted.view(result.shape), torch.bfloat16)


@pytest.mark.alone
@pytest.mark.parametrize("flags", [LATENT, MINIMAX, "32x128 --k 512 --kv-heads 2"])
def test_real_choices_take_no_longer_than_random_ones(flags):
    calls = [Call(16384, flags, kind=kind).ours for kind in ("randn", "shared", "local")]
    random, *others = wall_microseconds(calls, rounds=3, repeats=2)
    assert max(others) < 1.1 * random


def test_one_query_against_a_cache_of_more_than_2_to_the_31_elements():
    (query, near, _), n = factors(1, 300, 64, 1, 576, dtype=torch.bfloat16), 2**22
    key, indices = near.new_full((n, 1, 576), torch.nan), causal(300)[None] * (n // 300)
    key[indices[0]], grads = near, [torch.randn_like(query[..., :512])]
    far, compact = (
        with_gradients(lambda q, k, i=i: [sparse_attention(q, k, None, i, value_dim=512)], (query, x), grads)
        for x, i in ((key, indices), (near, causal(300)[None] - 1))
    )
    assert all(map(torch.equal, (*far[:2], far[2][indices[0]]), compact))
    assert far[2].count_nonzero() == compact[2].count_nonzero()


@pytest.mark.alone
@pytest.mark.parametrize(
    ("choose", "d"), [(heuristic.choose_masked, 64), (heuristic.choose_masked, 128), (heuristic.choose_blocks, 128)]
)
def test_batches_of_more_than_2_to_the_31_elements(choose, d):
    """All sequences are the same, so the last must give what the first does."""
    flags = f"{2048 // d}x{d} --k 2 --block 64 --kv-heads {2048 // d}"
    call = Call("1x256", flags)
    with call.taking(choose):
        alone = call.ours()
        *call.factors, call.grad = (x.repeat(4100, 1, 1, 1) for x in (*call.factors, call.grad))
        call.indices = call.indices.expand(4100, -1, -1)
        assert call.grad.numel() > 2**31
        assert all(torch.equal(x[-1:], wanted) for x, wanted in zip(call.ours(), alone, strict=True))


@pytest.mark.parametrize("choose", [heuristic.choose_gather, heuristic.choose_masked, heuristic.choose_blocks])
def test_more_batches_than_a_grid_axis_takes(choose):
    call = Call("70000x3", "2x16 --k 2 --block 2")
    with call.taking(choose):
        check(*call.factors, call.indices, **call.options)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "d", "dtype", "block"),
    [
        (64, 1, 576, torch.float16, 1),
        (96, 1, 512, torch.bfloat16, 1),
        (12, 2, 576, torch.bfloat16, 16),
        (160, 1, 576, torch.bfloat16, 1),
    ],
    ids=str,
)
def test_latent_attention_with_every_option_in_gluon_and_in_its_twin(heads, kv_heads, d, dtype, block):
    """Both are compared with the oracle, and then with each other."""
    query, key, _ = factors(9, 700, heads, kv_heads, d, dtype=dtype, leading=(2,))
    query, indices = (
        query.transpose(1, 2).contiguous().transpose(1, 2),
        random_indices(2, 9, kv_heads, 500 // block, blocks=700 // block),
    )
    options = {
        "lengths": tensor([0, 1, 64, 65, 130, 200, 400, 700, 700]),
        "key_mask": causal(700) % 9 > 0,
        "block": block,
    }
    options |= {"value_dim": 512, "sinks": torch.randn(heads, device=DEVICE)}
    results = []
    for config in (None, {"algorithm": "gather", "heads": 16, "slots": 32, "stages": 3, "warps": 4}):
        torch.manual_seed(0)
        with both_passes(config):
            results.append(check(query, key, None, indices, **options))
    for ours, twin in zip(*results, strict=True):
        assert_near(ours, twin.double(), dtype)
