"""Attention's problem, its configs, and which of those are legal. `heuristic.py` picks one."""

from dataclasses import dataclass

import torch

from triton_ops.core.compat import IS_KNOWN_TRITON
from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, floor_pow2, round_up
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.tuning.space import why_malformed, why_overloaded

MOST_WIDTH = 576
MOST_COEFFICIENT_BYTES = 2300 * 10**6  # for a chunk of the backward pass under a bitmask
FEWEST_HEADS = 8  # the tensor cores' narrowest instruction
LATENT_HEADS = 64  # in a program of the Gluon kernels
_MOST_TILE_WIDTH = 256  # past this, the registers do not hold the sums of a tile of heads
_MOST_MASK_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Gather:
    """A program takes so many `heads` of one query, and gathers its keys, `slots` at a time."""

    heads: int
    slots: int
    stages: int
    warps: int


@dataclass(frozen=True)
class Latent:
    """Is `Gather` for latent attention on Hopper, in Gluon."""


@dataclass(frozen=True)
class Masked:
    """A program takes so many `rows`, each a head of a query, and streams `keys` at a time under their bitmasks."""

    rows: int
    keys: int
    stages: int
    warps: int


@dataclass(frozen=True)
class Blocks:
    """A program keeps a block of keys, and streams the heads that chose it, so many `rows` at a time."""

    rows: int
    stages: int
    warps: int


Config = Gather | Latent | Masked | Blocks


