"""A top-k sparse autoencoder, on synthetic activations that are each the sum of a few hidden features."""

import torch
from loop import Task
from torch import Tensor

import triton_ops


def build(uses_ops: bool, tiny: bool) -> Task:
    width, latents, k, rows = (8, 64, 4, 16) if tiny else (768, 32768, 32, 4096)
    features = torch.nn.functional.normalize(torch.randn(latents // 4, width))
    encoder, decoder = torch.nn.Linear(width, latents), torch.nn.Linear(latents, width)
    decoder.weight.data.copy_(encoder.weight.T)

    def next_batch() -> Tensor:
        present = torch.randint(len(features), (rows, k // 2), device=features.device)
        return (features[present] * torch.rand(*present.shape, 1, device=features.device)).sum(1)

    def loss_of(x: Tensor) -> Tensor:
        scores = encoder(x)
        if uses_ops:
            code = triton_ops.topk_mask(scores, k)
        else:
            values, indices = scores.topk(k, sorted=False)
            code = torch.zeros_like(scores).scatter_(-1, indices, values)
        return (decoder(code) - x).square().sum() / x.square().sum()

    return Task(torch.nn.ModuleList([encoder, decoder]), next_batch, loss_of, learning_rate=1e-3)
