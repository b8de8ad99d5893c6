"""Sparse autoencoders, on synthetic activations that are each the sum of a few hidden features."""

from dataclasses import dataclass, replace

import torch
from loop import Task
from torch import Tensor

import triton_ops


@dataclass(frozen=True)
class Autoencoder:
    sizes: tuple[int, int, int, int]  # the width, the latents, k and the rows
    is_batch_topk: bool = False
    is_skewed: bool = False  # four rows are then so large that they start out with a fifth of a batch's winners

    def build(self, uses_ops: bool, tiny: bool) -> Task:
        width, latents, k, rows = (8, 64, 4, 16) if tiny else self.sizes
        features = torch.nn.functional.normalize(torch.randn(latents // 4, width))
        encoder = torch.nn.Linear(width, latents)
        decoder, offset = torch.nn.Parameter(encoder.weight.detach().clone()), torch.nn.Parameter(torch.zeros(width))

        def next_batch() -> Tensor:
            present = torch.randint(len(features), (rows, k // 2), device=features.device)
            x = (features[present] * torch.rand(*present.shape, 1, device=features.device)).sum(1)
            x[:4] *= 4.5 if self.is_skewed else 1
            return x

        def by_torch(x: Tensor) -> Tensor:
            scores = encoder(x).flatten() if self.is_batch_topk else encoder(x)
            values, indices = scores.topk(k * rows if self.is_batch_topk else k, sorted=False)
            return torch.zeros_like(scores).scatter_(-1, indices, values).view(rows, latents) @ decoder

        def by_ops(x: Tensor) -> Tensor:
            if self.is_batch_topk:
                values, indices, offsets = triton_ops.linear_batch_topk(x, encoder.weight, k, bias=encoder.bias)
                return triton_ops.sparse_matmul(values, indices, decoder, offsets=offsets)
            values, indices = triton_ops.linear_topk(x, encoder.weight, k, bias=encoder.bias, sorted=False)
            return triton_ops.sparse_matmul(values, indices, decoder)

        def loss_of(x: Tensor) -> Tensor:
            return ((by_ops if uses_ops else by_torch)(x) + offset - x).square().sum() / x.square().sum()

        parameters = torch.nn.ParameterList([*encoder.parameters(), decoder, offset])
        return Task(parameters, next_batch, loss_of, learning_rate=1e-3)


_BY_ROW = {"sae": Autoencoder((768, 32768, 32, 4096)), "sae_large": Autoencoder((2048, 131072, 64, 8192))}
AUTOENCODERS = _BY_ROW | {
    name + suffix: replace(each, is_batch_topk=True, is_skewed=suffix == "_skewed")
    for name, each in _BY_ROW.items()
    for suffix in ("_batch", "_skewed")
}
