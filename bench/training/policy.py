"""GRPO's update over Qwen's 151936 tokens, with a penalty for leaving a frozen reference and a bonus for entropy.

Sampling is no part of the update, so the sequences are Zipfian. A sequence's reward is its share of even tokens.
"""

import copy

import torch
from language import QWEN_VOCABULARY, Model, zipfian_tokens
from loop import Task
from torch import Tensor

import triton_ops

MORE_VERSIONS = {"no logits": {"uses_ops": True, "drops_logits": True}}
_IGNORED, _TEMPERATURE, _PENALTY, _BONUS = -100, 0.7, 0.01, 0.1


def build(uses_ops: bool, tiny: bool, drops_logits: bool = False) -> Task:
    vocabulary, width, groups, samples, length = (200, 8, 1, 3, 4) if tiny else (QWEN_VOCABULARY, 512, 8, 8, 128)
    policy = Model(vocabulary, width)
    reference = copy.deepcopy(policy).requires_grad_(False)
    is_prompt = torch.arange(length) < length // 4

    def scored(model: Model, tokens: Tensor, labels: Tensor, with_entropy: bool) -> tuple[Tensor, ...]:
        """The labels' log-probabilities first, and then any entropy."""
        if not uses_ops:
            every = (model(tokens).float() / _TEMPERATURE).log_softmax(-1)
            chosen = every.gather(-1, labels.clamp(min=0)[..., None])[..., 0].masked_fill(labels == _IGNORED, 0)
            return (chosen, -(every.exp() * every).sum(-1)) if with_entropy else (chosen,)
        options = {"temperature": _TEMPERATURE, "ignore_index": _IGNORED, "return_stats": with_entropy}
        if drops_logits:
            results = triton_ops.linear_gather_log_softmax(model.body(tokens), model.head.weight, labels, **options)
        else:
            results = triton_ops.gather_log_softmax(model(tokens), labels, **options)
        return results[:2] if with_entropy else (results,)

    def loss_of(batch: Tensor) -> Tensor:
        tokens, labels = batch[..., :-1], batch[..., 1:].masked_fill(is_prompt, _IGNORED)
        rewards = ((labels % 2 == 0) & ~is_prompt).float().mean(-1, keepdim=True)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        (of_reference,) = scored(reference, tokens, labels, with_entropy=False)
        log_probs, entropy = scored(policy, tokens, labels, with_entropy=True)
        # With one update for each batch, the ratio is 1 and is never clipped.
        ratio, gap = (log_probs - log_probs.detach()).exp(), of_reference - log_probs
        losses = -ratio * advantages + _PENALTY * (gap.exp() - gap - 1) - _BONUS * entropy
        return losses[..., length // 4 :].mean()

    return Task(policy, zipfian_tokens(vocabulary, groups, samples, length + 1), loss_of, learning_rate=1e-4)
