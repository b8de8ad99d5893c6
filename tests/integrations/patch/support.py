"""Tiny models of transformers, and a way to compare a patched one with its original."""

import copy
import dataclasses

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import triton_ops
from tests.support import DEVICE

CLASSES = 50
needs_known_attention = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27), reason="needs transformers 5.27"
)
# A tiny value for each field of a config that has one of these names.
_SIZES = {
    32: "hidden_size d_model n_embd emb_dim hidden_dim embedding_size embed_dim word_embed_proj_dim out_hidden_size",
    24: "intermediate_size ffn_dim ffn_hidden_size n_inner dff decoder_ffn_dim encoder_ffn_dim dense_intermediate_size "
    "intermediate_size_mlp mlp_intermediate_size",
    16: "head_dim v_head_dim q_lora_rank kv_lora_rank index_head_dim indexer_head_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size linear_key_head_dim kv_channels "
    "linear_value_head_dim linear_head_dim global_head_dim swa_head_dim swa_v_head_dim swa_q_lora_rank "
    "swa_kv_lora_rank o_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads "
    "indexer_n_heads indexer_budget index_topk rotary_dim hidden_size_per_layer_input swa_qk_rope_head_dim "
    "swa_qk_nope_head_dim",
    5: "sliding_window",
    4: "index_topk_blocks num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    3: "index_block_size",
    2: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts n_group o_groups "
    "linear_num_key_heads linear_num_value_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads",
    1: "topk_group first_k_dense_replace depth",
    CLASSES: "vocab_size vocab_size_per_layer_input",
    0.2: "initializer_range",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}


_INDEXED = ["indexed_attention"] * 2
_QWEN4 = {"layer_types": _INDEXED, "indexer_kv_heads": 1, "indexer_compress_ratio": 4}
_QWEN4 |= {name: _TINY[name] for name in ("indexer_n_heads", "indexer_head_dim", "indexer_budget")}
_SHARED = {"indexer_types": ["full", "shared", "full"], "num_hidden_layers": 3}
_V4_LAYERS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
# What some models need besides, to be valid or to have the layers that matter here.
_CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v32": {"num_hidden_layers": 2},
    "deepseek_v4": {
        "layer_types": _V4_LAYERS,
        "compress_rates": dict(zip(_V4_LAYERS[1:], (6, 2), strict=True)),
        "index_topk": 3,
    },
    "dots3_note_text": {"layer_types": [*_INDEXED, "sliding_attention"], "sliding_window": 5},
    "glm5_next": {"layer_types": _INDEXED, "index_kpool": 2, "qk_rope_head_dim": 0},
    "glm_moe_dsa": _SHARED,
    "hy_v4_vl": {"qk_rope_head_dim": 64, "index_head_dim": 64},
    "kolibri1_1": {"index_num_heads": 1, "index_topk": 2048, "layer_types": _INDEXED},
    "lfm2_moe": {"layer_types": ["full_attention"] * 2, "num_dense_layers": 1},
    "minimax_m3_vl": {"layer_types": [*_INDEXED, "full_attention"], "index_n_heads": 2, "index_local_blocks": 2},
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), _QWEN4),
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}
_CHANGES["dots3_note_text"] |= {name: size for name, size in _TINY.items() if name.startswith("swa_")}


def tiny_config(config_class, **changes):
    values = {
        each.name: vars(default).get(each.name) for default in [config_class()] for each in dataclasses.fields(default)
    }
    given = {name: _TINY[name] for name in values.keys() & _TINY.keys() if isinstance(values[name], (int, float))}
    given |= {name: 0.0 for name, x in values.items() if "drop" in name and isinstance(x, float)}
    given |= {name: 0 for name in values if name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    for name in values.keys() & config_class.sub_configs.keys():
        if values[name] is not None:
            given[name] = tiny_config(type(values[name]), **changes if name == "text_config" else {})
    if "layer_types" in changes:
        changes["num_hidden_layers"] = len(changes["layer_types"])
    return config_class(**given | ({} if "text_config" in given else copy.deepcopy(changes)))


def tiny_model(kind, device=DEVICE, **changes):
    """Every parameter is random, and so is a router's bias."""
    auto = AutoModelForCausalLM if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText
    with torch.device("meta" if device == "meta" else "cpu"):
        model = auto.from_config(
            tiny_config(CONFIG_MAPPING[kind], **_CHANGES.get(kind, {}) | changes), dtype=torch.float32
        )
    with torch.no_grad():
        for name, x in model.state_dict().items():
            if x.is_floating_point() and (name.endswith(("bias", "sinks", "weight")) and not x.is_meta and not x.any()):
                x.normal_(std=0.2)
    return model.to(device).train()


def tiny_glm():
    """It has every part. With many heads in its indexers, no two keys tie at a score of 0."""
    return tiny_model("glm_moe_dsa", index_n_heads=32, mlp_layer_types=["dense", "sparse", "sparse"])


def with_patched_copy(model, *parts):
    ours = copy.deepcopy(model)
    return model, ours, triton_ops.patch(ours, *parts)


def random_tokens(*shape):
    return torch.randint(3, CLASSES, shape).to(DEVICE)


def loss_and_gradients(model, **inputs):
    torch.manual_seed(1)
    model.zero_grad()
    (loss := model(**inputs).loss).backward()
    return loss, {name: x.grad for name, x in model.named_parameters() if x.grad is not None and x.grad.any()}


def assert_alike(actual, expected, tolerance=2e-4):
    """Compares losses, and each gradient by its norm. One that is all rounding error is held against the largest."""
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance / 10, atol=0)
    floor = max(x.norm() for x in expected[1].values()) * 1e-3
    for name in actual[1].keys() | expected[1].keys():
        ours, theirs = (each[1].get(name, torch.zeros((), device=DEVICE)) for each in (actual, expected))
        assert (ours - theirs).norm() <= tolerance * max(theirs.norm(), floor), name


def ops_run(tmp_path, step):
    """Returns its result, and the names of our ops that it ran."""
    (path := tmp_path / "calls.txt").unlink(missing_ok=True)
    with triton_ops.record_shapes(path):
        result = step()
    return result, {line.split()[0] for line in path.read_text().splitlines()[1:]}
