"""Top-k distillation over Qwen's 151936 tokens. The teacher is a frozen random network, the tokens are Zipfian."""

import torch
from loop import Task
from torch import Tensor, nn

import triton_ops


def _network(vocabulary: int, width: int) -> nn.Sequential:
    hidden = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.LayerNorm(width)]
    return nn.Sequential(nn.Embedding(vocabulary, width), *hidden, nn.Linear(width, vocabulary, bias=False))


def build(uses_ops: bool, tiny: bool) -> Task:
    vocabulary, width, k, tokens = (200, 8, 4, 8) if tiny else (151936, 512, 64, 4096)
    teacher, student = _network(vocabulary, 2 * width).requires_grad_(False), _network(vocabulary, width)
    teacher[-1].weight *= 8  # so that its top k hold most of the probability, as a trained model's do
    frequencies = 1 / torch.arange(1, vocabulary + 1)

    def loss_of(batch: Tensor) -> Tensor:
        if uses_ops:
            target, indices = triton_ops.topk_log_softmax(teacher(batch), k)
            log_probs = triton_ops.gather_log_softmax(student(batch), indices)
        else:
            target, indices = teacher(batch).log_softmax(-1, dtype=torch.float32).topk(k)
            log_probs = student(batch).log_softmax(-1, dtype=torch.float32).gather(-1, indices)
        return -(target.exp() * log_probs).sum(-1).mean()

    return Task(student, lambda: frequencies.multinomial(tokens, replacement=True), loss_of, learning_rate=1e-3)
