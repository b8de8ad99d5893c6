"""A Qwen3-MoE language model from transformers, on the bytes of Python's own documentation."""

from pydoc_data.topics import topics

import torch
from loop import Task
from torch import Tensor
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import triton_ops


class FusedRouter(Qwen3MoeTopKRouter):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = torch.nn.functional.linear(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        weights, experts, _, _ = triton_ops.moe_route(logits, self.top_k, normalize=self.norm_topk_prob)
        return logits, weights.to(logits.dtype), experts


def build(uses_ops: bool, tiny: bool) -> Task:
    width, layers, experts, k, sequences, length = (16, 1, 8, 2, 2, 8) if tiny else (512, 4, 128, 8, 16, 1024)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 64, 2),
        num_key_value_heads=2,
        num_experts=experts,
        num_experts_per_tok=k,
        moe_intermediate_size=width // 4,
        norm_topk_prob=True,
        output_router_logits=True,  # for the balancing loss
        use_cache=False,
    )
    model = Qwen3MoeForCausalLM(config)
    for layer in model.model.layers:
        if not tiny:
            layer.mlp.experts.bfloat16()  # autocast does not reach the library's grouped matmul
        if uses_ops:
            layer.mlp.gate.__class__ = FusedRouter
    if uses_ops:
        triton_ops.register_with_transformers()
        model.set_experts_implementation("triton_ops")
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, length, 1)

    def next_batch() -> Tensor:
        return windows[torch.randint(len(windows), (sequences,), device=text.device)]

    return Task(model, next_batch, lambda tokens: model(tokens, labels=tokens).loss, learning_rate=5e-4)
