"""The gradient of a tensor `temperature`. With each class's depth as in `kernels/exponentials.py`, a row has:

    temperature * d log_prob / d temperature  = that class's depth - the mean depth
    temperature * d logsumexp / d temperature = the mean depth - peak / temperature
    temperature * d entropy / d temperature   = the variance of the depths

The means are over the softmax, and take one more pass over the logits. Each term is a sum over the classes, so a rank
that holds a part of a row works out its own share.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from triton_ops.core.compat import is_known
from triton_ops.ops.log_softmax.reference import Scale, as_rows
from triton_ops.ops.log_softmax.softmax import Softmax, without_ignored


class WithMoments(Softmax):
    """The form of an op that gives normalisers with two moments. Only a backward pass calls it."""

    moments = 2

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        return {}

    def constant_results(self) -> Sequence[int]:
        """No result counts as constant, so that a second derivative is refused and never silently zero."""
        return ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any], is_part: bool = False) -> NoReturn:
        self._refuse("a second derivative")


def temperature_gradient(
    with_moments: Callable[[Tensor], Sequence[Any]],
    classes: int,
    temperatures: Tensor,
    indices: Tensor,
    ignore_index: int | None,
    grads: Sequence[Any],
    of_whole_rows: Tensor | None,
) -> Tensor:
    """`with_moments` takes indices, and gives the log-probabilities there and normalisers that have two moments.

    `grads` are those of the log-probabilities, the entropy and logsumexp, of which the last two may be None. For parts
    of rows, `of_whole_rows` has the normalisers, and a negative index names a class elsewhere.
    """
    if is_known(classes == 0):
        return torch.zeros_like(temperatures)
    indices = without_ignored(indices, ignore_index)
    log_probs, own = with_moments(indices)[:2]
    indices, log_probs, grad = (as_rows(each, own.ndim) for each in (indices, log_probs, grads[0]))
    if of_whole_rows is None:
        of_whole_rows, grad = own, grad.where(indices >= 0, 0)
    scale, (peak, total, *moments) = Scale.of(1.0, temperatures, None), of_whole_rows.split(1, -1)
    share, mean, mean_square = (each / total for each in scale.sums_below(peak, own))
    depths = scale.depths(own[..., :1], peak) - own[..., 1:2].log() - log_probs
    # A class whose logit is -inf has no probability at any temperature.
    depths = depths.masked_fill((log_probs == -torch.inf) | (own[..., 1:2] == 0), 0)
    terms = (grad * (depths - mean)).sum(-1, keepdim=True)
    if grads[1] is not None:
        terms = terms + grads[1][..., None] * (mean_square - mean * moments[0] / total)
    if grads[2] is not None:
        terms = terms + grads[2][..., None] * (mean - share * peak / scale.temperature)
    return (terms / scale.temperature)[..., 0].sum_to_size(temperatures.shape).to(temperatures.dtype)
