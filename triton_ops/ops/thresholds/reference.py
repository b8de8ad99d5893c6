"""Ranks, quantiles and the cut of a top-p, by a stable sort. The results keep `dim`."""

import torch
from torch import Tensor

from triton_ops.core.compat import ROUNDS_QUANTILE_POSITIONS
from triton_ops.core.tensors import as_bits
from triton_ops.device.keys import Order
from triton_ops.ops.common.softmax import LEAST, MOST
from triton_ops.ops.thresholds.kernels.masks import KEEPS_ALL
from triton_ops.ops.topk.reference import ranking

SMALLEST = Order(largest=False)


def at_ranks(
    input: Tensor, ranks: Tensor, dim: int, order: Order = SMALLEST, nan_wins: bool = False
) -> tuple[Tensor, Tensor]:
    """The values and the indices. `ranks` count from 1, are clamped, and broadcast to the input but for `dim`."""
    n, ranked = input.shape[dim], ranking(input, "abs" if order.by_abs else "value")
    shape = [ranks.shape[dim] if axis == dim % input.ndim else size for axis, size in enumerate(input.shape)]
    offsets = ranks.long().clamp(1, n).expand(shape) - 1
    if nan_wins:
        numbers = n - input.isnan().sum(dim, keepdim=True)
        offsets = torch.where(numbers < n, numbers, offsets)
    indices = ranked.sort(dim=dim, descending=order.largest, stable=True).indices.gather(dim, offsets).contiguous()
    return as_bits(input).gather(dim, indices).view(input.dtype), indices


def numbers_in(input: Tensor, dim: int) -> Tensor:
    """Counts what is no NaN, and keeps `dim`."""
    return (input == input).sum(dim, keepdim=True)


def along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """Puts a vector's one axis at `dim`, so that it broadcasts."""
    return vector.reshape([vector.numel() if axis == dim % ndim else 1 for axis in range(ndim)])


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a quantile is interpolated."""
    return torch.promote_types(dtype, torch.float32)


def rounds_positions(dtype: torch.dtype, n: int) -> bool:
    """Whether the installed torch rounds a quantile's position to float32. It takes no longer rows then."""
    return ROUNDS_QUANTILE_POSITIONS and dtype != torch.float64 and n <= 2**24


def positions(q: Tensor, n: int | Tensor, in_float32: bool, interpolation: str) -> tuple[Tensor, Tensor]:
    """Gives each q a rank and the float64 weight of the next. The weight of a q outside [0, 1] is NaN.

    `n` is at least 1, and broadcasts with `q`.
    """
    q = q.to(torch.float32 if in_float32 else torch.float64)
    is_valid = (q >= 0) & (q <= 1)
    position = (q.where(is_valid, 0) * (n - 1)).double()
    below = {"higher": position.ceil, "nearest": position.round}.get(interpolation, position.floor)().detach()
    weights = (position > below) * 0.5 if interpolation == "midpoint" else position - position.detach().floor()
    return below.long() + 1, weights.double().where(is_valid, torch.nan)


def paired(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """Makes the two take turns along `dim`."""
    dim %= first.ndim
    shape = [2 * size if axis == dim else size for axis, size in enumerate(first.shape)]
    return torch.stack([first, second], dim + 1).reshape(shape)  # `is_grads_batched` has no rule for `flatten`


def neighbours(found: Tensor, dim: int) -> tuple[Tensor, ...]:
    """The first and the second of each pair along `dim`."""
    return found.unflatten(dim, (found.shape[dim] // 2, 2)).unbind(dim % found.ndim + 1)


def interpolated(found: Tensor, weights: Tensor, dim: int, pair: bool) -> Tensor:
    """Interpolates as `torch.lerp` does, except where the distance is not finite and that would give NaN."""
    weights = weights.to(wide_dtype(found.dtype))
    if not pair:
        return found.where(weights == weights, torch.nan).contiguous()
    low, high = neighbours(found.to(weights.dtype), dim)
    far = torch.where(weights == 0, low, (1 - weights) * low + weights * high)
    return torch.where((high - low).isfinite(), low.lerp(high, weights), far).to(found.dtype).contiguous()


def odds(logits: Tensor, peak: Tensor, temperature: Tensor) -> Tensor:
    """Returns each probability over the `peak`'s. NaNs and +inf share it all, and a row of -inf has none."""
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
