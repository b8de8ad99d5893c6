"""The few lines that a training script changes, each after the torch lines that it replaces. Needs no GPU."""

import torch
from torch.testing import assert_close

import triton_ops

device = "cuda" if torch.cuda.is_available() else "cpu"
logits, teacher = torch.randn(8, 128, device=device), torch.randn(8, 128, device=device)

# Any script: one line at the top, or none with `triton-ops run script.py`.
before = logits.topk(8)
with triton_ops.enable():
    after = logits.topk(8)
assert_close(after, before)

# An MoE router.
weights, experts = logits.softmax(-1, dtype=torch.float32).topk(8)
before = weights / weights.sum(-1, keepdim=True), experts

after = triton_ops.moe_route(logits, 8)[:2]
assert_close(after, before)

# A sparse autoencoder's code.
values, indices = logits.topk(8)
before = torch.zeros_like(logits).scatter(-1, indices, values)

after = triton_ops.topk_mask(logits, 8)
assert_close(after, before)

# Top-k distillation.
target, indices = teacher.log_softmax(-1, dtype=torch.float32).topk(8)
before = target, logits.log_softmax(-1, dtype=torch.float32).gather(-1, indices)

target, indices = triton_ops.topk_log_softmax(teacher, 8)
after = target, triton_ops.gather_log_softmax(logits, indices)
assert_close(after, before)

print("Each pair gave the same.")
