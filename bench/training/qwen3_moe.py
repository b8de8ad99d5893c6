"""Six of the 48 layers of Qwen3-30B-A3B, trained as `qwen3` is. Its experts and its head are changed."""

from language import QWEN_VOCABULARY
from loop import Task
from qwen3 import STEPS, TAKES_TURNS, language_model

import triton_ops

__all__ = ["STEPS", "TAKES_TURNS", "build"]

_SIZES = {
    "vocab_size": QWEN_VOCABULARY,
    "hidden_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "norm_topk_prob": True,
}


def build(uses_ops: bool, tiny: bool) -> Task:
    if uses_ops:
        triton_ops.register_with_transformers()
    experts, k, inner = (4, 2, 8) if tiny else (128, 8, 768)
    sizes = _SIZES | {"num_experts": experts, "num_experts_per_tok": k, "moe_intermediate_size": inner}
    sizes["experts_implementation"] = "triton_ops" if uses_ops else "grouped_mm"
    return language_model("qwen3_moe", sizes, (2, 4096), uses_ops, tiny)
