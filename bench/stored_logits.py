"""The GPU time of the linear log-softmax ops, beside `F.linear` and then our op on its logits. Needs a GPU."""

import argparse
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

import triton_ops
from triton_ops.tuning.timing import gpu_microseconds

K = 64


class Head(NamedTuple):
    tokens: int
    width: int
    classes: int
    dtype: torch.dtype = torch.bfloat16
    softcap: float | None = None
    has_bias: bool = False

    def __str__(self) -> str:
        dtype = {torch.bfloat16: "", torch.float16: ", float16", torch.float32: ", TF32"}[self.dtype]
        options = ", with a softcap" * bool(self.softcap) + ", with a bias" * self.has_bias
        return f"{self.tokens}x{self.width}, {self.classes}{dtype}{options}"


HEADS = (
    Head(16384, 1024, 151936),
    Head(8192, 4096, 151936),
    Head(65536, 512, 32000),
    Head(2048, 2304, 256000, softcap=30.0),
    Head(4096, 3584, 152064, torch.float16),
    Head(128, 4096, 128256),
    Head(1024, 768, 50257),
    Head(3001, 2048, 32003, has_bias=True),
    Head(4096, 768, 50257, torch.float32),
)


def milliseconds(head: Head, device: torch.device) -> list[float]:
    """In the order of the table's columns."""
    randn = partial(torch.randn, dtype=head.dtype, device=device)
    hidden, weight = randn(head.tokens, head.width), randn(head.classes, head.width) * head.width**-0.5
    bias = randn(head.classes) if head.has_bias else None
    labels, options = torch.randint(head.classes, (head.tokens,), device=device), {"softcap": head.softcap}

    def both_passes(keeps_logits: bool) -> tuple[Tensor, ...]:
        leaves = [each.detach().requires_grad_() for each in (hidden, weight)]
        if keeps_logits:
            log_probs = triton_ops.gather_log_softmax(linear(*leaves, bias), labels, **options)
        else:
            log_probs = triton_ops.linear_gather_log_softmax(*leaves, labels, bias=bias, **options)
        return torch.autograd.grad(log_probs.sum(), leaves)

    calls = [
        lambda: both_passes(keeps_logits=False),
        lambda: both_passes(keeps_logits=True),
        lambda: triton_ops.linear_topk_log_softmax(hidden, weight, K, bias=bias, **options),
        lambda: triton_ops.topk_log_softmax(linear(hidden, weight, bias), K, **options),
    ]
    return [us / 1000 for us in gpu_microseconds(calls, [()] * 2)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_float32_matmul_precision("high")
    print("| Tokens x d, classes | Labels, both passes: linear | Stored logits | Top k: linear | Stored logits |")
    print("|---|--:|--:|--:|--:|")
    for head in HEADS:
        print(f"| {head} |", *(f"{ms:.3g} |" for ms in milliseconds(head, torch.device("cuda", 0))), flush=True)


if __name__ == "__main__":
    main()
