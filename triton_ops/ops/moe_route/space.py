"""A router's configs: what one must suit, which are legal, and which are worth trying."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from triton_ops.core.device import WARP
from triton_ops.core.integers import clamp, powers_of_2
from triton_ops.core.rows import Rows
from triton_ops.kernels.moe_route.forward import Experts
from triton_ops.ops.topk.configs import Tile
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded


@dataclass(frozen=True)
class Tokens:
    dtype: torch.dtype
    src: Rows
    experts: Experts
    k: int
    multiprocessors: int

    @property
    def is_latency_bound(self) -> bool:
        return self.src.total <= 8 * self.multiprocessors

    @property
    def most_threads(self) -> int:
        """For one token. Several warps must exchange every round's best, so only a long row has them."""
        return max(self.experts.slots // 32, WARP)

    def tile(self, threads: int, warps: int) -> Tile:
        return Tile.sharing(self.experts.slots_per_group, self.src, threads, max(warps, threads // WARP))

    def choose_config(self, per_thread: int = 32) -> Tile:
        slots = self.experts.slots
        threads = clamp(slots // (4 if self.is_latency_bound else per_thread), 1, self.most_threads)
        return self.tile(threads, 1 if self.is_latency_bound else clamp(32 // slots, 1, 4))


def _key_of(tokens: Tokens) -> Key:
    experts = tokens.experts
    family = (tokens.dtype.itemsize, tokens.src.kind, experts.slots, experts.slots_per_group)
    return Key(family, (tokens.src.total, tokens.k), (tokens.dtype, experts))


def _outline(shape: tuple[int, ...], k: int, words: str) -> Key:
    return Key((words, shape[-1]), (math.prod(shape[:-1]), k))


def _why_illegal(config: Tile, tokens: Tokens) -> str | None:
    if config.span > tokens.experts.slots_per_group:
        return f"span is above {tokens.experts.slots_per_group}, the experts in a group rounded up to a power of two"
    # The tile holds logits, scores and keys of up to 64 bits.
    return why_malformed(config) or why_overloaded(config.rows * tokens.experts.slots, config.warps, torch.float64)


def _candidates(tokens: Tokens) -> Iterator[Tile]:
    slots = tokens.experts.slots
    for threads, warps in itertools.product(powers_of_2(1, tokens.most_threads), (1, 2, 4)):
        if min(2 if tokens.is_latency_bound else 4, slots) <= slots // threads:
            yield tokens.tile(threads, warps)


ROUTERS = Space(1, (Tile,), (0.5, 0.5), _key_of, _outline, _why_illegal, _candidates)
