"""The gradient of a tensor `temperature`. With each class's gap as in `device/softmax.py`, a row has:

    temperature * d log_prob / d temperature  = that class's gap - the mean gap
    temperature * d logsumexp / d temperature = the mean gap - peak / temperature
    temperature * d entropy / d temperature   = the variance of the gaps
    temperature * d logit sum / d temperature = -logit sum

The means are over the softmax, and take one more pass over the logits. Each term is a sum over the classes, so a rank
that holds a part of a row works out its own share.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from triton_ops.core.compat import is_known
from triton_ops.core.op import Named
from triton_ops.ops.head.base import Softmax
from triton_ops.ops.head.reference import Scale, as_rows, counted_rows, without_ignored


class WithMoments(Softmax):
    """The form of an op that gives normalisers with two moments. Only a backward pass calls it."""

    moments = 2

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        return {}

    def constant_results(self) -> Sequence[str]:
        """No result counts as constant, so that a second derivative is refused and never silently zero."""
        return ()

    def backward(self, saved: Named, grads: Named, is_part: bool = False) -> NoReturn:
        self._refuse("a second derivative")


def temperature_gradient(
    with_moments: Callable[[Tensor], Sequence[Any]],
    classes: int,
    saved: Named,
    indices: Tensor,
    grads: Sequence[Any],
    is_part: bool,
    of_logit_sum: Tensor | None = None,
    skips_rows: bool = False,
) -> Tensor:
    """`with_moments` takes indices, and gives the log-probabilities there and normalisers that have two moments.

    `grads` are those of the log-probabilities, the entropy and logsumexp, of which the last two may be None. If a row
    `is_part` of a longer one, the saved normalisers are the whole row's, and an index of -1 names a class elsewhere.
    The last two arguments are those of `recomputed_gradients`.
    """
    temperatures, of_whole_rows = saved.temperatures, saved.normalisers
    if is_known(classes == 0):
        return torch.zeros_like(temperatures)
    ignore_index = getattr(saved, "ignore_index", None)
    counts = counted_rows(as_rows(indices, of_whole_rows.ndim), ignore_index, is_part)
    indices = without_ignored(indices, ignore_index)
    (log_probs, own, *_), (grad, of_entropy, of_logsumexp) = with_moments(indices), grads
    indices, log_probs, grad = (as_rows(each, own.ndim) for each in (indices, log_probs, grad))
    if not is_part:
        of_whole_rows, grad = own, grad.where(indices >= 0, 0)
    scale, (peak, total, *moments) = Scale.of(1.0, temperatures, None), of_whole_rows.split(1, -1)
    share, mean, mean_square = (each / total for each in scale.sums_below(peak, own))
    gaps = scale.gaps(own[..., :1], peak) - own[..., 1:2].log() - log_probs
    # A class whose logit is -inf has no probability at any temperature.
    gaps = gaps.masked_fill((log_probs == -torch.inf) | (own[..., 1:2] == 0), 0)
    terms = (grad * (gaps - mean)).sum(-1, keepdim=True)
    if of_entropy is not None:
        terms = terms + of_entropy[..., None] * (mean_square - mean * moments[0] / total)
    if of_logsumexp is not None:
        terms = terms + of_logsumexp[..., None] * (mean - share * peak / scale.temperature)
    if of_logit_sum is not None:
        terms = terms - (of_logit_sum * saved.logit_sums)[..., None]
    terms = terms / scale.temperature
    if skips_rows or (of_entropy is None and of_logsumexp is None):
        terms = terms.where(counts, 0)
    return terms[..., 0].sum_to_size(temperatures.shape).to(temperatures.dtype)
