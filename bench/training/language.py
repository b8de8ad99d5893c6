"""The model that `distill` and `policy` train. It sees one token at a time, so its head is most of its work."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

QWEN_VOCABULARY = 151936


class Model(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        hidden = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.LayerNorm(width)]
        self.body = nn.Sequential(nn.Embedding(vocabulary, width), *hidden)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(tokens))


def zipfian_tokens(vocabulary: int, *shape: int) -> Callable[[], Tensor]:
    frequencies = 1 / torch.arange(1, vocabulary + 1)
    return lambda: frequencies.multinomial(torch.Size(shape).numel(), replacement=True).view(shape)