@dataclass(frozen=True)
class AttentionProblem:
    """One pass of attention, in which each of the `q_len` queries in each of `batches` chose k blocks of `n` keys."""

    dtype: torch.dtype
    batches: int
    q_len: int
    kv_heads: int
    group: int  # the heads of each kv head
    d: int
    dv: int
    n: int
    k: int
    block: int
    choices: int  # the rows of indices that a query has
    has_value: bool
    is_aligned: bool
    in_tf32: bool
    is_backward: bool
    gpu: Gpu

    @property
    def rows(self) -> int:
        return self.batches * self.q_len

    @property
    def blocks(self) -> int:
        return ceil_div(self.n, self.block)

    @property
    def listed_blocks(self) -> int:
        """The most distinct blocks in a choice."""
        return min(self.k, self.blocks)

    @property
    def block_entries(self) -> int:
        """Those of a list, where they are sorted by block. A power of two spares the kernels a division."""
        return ceil_pow2(self.listed_blocks)

    @property
    def block_keys(self) -> int:
        """A block as a tile, which on the tensor cores has at least the 64 rows of an instruction."""
        return max(ceil_pow2(self.block), 64 if self.dtype.itemsize == 2 else 32)

    @property
    def list_length(self) -> int:
        return round_up(self.listed_blocks * self.block, KEY_TILE.value)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.n, KEY_TILE.value)

    @property
    def key_width(self) -> int:
        return max(ceil_pow2(self.d), 32)

    @property
    def value_width(self) -> int:
        return max(ceil_pow2(self.dv), 32)

    @property
    def both_widths(self) -> int:
        return self.key_width + self.value_width

    @property
    def key_widths(self) -> tuple[int, ...]:
        return self._in_parts(self.d)

    @property
    def value_widths(self) -> tuple[int, ...]:
        if self.has_value:
            return self._in_parts(self.dv)
        return self.key_widths[: ceil_div(self.dv, self.key_widths[0])]

    def _in_parts(self, width: int) -> tuple[int, ...]:
        """Covers a width with powers of two, each of which has the 64 rows of a 16-bit matmul instruction.

        Wide float32 rows take many parts, whose products are added up apart. See `kernels/columns.py`.
        """
        if self.dtype.itemsize == 4 and width > 128:
            return (64,) * ceil_div(width, 64)
        padded = round_up(width, 64 if self.dtype.itemsize == 2 else 16)
        first = floor_pow2(padded)
        return (ceil_pow2(padded),) if padded == first or 2 * padded > 3 * first else (first, ceil_pow2(padded - first))

    @property
    def suits_latent(self) -> bool:
        is_latent = not self.has_value and self.dv == 512 and self.d in (512, 576) and self.group > 1
        runs_gluon = self.gpu.architecture == "sm_90" and IS_KNOWN_TRITON
        return is_latent and runs_gluon and self.is_aligned and self.dtype.itemsize == 2

    @property
    def recomputes_coefficients(self) -> bool:
        """Whether `Masked` computes them again for the keys' gradient. Storing those of narrow heads takes longer."""
        return self.both_widths <= 128 and self.dtype.itemsize == 2 and self.gpu.has_tma

    @property
    def sharing(self) -> int:
        """The kv heads that share a choice."""
        return self.kv_heads // self.choices

    @property
    def mask_bytes(self) -> int:
        """The scratch memory of `Masked` for one batch and choice: its bitmasks and its packed keys."""
        of_a_key = self.sharing * self.both_widths * self.dtype.itemsize + ceil_div(self.q_len, 8)
        return self.key_tiles * KEY_TILE.value * of_a_key

    def shared_memory(self, config: Gather | Masked | Blocks) -> int:
        """Estimates a program's bytes. Loads that depend on loaded indices get a buffer for every other stage."""
        copies, is_backward = min(max((config.stages + 1) // 2, 2), config.stages), self.is_backward
        if self.gpu.has_tensor_memory:  # its matmuls hold their factors for longer
            copies += 1 + is_backward
        d, dv, small = self.key_width, self.value_width, 4096
        if isinstance(config, Blocks):
            of_a_row = copies * (d + dv * is_backward) + (self.block_keys + d) * is_backward
            # Only 16-bit factors can be read transposed, so a float32 block is there twice for the backward pass.
            of_the_block = self.block_keys * (d + dv) * (1 + (is_backward and self.dtype.itemsize == 4))
            elements = of_the_block + config.rows * of_a_row
        elif isinstance(config, Masked):
            elements = config.rows * (d + dv * is_backward) + copies * config.keys * (d + dv)
            small = copies * config.rows * config.keys // 8 + 256
        else:
            d, dv = sum(self.key_widths), sum(self.value_widths)
            of_a_slot = copies * (d + dv * self.has_value) + config.heads * (1 + is_backward)
            elements = config.heads * (d + dv * is_backward) + config.slots * of_a_slot
        return elements * self.dtype.itemsize + small


def why_illegal(config: Config, problem: AttentionProblem) -> str | None:
    if isinstance(config, Latent):
        wanted = "Hopper, a known Triton, and aligned 16-bit keys of 512 or 576 whose first 512 columns are the values"
        return None if problem.suits_latent else f"it needs {wanted}"
    if fault := why_malformed(config, exempt=("stages",)) or _why_out_of_range(config, problem):
        return fault
    if (needed := problem.shared_memory(config)) > problem.gpu.shared_memory:
        return f"it needs {needed} bytes of shared memory, and there are {problem.gpu.shared_memory}"
    return why_overloaded(_largest_tile(config, problem), config.warps, problem.dtype)


def _why_out_of_range(config: Gather | Masked | Blocks, problem: AttentionProblem) -> str | None:
    # With one stage, two factors take turns at one address, and Triton 3.6's assembler can then lose one of them.
    if not 1 + problem.gpu.has_tma <= config.stages <= 8:
        return "stages must be at most 8, and from Hopper on at least 2"
    most = KEY_TILE.value
    if isinstance(config, Gather):
        fits = FEWEST_HEADS <= config.heads <= 128 and 16 <= config.slots <= most
        return None if fits else f"it needs from {FEWEST_HEADS} to 128 heads, and from 16 to {most} slots"
    if not 16 <= config.rows <= 128 or max(problem.d, problem.dv) > _MOST_TILE_WIDTH:
        return f"it needs from 16 to 128 rows, and widths of at most {_MOST_TILE_WIDTH}"
    if isinstance(config, Blocks):
        return None if 1 < problem.block <= most else f"it needs blocks of 2 to {most} keys"
    if problem.mask_bytes > _MOST_MASK_BYTES or problem.q_len * problem.group > 2**30:
        return f"a sequence is too long: its mask and its packed keys may take {_MOST_MASK_BYTES} bytes"
    return None if 32 <= config.keys <= most else f"it needs from 32 to {most} keys"


def _largest_tile(config: Gather | Masked | Blocks, problem: AttentionProblem) -> int:
    """The elements of the largest sums that a program keeps in its registers."""
    if isinstance(config, Gather):
        return config.heads * max(*(problem.key_widths if problem.is_backward else problem.value_widths), config.slots)
    if isinstance(config, Masked):
        return config.rows * max(problem.key_width if problem.is_backward else problem.value_width, config.keys)
    of_keys = problem.block_keys * problem.both_widths * problem.is_backward
    return max(config.rows * max(problem.value_width, problem.block_keys), of_keys)
