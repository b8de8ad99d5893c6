"""Top-k distillation over Qwen's 151936 tokens. The teacher is a frozen random network, the tokens are Zipfian."""

import torch
from language import QWEN_VOCABULARY, Model, zipfian_tokens
from loop import Task
from torch import Tensor

import triton_ops

MORE_VERSIONS = {"no logits": {"uses_ops": True, "drops_logits": True}}


def build(uses_ops: bool, tiny: bool, drops_logits: bool = False) -> Task:
    vocabulary, width, k, tokens = (200, 8, 4, 8) if tiny else (QWEN_VOCABULARY, 512, 64, 4096)
    teacher, student = Model(vocabulary, 2 * width).requires_grad_(False), Model(vocabulary, width)
    teacher.head.weight *= 8  # so that its top k hold most of the probability, as a trained model's do

    def loss_of(batch: Tensor) -> Tensor:
        if drops_logits:
            target, indices = triton_ops.linear_topk_log_softmax(teacher.body(batch), teacher.head.weight, k)
            log_probs = triton_ops.linear_gather_log_softmax(student.body(batch), student.head.weight, indices)
        elif uses_ops:
            target, indices = triton_ops.topk_log_softmax(teacher(batch), k)
            log_probs = triton_ops.gather_log_softmax(student(batch), indices)
        else:
            target, indices = teacher(batch).log_softmax(-1, dtype=torch.float32).topk(k)
            log_probs = student(batch).log_softmax(-1, dtype=torch.float32).gather(-1, indices)
        return -(target.exp() * log_probs).sum(-1).mean()

    return Task(student, zipfian_tokens(vocabulary, tokens), loss_of, learning_rate=1e-3)
