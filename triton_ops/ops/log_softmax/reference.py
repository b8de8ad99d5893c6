"""The log-softmax ops in plain torch, in float32. DTensors also use these steps on what their ranks exchange."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.ops.log_softmax.softmax import LEAST, MOST


class Scale(NamedTuple):
    temperature: Any  # a number, or a column that is NaN where it was out of range
    softcap: float | None

    @classmethod
    def of(cls, temperature: float, temperatures: Tensor | None, softcap: float | None) -> "Scale":
        if temperatures is None:
            return cls(temperature, softcap)
        column = temperatures.detach().float()[..., None]
        return cls(column.where((column >= LEAST) & (column <= MOST), torch.nan), softcap)

    def capped(self, logits: Tensor) -> Tensor:
        return logits.float() if self.softcap is None else (logits.float() / self.softcap).tanh() * self.softcap

    def depths(self, capped: Tensor, peak: Tensor) -> Tensor:
        return (peak.masked_fill(peak == -torch.inf, 0) - capped) / self.temperature

    def normalisers(self, logits: Tensor, has_moment: bool) -> Tensor:
        peak = (capped := self.capped(logits)).detach().amax(-1, keepdim=True)
        depths = self.depths(capped, peak)
        terms = (-depths).exp()
        sums = [terms, terms * _finite(depths)] if has_moment else [terms]
        return _normalisers(peak, [each.sum(-1, keepdim=True) for each in sums])

    def merged(self, parts: Tensor) -> Tensor:
        """From the normalisers of a row's parts, along the first axis. A part with a total of 0 has no peak."""
        peaks, totals, *moments = parts.split(1, -1)
        peaks = peaks.masked_fill(totals == 0, -torch.inf)
        depths = self.depths(peaks, peak := peaks.amax(0))
        sums = [totals, *(each + _finite(depths) * totals for each in moments)]
        return _normalisers(peak, [(each * (-depths).exp()).sum(0) for each in sums])

    def log_probs(self, chosen: Tensor, normalisers: Tensor) -> Tensor:
        """Of the logits at some indices."""
        return (self.capped(chosen) - normalisers[..., :1].detach()) / self.temperature - normalisers[..., 1:2].log()

    def stats(self, normalisers: Tensor) -> tuple[Tensor, Tensor]:
        peak, total, moment = normalisers.split(1, -1)
        entropy, logsumexp = total.log() + moment / total, peak.detach() / self.temperature + total.log()
        return entropy[..., 0].clone(), logsumexp[..., 0].clone()


def _finite(depths: Tensor) -> Tensor:
    return depths.clamp(max=256)


def _normalisers(peak: Tensor, sums: list[Tensor]) -> Tensor:
    return torch.cat([peak.where(sums[0] >= 0, torch.nan), *sums], -1)


def as_rows(indices: Tensor, rank: int) -> Tensor:
    """Of indices that may be shaped like labels, or of what has their shape."""
    return indices[..., None] if indices.ndim < rank else indices


def names_class(indices: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    is_class = (indices >= 0) & (indices < classes)
    return is_class if ignore_index is None else is_class & (indices != ignore_index)


def padded(log_probs: Tensor, indices: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    log_probs = log_probs.masked_fill(~names_class(indices, classes, None), -torch.inf)
    return log_probs if ignore_index is None else log_probs.masked_fill(indices == ignore_index, 0)


def chosen_logits(logits: Tensor, indices: Tensor) -> Tensor:
    """With 0 for padding."""
    is_class = names_class(indices, logits.shape[-1], None)
    return logits.gather(-1, indices * is_class).masked_fill(~is_class, 0)


def gathered(
    logits: Tensor, indices: Tensor, scale: Scale, ignore_index: int | None = None, has_stats: bool = False
) -> tuple[Any, ...]:
    """The log-probabilities, the normalisers, and the entropy and logsumexp or Nones."""
    logits, columns = logits.float(), as_rows(indices.long(), logits.ndim)
    normalisers = scale.normalisers(logits, has_stats)
    log_probs = scale.log_probs(chosen_logits(logits, columns), normalisers)
    log_probs = padded(log_probs, columns, logits.shape[-1], ignore_index).reshape(indices.shape)
    results = [log_probs, normalisers.detach(), *(scale.stats(normalisers) if has_stats else (None, None))]
    return tuple([x if x is None else x.clone(memory_format=torch.contiguous_format) for x in results])


def logit_gradients(
    logits: Tensor,
    indices: Tensor,
    normalisers: Tensor,
    grads: tuple[Any, ...],
    scale: Scale,
    ignore_index: int | None,
    is_part: bool,
) -> Tensor:
    """`grads` are those of the log-probabilities, the entropy and logsumexp. The last two may be None."""
    indices, grad = as_rows(indices.long(), logits.ndim), as_rows(grads[0], logits.ndim)
    is_class, capped = names_class(indices, logits.shape[-1], ignore_index), scale.capped(logits)
    own, (peak, total, *moment) = grad.masked_fill(~is_class, 0), normalisers.split(1, -1)
    depths, factors = scale.depths(capped, peak), -(grad if is_part else own).sum(-1, keepdim=True)
    if grads[1] is not None:
        factors = factors + grads[1][..., None] * (_finite(depths) - moment[0] / total)
    if grads[2] is not None:
        factors = factors + grads[2][..., None]
    result = ((-depths).exp() / total * factors).scatter_add_(-1, indices * is_class, own) / scale.temperature
    if scale.softcap is not None:
        result *= 1 - (logits.float() / scale.softcap).tanh().square()
    return result.to(logits.dtype).contiguous()
