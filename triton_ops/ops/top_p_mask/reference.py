"""The cut of a top-p, by a sort and a running sum in float64."""

import torch
from torch import Tensor

from triton_ops.kernels.thresholds.keep import KEEPS_ALL
from triton_ops.ops.log_softmax.softmax import LEAST, MOST
from triton_ops.ops.topk.reference import ranking


def odds(logits: Tensor, peak: Tensor, temperature: Tensor) -> Tensor:
    """Against the `peak`, in float64. NaNs and +inf share all the probability, and a row of -inf has none."""
    temperature = temperature.float().double()
    temperature = temperature.where(temperature > LEAST, LEAST).clamp(max=MOST)
    peak = peak.double().nan_to_num(torch.inf, torch.inf, -torch.finfo(torch.float64).max)
    return ((logits.double() - peak) / temperature).nan_to_num(0, 0, -torch.inf).exp()


def kept_counts(logits: Tensor, p: Tensor, k: Tensor | None, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """How many a row keeps, and its columns in top-k's order. The other tensors broadcast to one column."""
    n, order = logits.shape[-1], ranking(logits, "value").sort(dim=-1, descending=True, stable=True).indices
    best_first = logits.gather(-1, order)
    most = order.new_full((), n) if k is None else k
    masses = odds(best_first, best_first[..., :1], temperature)
    running = masses.masked_fill_(torch.arange(n, device=logits.device) >= most, 0).cumsum_(-1)
    short = (running < p.double() * running[..., -1:]).sum(-1, keepdim=True)
    return torch.where(p >= 1, most, (short + 1).minimum(most)), order


def cuts(logits: Tensor, p: Tensor, k: Tensor | None, temperature: Tensor) -> Tensor:
    counts, order = kept_counts(logits, p, k, temperature)
    return order.gather(-1, counts - 1).masked_fill((p >= 1) & (k is None), KEEPS_ALL.value).contiguous()
