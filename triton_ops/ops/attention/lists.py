"""Cuts the queries into chunks, each of which gets its lists of keys. See `kernels/choices.py` and `targets.py`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from triton_ops.core import gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.plan import COPY_WARPS, Buffer, Scratch, Step, launch
from triton_ops.core.tensors import packed_rows
from triton_ops.ops.attention.arguments import deltas_step, entry_tile, operand_arguments
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import AttentionProblem
from triton_ops.ops.attention.kernels.choices import KEY_TILE, list_keys_kernel
from triton_ops.ops.attention.kernels.targets import pair_lists_kernel, targets_kernel
from triton_ops.ops.common.queries import in_whole_waves
from triton_ops.ops.common.runs import run_steps
from triton_ops.ops.common.smem import smem_of

BYTES_TO_SORT = 20  # for each entry: its target, and two copies of that and of its position in the order
_MOST_BITMASKS = 2048  # in shared memory


def _bitmasks(problem: AttentionProblem) -> int:
    return clamp(ceil_pow2(ceil_div(problem.blocks, 32)), 128, _MOST_BITMASKS)


def list_bytes(problem: AttentionProblem) -> int:
    """The scratch memory for one query's lists."""
    return problem.choices * (4 * problem.list_length + 4 + 8 * _bitmasks(problem) * (not gpu.HAS_INLINE_SMEM))


@dataclass
class Chunk:
    """Some queries, with the arguments of their kernels and their steps so far. The methods add to both."""

    problem: AttentionProblem
    rows: range
    common: dict[str, Any]
    steps: list[Step]
    scratch: Scratch

    @property
    def batches(self) -> range:
        return range(self.rows[0] // self.problem.q_len, self.rows[-1] // self.problem.q_len + 1)

    @property
    def lists(self) -> int:
        """Counts a list once for each kv head that it serves."""
        return len(self.rows) * self.problem.kv_heads

    def pair_lists(self) -> None:
        lists, length = len(self.rows) * self.problem.choices, self.problem.list_length
        paired, self.common["shared_ptr"] = (self.scratch.take(torch.int32, lists * each) for each in (length, 1))
        sizes = {"paired_ptr": paired, "first_step": floor_pow2(length), "SLOTS": min(ceil_pow2(length), 2048)}
        self.steps.append(launch(pair_lists_kernel, lists, min(ceil_pow2(length) // 128, 16), self.common | sizes))
        self.common["lists_ptr"] = paired

    def find_deltas(self, padded_group: int, packed_queries: Buffer | None = None) -> None:
        """The kernel takes the chunk for one batch."""
        self.common |= {"PADDED_GROUP": padded_group, "packed_queries_ptr": packed_queries}
        given = {"q_len": len(self.rows), "first_mask": 0, "first_sequence": 0, "first_position": 0}
        given |= {"positions": len(self.rows) * padded_group, "IS_BY_MASK": False}
        self.steps.append(deltas_step(self.problem, self.problem.kv_heads, self.common | given))

    def find_targets(self, per_list: int, block: int, with_bounds: bool = False) -> None:
        count = len(self.batches) * self.problem.kv_heads * ceil_div(self.problem.n, block)
        entries = self.lists * per_list
        self.common |= {
            "targets": count,
            "targets_ptr": self.scratch.take(torch.int32 if count < 2**31 else torch.int64, entries, vectors=False),
            "bounds_ptr": self.scratch.take(torch.int32, entries, vectors=False) if with_bounds else None,
        }
        given = self.common | entry_tile(per_list, block) | {"per_list": per_list, "BLOCK": block}
        self.steps.append(launch(targets_kernel, (len(self.rows), self.problem.kv_heads), COPY_WARPS, given))

    def sort_by_block(self, piece: int, with_bounds: bool = False) -> int:
        """Gives each block its run of entries, and returns the number of windows. See `device/runs.py`."""
        per_list = self.problem.block_entries
        self.find_targets(per_list, self.problem.block, with_bounds)
        entries = packed_rows(1, self.lists * per_list)
        sorting, runs = run_steps(self.common["targets_ptr"], entries, self.common["targets"], self.scratch)
        self.steps += sorting
        self.common |= runs._asdict() | {"n": self.problem.n, "shift": per_list.bit_length() - 1, "PIECE": piece}
        return ceil_div(runs.slots, piece)


def chunks(
    op: OverChosenKeys,
    problem: AttentionProblem,
    most_rows: int,
    steps: list[Step],
    scratch: Scratch,
    with_entries: bool = False,
) -> Iterator[Chunk]:
    """Yields each chunk once the step that lists its keys is in `steps`."""
    height = in_whole_waves(clamp(most_rows, 1, problem.rows), problem.rows, problem.gpu)
    lists, bitmasks = height * problem.choices, _bitmasks(problem)
    common = operand_arguments(op, problem) | {
        "lists_ptr": scratch.take(torch.int32, lists * problem.list_length),
        "counts_ptr": scratch.take(torch.int32, lists),
        "entries_ptr": scratch.take(torch.int32, lists * problem.list_length) if with_entries else None,
        **dict.fromkeys(("shared_ptr", "coefficients_ptr", "terms_ptr")),
        **smem_of(8 * bitmasks, lists, scratch),
        "list_tiles": problem.list_length // KEY_TILE.value,
        "KEY_WIDTHS": problem.key_widths,
        "VALUE_WIDTHS": problem.value_widths,
    }
    sizes = entry_tile(problem.k, problem.block) | {"BITMASKS": bitmasks}
    for first in op.chunk_starts(problem.rows, height):
        rows, (batch, query) = range(first, min(first + height, problem.rows)), divmod(first, problem.q_len)
        given = common | {"first_row": first, "chunk_rows": len(rows), "first_batch": batch, "first_query": query}
        steps.append(launch(list_keys_kernel, len(rows) * problem.choices, COPY_WARPS, given | sizes))
        with scratch.borrowed():
            yield Chunk(problem, rows, given, steps, scratch)
