"""`indexer_topk` makes the choices of the indexers of transformers, from the queries and keys that they multiply."""

import importlib

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support import DEVICE
from triton_ops import indexer_topk

transformers = pytest.importorskip("transformers", minversion="5.27")

TOKENS, HIDDEN, RANK, HEADS, WIDTH, ROTARY = 22, 16, 8, 16, 16, 8
SIZES = {"hidden_size": HIDDEN, "q_lora_rank": RANK, "index_n_heads": HEADS, "index_head_dim": WIDTH, "index_topk": 3}
# One sequence is whole, one is padded on the left, and one has holes.
IS_TOKEN = torch.tensor([[1] * TOKENS, [0] * 5 + [1] * (TOKENS - 5), [1, 1, 0] * 7 + [0]], device=DEVICE).bool()
COUNTS = torch.nn.functional.pad(IS_TOKEN.cumsum(-1), (1, 0))  # their form of a mask
SEEN = COUNTS[:, 1:] * IS_TOKEN  # the tokens that each query sees


class Factors(TorchFunctionMode):
    """Keeps those of the first call of `torch.matmul`."""

    query = key = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and self.query is None:
            self.query, self.key = args[0], args[1].mT
        return function(*args, **kwargs or {})


def randn(*shape):
    return torch.randn(len(IS_TOKEN), TOKENS, *shape, device=DEVICE)


def indexer_of(model, name, config):
    module = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)(config, 0)
    for parameter in module.to(DEVICE).requires_grad_(False).parameters():
        parameter.normal_(std=0.5)
    return module


def run(module, *arguments):
    with Factors() as factors:
        return module(*arguments), factors.query, factors.key


def as_sets(indices):
    return [set(row) - {-1} for row in indices.flatten(0, -2).tolist()]


def positions_of(ranks):
    """These models keep their keys without the padding."""
    positions = (~IS_TOKEN).sort(stable=True).indices[:, None].expand(-1, TOKENS, -1)
    return positions.gather(-1, ranks.long().clamp(0, TOKENS - 1)).where(ranks >= 0, -1)


@pytest.mark.parametrize(("model", "name"), [("deepseek_v32", "DeepseekV32"), ("glm_moe_dsa", "GlmMoeDsa")])
def test_single_keys(model, name):
    config = getattr(transformers, f"{name}Config")(**SIZES, qk_rope_head_dim=ROTARY)
    module, hidden = indexer_of(model, f"{name}Indexer", config), randn(HIDDEN)
    theirs, query, key = run(module, hidden, randn(RANK), (randn(ROTARY), randn(ROTARY)), COUNTS)
    _, ranks = indexer_topk(query, key[:, 0], module.weights_proj(hidden), 3, lengths=SEEN)
    assert as_sets(positions_of(ranks)) == as_sets(theirs)


def test_deepseek_v4_chooses_among_compressed_keys():
    config = transformers.DeepseekV4Config(**SIZES, head_dim=64)
    module, hidden = indexer_of("deepseek_v4", "DeepseekV4Indexer", config), randn(HIDDEN)
    theirs, query, key = run(module, hidden, randn(RANK), (COUNTS[:, 1:] - 1).clamp(min=0), COUNTS)
    _, groups = indexer_topk(query, key[:, 0], module.scorer.weights_proj(hidden), 3, lengths=SEEN // 4)
    assert as_sets(groups) == as_sets(theirs)


def test_qwen4_chooses_pooled_groups_and_appends_the_tail():
    sizes = {"hidden_size": HIDDEN, "indexer_n_heads": HEADS, "indexer_head_dim": WIDTH, "indexer_budget": 8}
    module = indexer_of("qwen4", "Qwen4TextQSAIndexer", transformers.Qwen4TextConfig(**sizes, head_dim=WIDTH))
    theirs, query, key = run(module, randn(HIDDEN), (randn(ROTARY), randn(ROTARY)), COUNTS)
    _, groups = indexer_topk(query, key[:, 0], None, 2, lengths=SEEN // 4)
    groups = torch.cat([groups, (SEEN // 4)[..., None]], -1)
    ranks = (groups[..., None] * 4 + torch.arange(4, device=DEVICE)).flatten(-2)
    assert as_sets(positions_of(ranks.where(ranks < SEEN[..., None], -1))) == as_sets(theirs)


def test_minimax_m3_chooses_blocks_for_each_head_beside_its_forced_ones():
    sizes = {"index_n_heads": 2, "index_head_dim": WIDTH, "index_block_size": 3, "index_topk_blocks": 4}
    config = transformers.MiniMaxM3VLTextConfig(hidden_size=HIDDEN, index_local_blocks=2, **sizes)
    module = indexer_of("minimax_m3_vl", "MiniMaxM3VLIndexer", config)
    (theirs, _), query, key = run(module, randn(HIDDEN), (randn(ROTARY), randn(ROTARY)), COUNTS)
    own = torch.arange(TOKENS, device=DEVICE) // 3
    options = {"lengths": (own - 1) * 3, "key_mask": IS_TOKEN[:, None], "relu": False, "block": 3}
    _, blocks = indexer_topk(query[..., None, :], key, None, 2, **options)
    chosen = torch.cat([blocks, torch.stack([own - 1, own], -1).expand(3, 2, -1, -1)], -1)
    # A forced block with no visible key takes none of their budget, so only rows with both are alike.
    has_both = (COUNTS[:, own * 3] > COUNTS[:, (own - 1).clamp(min=0) * 3]) & (COUNTS[:, 1:] > COUNTS[:, own * 3])
    has_both = has_both[:, None].expand(-1, 2, -1)
    assert has_both.sum() > 90
    assert as_sets(chosen[has_both]) == as_sets(theirs[has_both])
