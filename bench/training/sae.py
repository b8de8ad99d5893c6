"""A top-k sparse autoencoder, on synthetic activations that are each the sum of a few hidden features."""

import torch
from loop import Task
from torch import Tensor

import triton_ops


def build(uses_ops: bool, tiny: bool, sizes: tuple[int, int, int, int] = (768, 32768, 32, 4096)) -> Task:
    width, latents, k, rows = (8, 64, 4, 16) if tiny else sizes
    features = torch.nn.functional.normalize(torch.randn(latents // 4, width))
    encoder = torch.nn.Linear(width, latents)
    decoder, offset = torch.nn.Parameter(encoder.weight.detach().clone()), torch.nn.Parameter(torch.zeros(width))

    def next_batch() -> Tensor:
        present = torch.randint(len(features), (rows, k // 2), device=features.device)
        return (features[present] * torch.rand(*present.shape, 1, device=features.device)).sum(1)

    def loss_of(x: Tensor) -> Tensor:
        if uses_ops:
            values, indices = triton_ops.linear_topk(x, encoder.weight, k, bias=encoder.bias, sorted=False)
            decoded = triton_ops.sparse_matmul(values, indices, decoder)
        else:
            values, indices = (scores := encoder(x)).topk(k, sorted=False)
            decoded = torch.zeros_like(scores).scatter_(-1, indices, values) @ decoder
        return (decoded + offset - x).square().sum() / x.square().sum()

    return Task(
        torch.nn.ParameterList([*encoder.parameters(), decoder, offset]), next_batch, loss_of, learning_rate=1e-3
    )
