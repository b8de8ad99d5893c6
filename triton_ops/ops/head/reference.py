"""The log-softmax ops in plain torch. DTensors also use these steps on what their ranks exchange."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.ops.common.softmax import LEAST, MOST, partial_dtype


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
        logits = _widened(logits)
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def gaps(self, capped: Tensor, peak: Tensor) -> Tensor:
        return (peak.masked_fill(peak == -torch.inf, 0) - capped) / self.temperature

    def normalisers(self, logits: Tensor, moments: int) -> Tensor:
        peak = (capped := self.capped(logits)).detach().amax(-1, keepdim=True)
        gaps = self.gaps(capped, peak)
        terms = (-gaps).exp()
        sums = [terms, *(terms * _finite(gaps) ** (power + 1) for power in range(moments))]
        return _normalisers(peak, [each.sum(-1, keepdim=True) for each in sums])

    def merged(self, parts: Tensor) -> Tensor:
        """Merges the normalisers of a row's parts, along the first axis. A part with a total of 0 has no peak."""
        peak = _peaks(parts).amax(0)
        return _normalisers(peak, [each.sum(0) for each in self.sums_below(peak, parts)])

    def sums_below(self, peak: Tensor, part: Tensor) -> list[Tensor]:
        """The total and the moments of a part's normalisers, with gaps that count from the whole row's `peak`."""
        gaps, (total, *moments) = self.gaps(_peaks(part), peak), part[..., 1:].split(1, -1)
        sums, shift = [total], _finite(gaps)
        if moments:
            sums.append(moments[0] + shift * total)
        if moments[1:]:
            sums.append(moments[1] + shift * (moments[0] + sums[1]))
        return [each * (-gaps).exp() for each in sums]

    def log_probs(self, chosen: Tensor, normalisers: Tensor) -> Tensor:
        """Returns the log-probabilities of the `chosen` logits."""
        below = self.capped(chosen) - normalisers[..., :1].detach()
        return (below / self.temperature - normalisers[..., 1:2].log()).float()

    def logsumexp(self, normalisers: Tensor) -> Tensor:
        return (normalisers[..., :1].detach() / self.temperature + normalisers[..., 1:2].log())[..., 0].float().clone()

    def stats(self, normalisers: Tensor) -> tuple[Tensor, Tensor]:
        _, total, moment, *_ = normalisers.split(1, -1)
        return (total.log() + moment / total)[..., 0].float().clone(), self.logsumexp(normalisers)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(partial_dtype(logits.dtype))


def _peaks(normalisers: Tensor) -> Tensor:
    return normalisers[..., :1].masked_fill(normalisers[..., 1:2] == 0, -torch.inf)


def _finite(gaps: Tensor) -> Tensor:
    return gaps.clamp(max=256)


def _normalisers(peak: Tensor, sums: list[Tensor]) -> Tensor:
    return torch.cat([peak.where(sums[0] >= 0, torch.nan), *sums], -1)


def as_rows(indices: Tensor, rank: int) -> Tensor:
    """Gives indices that are shaped like labels, or a tensor of their shape, a last axis of size 1."""
    return indices[..., None] if indices.ndim < rank else indices


def _names_class(indices: Tensor, classes: int) -> Tensor:
    return (indices >= 0) & (indices < classes)


def _nan_from(classes: int, indices: Tensor) -> Tensor:
    """Returns a term that is NaN for an index past the end. Elsewhere it is -0.0, whose addition changes no bit."""
    return torch.full_like(indices, -0.0, dtype=torch.float32).masked_fill(indices >= classes, torch.nan)


def padded(log_probs: Tensor, indices: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """Puts in -inf for padding, NaN for an index past the end, and 0 for one that is ignored."""
    log_probs = log_probs.masked_fill(indices < 0, -torch.inf) + _nan_from(classes, indices)
    return log_probs if ignore_index is None else log_probs.masked_fill(indices == ignore_index, 0)


def chosen_logits(logits: Tensor, indices: Tensor) -> Tensor:
    """Gathers the logits at the indices, with 0 for padding."""
    is_class = _names_class(indices, logits.shape[-1])
    return logits.gather(-1, indices * is_class).masked_fill(~is_class, 0)


def gathered(
    logits: Tensor, indices: Tensor, scale: Scale, ignore_index: int | None = None, moments: int = 0
) -> tuple[Any, ...]:
    """The log-probabilities, the normalisers, and the entropy and logsumexp or Nones."""
    logits, columns = _widened(logits), as_rows(indices.long(), logits.ndim)
    normalisers = scale.normalisers(logits, moments)
    log_probs = scale.log_probs(chosen_logits(logits, columns), normalisers)
    log_probs = padded(log_probs, columns, logits.shape[-1], ignore_index).reshape(indices.shape)
    results = [log_probs, normalisers.detach(), *(scale.stats(normalisers) if moments else (None, None))]
    return tuple([x if x is None else x.clone(memory_format=torch.contiguous_format) for x in results])


def logit_gradients(
    logits: Tensor,
    indices: Tensor,
    normalisers: Tensor,
    grads: tuple[Any, ...],
    scale: Scale,
    ignore_index: int | None,
    is_part: bool,
    of_each: Tensor | None = None,
) -> Tensor:
    """`grads` are those of the log-probabilities, the entropy and logsumexp. The last two may be None.

    `of_each` is a further gradient of each logit, after the softcap and the temperature.
    """
    (grad, of_entropy, of_logsumexp), counts = grads, counted_rows(as_rows(indices, logits.ndim), ignore_index, is_part)
    indices, capped = as_rows(without_ignored(indices, ignore_index), logits.ndim), scale.capped(logits)
    grad = as_rows(grad, logits.ndim).to(capped.dtype) + _nan_from(logits.shape[-1], indices)
    is_class = _names_class(indices, logits.shape[-1])
    own, (peak, total, *moment) = grad.masked_fill(~is_class, 0), normalisers.split(1, -1)
    gaps = scale.gaps(capped, peak)
    factors = -(grad if is_part else grad.where(indices >= 0, 0)).sum(-1, keepdim=True)
    if of_entropy is not None:
        factors = factors + of_entropy[..., None] * (_finite(gaps) - moment[0] / total)
    if of_logsumexp is not None:
        factors = factors + of_logsumexp[..., None]
    result = ((-gaps).exp() / total * factors).scatter_add_(-1, indices * is_class, own)
    result = (result if of_each is None else result + of_each) / scale.temperature
    if scale.softcap is not None:
        result *= 1 - (_widened(logits) / scale.softcap).tanh().square()
    if of_entropy is None and of_logsumexp is None:
        result = result.where(counts, 0)
    return result.to(logits.dtype).contiguous()


def counted_rows(indices: Tensor, ignore_index: int | None, is_part: bool) -> Tensor:
    """Returns a column that says which rows have an index that is neither padding nor ignored."""
    counts = (indices := indices.long()) >= -is_part
    return (counts if ignore_index is None else counts & (indices != ignore_index)).any(-1, keepdim=True)


def without_ignored(indices: Tensor, ignore_index: int | None) -> Tensor:
    """Returns int64 indices, with padding for those that are ignored."""
    indices = indices.long()
    return indices if ignore_index is None else indices.masked_fill(indices == ignore_index, -1)
