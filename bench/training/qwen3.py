"""Qwen3-0.6B from transformers, with random weights in bfloat16, on Zipfian tokens. Only its head is changed."""

from collections.abc import Callable
from typing import Any

import torch
from language import QWEN_VOCABULARY, zipfian_tokens
from loop import Task
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import triton_ops

STEPS, TAKES_TURNS = 40, False
_TINY = {
    "vocab_size": 200,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
_SIZES = {
    "vocab_size": QWEN_VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def build(uses_ops: bool, tiny: bool) -> Task:
    return language_model("qwen3", _SIZES, (4, 2048), uses_ops, tiny)


def language_model(
    architecture: str, sizes: dict[str, Any], batch: tuple[int, int], uses_ops: bool, tiny: bool
) -> Task:
    config = AutoConfig.for_model(architecture, use_cache=False, **sizes | (_TINY if tiny else {}))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if tiny else torch.bfloat16)

    def head_loss(hidden: Tensor, tokens: Tensor) -> Tensor:
        if not uses_ops:
            return model.loss_function(model.lm_head(hidden), tokens, config.vocab_size)
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
        log_probs = triton_ops.linear_gather_log_softmax(hidden, model.lm_head.weight, labels, ignore_index=-100)
        return -log_probs.sum() / tokens[:, 1:].numel()

    def with_head(head: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda tokens: head(model.model(tokens).last_hidden_state, tokens)

    def compiled(backend: str) -> Callable[[Tensor], Tensor]:
        """Each layer on its own, as is usual for a deep model, and the head with its loss."""
        for layer in model.model.layers:
            layer.compile(backend=backend)
        return with_head(torch.compile(head_loss, backend=backend))

    next_batch = zipfian_tokens(config.vocab_size, *((2, 4) if tiny else batch))
    return Task(model, next_batch, with_head(head_loss), learning_rate=1e-4, compiled=compiled, uses_autocast=False)
