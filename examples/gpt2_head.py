"""A GRPO step and a distillation step on GPT-2 with no logits in memory, each checked against the unfused lines.

pip install transformers
python examples/gpt2_head.py    # on the GPU, if there is one
"""

import argparse
import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import linear_gather_log_softmax, linear_topk_log_softmax

IGNORED, TEMPERATURE, CLIP, ENTROPY_BONUS, K = -100, 0.8, 0.2, 0.01, 32
PROMPT, SAMPLES, NEW_TOKENS = "The experiment was a success, because", 4, 24


def hidden_states(model: Any, tokens: Tensor) -> Tensor:
    return model.transformer(tokens).last_hidden_state


def scored(model: Any, tokens: Tensor, labels: Tensor, is_fused: bool) -> tuple[Tensor, Tensor]:
    """Each label's log-probability, and the entropy at its place. GPT-2's head is tied to its embedding."""
    if is_fused:
        hidden, options = hidden_states(model, tokens), {"temperature": TEMPERATURE, "ignore_index": IGNORED}
        return linear_gather_log_softmax(hidden, model.lm_head.weight, labels, return_stats=True, **options)[:2]
    every = (model(tokens).logits.float() / TEMPERATURE).log_softmax(-1)
    chosen = every.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return chosen.masked_fill(labels == IGNORED, 0), -(every.exp() * every).sum(-1)


def grpo_loss(policy: Any, sampler: Any, tokens: Tensor, labels: Tensor, rewards: Tensor, is_fused: bool) -> Tensor:
    with torch.no_grad():
        when_sampled, _ = scored(sampler, tokens, labels, is_fused)
    log_probs, entropy = scored(policy, tokens, labels, is_fused)
    ratio, advantages = (log_probs - when_sampled).exp(), ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    gains = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -(gains + ENTROPY_BONUS * entropy)[labels != IGNORED].mean()


def distillation_loss(student: Any, teacher: Any, tokens: Tensor, is_fused: bool) -> Tensor:
    with torch.no_grad():
        if is_fused:
            target, indices = linear_topk_log_softmax(hidden_states(teacher, tokens), teacher.lm_head.weight, K)
        else:
            # `topk` would leave the order of ties open, and 16-bit logits have many.
            every, order = teacher(tokens).logits.float().log_softmax(-1).sort(descending=True, stable=True)
            target, indices = every[..., :K], order[..., :K]
    if is_fused:
        log_probs = linear_gather_log_softmax(hidden_states(student, tokens), student.lm_head.weight, indices)
    else:
        log_probs = student(tokens).logits.float().log_softmax(-1).gather(-1, indices)
    return -(target.exp() * log_probs).sum(-1).mean()


def compare(name: str, loss_of: Callable[..., Tensor], model: Any, in_bfloat16: bool) -> bool:
    """In bfloat16 neither version is exact, so both are measured against the unfused lines in float32."""

    def step(is_fused: bool, is_rounded: bool) -> tuple[Tensor, Tensor]:
        with torch.autocast(model.device.type, torch.bfloat16) if is_rounded else contextlib.nullcontext():
            loss = loss_of(is_fused=is_fused)
        return loss.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])

    def errors(is_fused: bool) -> Tensor:
        pairs = zip(step(is_fused, in_bfloat16), expected, strict=True)
        return torch.stack([(x - exact).norm() / exact.norm() for x, exact in pairs])

    expected = step(is_fused=False, is_rounded=False)
    ours, unfused = errors(is_fused=True), errors(is_fused=False)
    print(
        f"{name}: the loss is {expected[0]:.6f}. Its relative error is {ours[0]:.1e}, and the gradients' {ours[1]:.1e}."
    )
    if in_bfloat16:
        print(f"  Those of the unfused lines in bfloat16 are {unfused[0]:.1e} and {unfused[1]:.1e}.")
    return bool((ours <= 1.5 * unfused + 1e-3).all())


def run(model: Any, prompt: Tensor, new_tokens: int, in_bfloat16: bool = False) -> bool:
    """Whether both steps match. A sample's reward is its number of different tokens."""
    options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "pad_token_id": model.config.eos_token_id}
    prompts, lengths = prompt.expand(SAMPLES, -1), {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    samples = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options, **lengths)
    tokens, labels = samples[:, :-1], samples[:, 1:].clone()
    labels[:, : len(prompt) - 1] = IGNORED
    rewards = torch.tensor([float(len(each.unique())) for each in samples], device=samples.device)

    policy, student = copy.deepcopy(model), copy.deepcopy(model)
    for parameter in policy.parameters():  # as after a few updates, so that the ratios are not all 1
        parameter.data *= 1 + 0.02 * torch.randn_like(parameter)
    del student.transformer.h[len(student.transformer.h) // 2 :]
    steps = [
        ("GRPO", partial(grpo_loss, policy, model, tokens, labels, rewards), policy),
        ("Distillation", partial(distillation_loss, student, model, tokens), student),
    ]
    verdicts = [compare(*each, in_bfloat16) for each in steps]
    return all(verdicts)


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bfloat16", action="store_true", help="run the steps under autocast")
    arguments, name = parser.parse_args(), "openai-community/gpt2"
    torch.manual_seed(0)
    gpt2 = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
    ids = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids[0].to(gpt2.device)
    if not run(gpt2, ids, NEW_TOKENS, arguments.bfloat16):
        raise SystemExit("A step differs from the unfused lines.")
