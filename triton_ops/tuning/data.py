"""Inputs for benchmarks and tests: `randn`, and the kinds of data that real models produce and kernels get wrong."""

import math
from collections.abc import Callable, Sequence

import torch

from triton_ops.core.integers import ceil_div, clamp, floor_pow2
from triton_ops.core.tensors import TensorSpec

_Reshape = Callable[[torch.Tensor, int], torch.Tensor]


def _ascending(normal: torch.Tensor, dim: int) -> torch.Tensor:
    """A rising walk along `dim`. Sorting would need several times the input's memory."""
    return normal.abs_().cumsum_(dim).mul_(8 / normal.shape[dim]).sub_(3).cummax(dim).values


def _with_nans(normal: torch.Tensor, dim: int) -> torch.Tensor:
    """One element in a hundred is a NaN, of either sign."""
    return torch.where(torch.rand_like(normal) < 0.01, torch.full_like(normal, torch.nan).copysign_(normal), normal)


# Each turns float32 normal noise into its kind, in place where it can.
_KINDS: dict[str, _Reshape] = {
    "randn": lambda normal, dim: normal,
    "constant": lambda normal, dim: normal.fill_(1),
    "ascending": _ascending,
    "descending": lambda normal, dim: _ascending(normal, dim).neg_(),
    "relu": lambda normal, dim: normal.sub_(2).relu_(),
    "masked": lambda normal, dim: normal.masked_fill_(torch.rand_like(normal) > 0.001, -torch.inf),
    "clustered": lambda normal, dim: normal.mul_(1e-4).add_(1),
    "nan": _with_nans,
}
DATA_KINDS = tuple(_KINDS)
USUAL_DATA, HARD_DATA = DATA_KINDS[0], DATA_KINDS[1:]
CHOICE_KINDS = ("shared", "local")  # see `chosen_keys`
IGNORED_LABELS = "ignored"  # see `with_ignored_labels`
_CHOICES_AT_ONCE = 2**26


def make_input(
    kind: str, shape: Sequence[int], dtype: torch.dtype, dim: int, device: torch.device, seed: int = 0
) -> torch.Tensor:
    """Seeded data of one kind. Integers are the floats times 30, with infinities and NaNs at the dtype's limits."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        data = _KINDS[kind](torch.randn(tuple(shape), device=device), dim)
    if dtype == torch.bool:
        return data > 0
    if dtype.is_floating_point:
        return data.to(dtype)
    limits = torch.iinfo(dtype)
    integers = data.mul(30).nan_to_num_(0, 0, 0).clamp_(limits.min, limits.max).to(dtype)
    return integers.masked_fill_(data == -torch.inf, limits.min).masked_fill_(data.isnan(), limits.max)


def filled(spec: TensorSpec, kind: str, dim: int, device: torch.device, seed: int = 0) -> torch.Tensor:
    """Is `make_input` with the spec's strides and offset."""
    distinct = without_repeats(tensor := spec.empty(device))
    distinct.copy_(make_input(kind, distinct.shape, spec.dtype, dim, device, seed))
    return tensor


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Each element of an expanded tensor once."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def with_ignored_labels(labels: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """Ignores the first 60% of every 500 labels, as the prompts of a fine-tuning batch are."""
    period = min(labels.numel(), 500)
    position = torch.arange(labels.numel(), device=labels.device).view(labels.shape) % period
    return labels.masked_fill(position < 0.6 * period, ignore_index)


def causal_lengths(shape: Sequence[int], n: int, device: torch.device) -> torch.Tensor:
    """Rising evenly to `n`, as under a causal mask."""
    rows = math.prod(shape)
    return (torch.arange(1, rows + 1, device=device) * n // rows).view(tuple(shape))


def varied_ks(shape: Sequence[int], mean: int, n: int, device: torch.device) -> torch.Tensor:
    return (random_indices(shape, 2 * mean - 1, device) + 1).clamp_(max=n)


def random_indices(shape: Sequence[int], classes: int, device: torch.device) -> torch.Tensor:
    return torch.randint(classes, tuple(shape), generator=torch.Generator().manual_seed(1), device="cpu").to(device)


def borderline_targets(predictions: torch.Tensor, k: int) -> torch.Tensor:
    """About half of them are in the top k. Random ones would almost all be far outside."""
    best = predictions.topk(min(2 * k, predictions.shape[-1])).indices
    return best.gather(-1, random_indices((*best.shape[:-1], 1), best.shape[-1], best.device))[..., 0]


def table_indices(kind: str, shape: Sequence[int], n: int, device: torch.device) -> torch.Tensor:
    """Even, but for three kinds: one index everywhere, the same k in every row, and Zipf's law for "clustered"."""
    if kind in ("constant", "ascending"):
        chosen = torch.arange(shape[-1], device=device) * (kind == "ascending") * n // shape[-1]
        return chosen.expand(tuple(shape)).contiguous()
    if kind != "clustered":
        return random_indices(shape, n, device)
    generator = torch.Generator().manual_seed(1)
    shares = torch.arange(1, n + 1, dtype=torch.float64, device="cpu").reciprocal().cumsum(0)
    draws = torch.rand(tuple(shape), dtype=torch.float64, generator=generator, device="cpu") * shares[-1]
    return torch.randperm(n, generator=generator, device="cpu")[torch.searchsorted(shares, draws)].to(device)


