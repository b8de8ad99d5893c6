"""A row's log-probabilities depend on its logits and on nothing else."""

import pytest
import torch

from tests.ops.head.support import labels_for, unfused
from tests.ops.support import config_of, pinned
from tests.ops.topk.support import ALGORITHMS
from tests.support import DEVICE, assert_same_bits
from triton_ops import gather_log_softmax, topk_log_softmax

STREAMS = [
    None,
    config_of("stream", rows=1, block=256, blocks=64, warps=1),
    config_of("stream", rows=2, block=8192, blocks=1, warps=8),
]
SELECTIONS = {
    61: [ALGORITHMS["tile"].config, config_of("tile", rows=8, span=64, warps=2), config_of("block", warps=1)],
    2043: [config_of("block", warps=8), ALGORITHMS["prune-split"].config, ALGORITHMS["radix"].config],
    4096: [config_of("block", warps=4), ALGORITHMS["nested"].config],
    8189: [
        config_of("block", warps=16),
        config_of("prune", chunk=64, group=128, headroom=1, warps=4, split=True),
        config_of("nested", chunk=32, group=128),
    ],
}


def one_row(n, dtype):
    """Many of its terms are near the last bit of their sum."""
    return (torch.randn(n) * 4).to(DEVICE, dtype)


def among_others(row, count):
    """Each copy has another alignment, and NaN lies between them."""
    memory = row.new_full((count, len(row) + 1 + len(row) % 2), torch.nan)
    return memory[:, : len(row)].copy_(row)


def assert_each_row_is(actual, expected):
    for rows, row in zip(actual, expected, strict=True):
        assert_same_bits(rows, row.expand(rows.shape))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("n", SELECTIONS)
def test_any_config_alignment_layout_and_op(n, dtype):
    row, options = one_row(n, dtype), {"temperature": 0.7, "softcap": 20 if dtype == torch.float32 else None}
    indices = row.sort(descending=True, stable=True).indices[:3]
    expected = gather_log_softmax(row, indices, return_stats=True, **options)
    batch, across = among_others(row, 16 // dtype.itemsize), row[:, None].repeat(1, 2).T
    for config in STREAMS:
        with pinned("gather_log_softmax", config):
            for logits in (batch, across):
                actual = gather_log_softmax(logits, indices.expand(len(logits), 3), return_stats=True, **options)
                assert_each_row_is(actual, expected)
    for config in SELECTIONS[n]:
        with pinned("topk_log_softmax", config):
            assert_each_row_is(topk_log_softmax(batch[-3:], 3, **options), (expected.log_probs, indices))


def test_other_indices_options_and_dtypes_change_nothing():
    row = one_row(4500, torch.bfloat16)
    indices, temperature = labels_for(row, 200), torch.tensor(0.7, device=DEVICE)
    expected = gather_log_softmax(row, indices, temperature=0.7)[0]
    assert_same_bits(gather_log_softmax(row, indices[0], temperature=temperature, ignore_index=-1), expected)
    assert_same_bits(gather_log_softmax(row.float(), indices[0], temperature=0.7, return_stats=True)[0], expected)


def test_a_long_tail_of_tiny_probabilities_counts_in_full():
    logits = torch.full((30000,), -20.0, device=DEVICE).index_fill_(0, torch.tensor(77, device=DEVICE), 0)
    label = torch.tensor(77, device=DEVICE)
    ours, exact = (
        gather_log_softmax(logits, label, return_stats=True),
        unfused(logits.double(), label, return_stats=True),
    )
    torch.testing.assert_close(torch.stack(ours).double(), torch.stack(exact), rtol=0, atol=2e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1001, 32000, 50257, 151936])
def test_a_row_alone_and_in_large_batches(n):
    row = one_row(n, torch.bfloat16)
    expected = topk_log_softmax(row, 20)
    stats = gather_log_softmax(row, expected[1], return_stats=True)
    assert_same_bits(stats.log_probs, expected[0])
    for count in (3, 512, 4096):
        logits = row.repeat(count, 1)
        assert_each_row_is(topk_log_softmax(logits, 20), expected)
        assert_each_row_is(gather_log_softmax(logits, expected[1].expand(count, 20), return_stats=True), stats)
