"""A Qwen3-MoE language model from transformers, on the bytes of Python's own documentation."""

from pydoc_data.topics import topics

import torch
from loop import Task
from torch import Tensor
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import triton_ops

MORE_VERSIONS = {"torch with our experts": {"uses_ops": False, "uses_experts": True}}


class FusedRouter(Qwen3MoeTopKRouter):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = torch.nn.functional.linear(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        wanted = {"normalize": self.norm_topk_prob, "return_scores": True, "return_counts": True}
        weights, experts, scores, counts = triton_ops.moe_route(logits, self.top_k, **wanted)
        self.loads.append((counts, scores.mean(0)))
        return logits, weights, experts


def balancing_loss(loads: list[tuple[Tensor, Tensor]], k: int) -> Tensor:
    """The library's own routes every token again, and waits for the GPU in each layer."""
    counts, scores = (torch.stack(each) for each in zip(*loads, strict=True))
    loads.clear()
    return (counts.sum(0) * scores.mean(0)).sum() * (k * counts.shape[1]) / counts.sum()


def build(uses_ops: bool, tiny: bool, uses_experts: bool = False) -> Task:
    if uses_experts := uses_experts or uses_ops:
        triton_ops.register_with_transformers()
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
        output_router_logits=not uses_ops,  # for the library's balancing loss
        use_cache=False,
        experts_implementation="triton_ops" if uses_experts else None,
    )
    model, loads = Qwen3MoeForCausalLM(config), []
    for layer in model.model.layers:
        if not tiny:
            layer.mlp.experts.bfloat16()  # autocast does not reach the library's grouped matmul
        if uses_ops:
            layer.mlp.gate.__class__, layer.mlp.gate.loads = FusedRouter, loads
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, length, 1)

    def next_batch() -> Tensor:
        return windows[torch.randint(len(windows), (sequences,), device=text.device)]

    def loss_of(tokens: Tensor) -> Tensor:
        loss = model(tokens, labels=tokens).loss
        return loss + config.router_aux_loss_coef * balancing_loss(loads, k) if uses_ops else loss

    return Task(model, next_batch, loss_of, learning_rate=5e-4)