def expert_choices(kind: str, shape: Sequence[int], experts: int, device: torch.device) -> torch.Tensor:
    """Even, but "clustered" sends half of the tokens to the first expert, and "constant" gives it every slot."""
    scores = make_input(USUAL_DATA, (math.prod(shape[:-1]), max(experts, shape[-1])), torch.float32, -1, device)
    if kind == "clustered":
        scores[::2, 0], scores[1::2, 0] = torch.inf, -torch.inf
    return scores.topk(shape[-1]).indices.view(tuple(shape)) % (1 if kind == "constant" else experts)


def chosen_keys(kind: str, starts: torch.Tensor, ends: torch.Tensor, n: int, choices: int, k: int) -> torch.Tensor:
    """Returns so many `choices` of k distinct keys in each query's window, as int32s in no order, and then padding.

    They are random, but for two kinds that resemble a trained indexer. With "shared", a key is drawn anew for every
    fifth query, so that neighbours have 80% in common. With "local", half are the last keys, and up to a quarter are
    heavy hitters that every query takes, key 0 among them.
    """
    generator, keys = torch.Generator(ends.device).manual_seed(1), torch.arange(n, device=ends.device)
    size, parts = max(_CHOICES_AT_ONCE // (choices * n), 1), []
    for first, end in zip(starts.reshape(-1, 1, 1).split(size), ends.reshape(-1, 1, 1).split(size), strict=True):
        scores = torch.rand(len(end), choices, n, generator=generator, device=ends.device)
        if kind == "shared":
            draw = (torch.arange(len(end), device=ends.device)[:, None, None] + keys % 5) // 5
            scores = scores.gather(0, draw.expand_as(scores))
        if kind == "local":
            scores += 2 * (keys >= end - k // 2) + (keys % ceil_div(4 * n, k) == 0)
        best, indices = scores.masked_fill_((keys < first) | (keys >= end), -1).topk(min(k, n))
        parts.append(torch.nn.functional.pad(indices.int().masked_fill_(best < 0, -1), (0, k - min(k, n)), value=-1))
    return torch.cat(parts)


def for_exact_sums(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """Rounded in place to the finest grid on which float32 adds up `width` products of such numbers exactly."""
    steps = clamp(floor_pow2(math.isqrt(2**22 // width)), 1, 64)
    without_repeats(tensor).mul_(steps).round_().div_(steps)
    return tensor
