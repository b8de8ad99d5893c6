"""The launches of attention block by block. See `kernels/blocks.py`."""

from typing import Any

import torch

from triton_ops.core.integers import ceil_div, clamp
from triton_ops.core.plan import COPY_WARPS, Scratch, Step, launch
from triton_ops.ops.attention.arguments import Totals, value_arguments
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import AttentionProblem, Blocks
from triton_ops.ops.attention.kernels.blocks import block_backward_kernel, block_forward_kernel, merge_blocks_kernel
from triton_ops.ops.attention.key_plan import adding_pieces, piece_bytes, piece_for
from triton_ops.ops.attention.lists import BYTES_TO_SORT, Chunk, chunks, list_bytes

_FORWARD_SCRATCH, _BACKWARD_SCRATCH = 650 * 10**6, 1450 * 10**6  # bytes for a chunk


def forward_steps(op: OverChosenKeys, problem: AttentionProblem, config: Any, scratch: Scratch) -> list[Step]:
    heads, width, steps = problem.block_entries * problem.group, problem.value_width, list[Step]()
    of_a_list = heads * (width * problem.dtype.itemsize + 4) + problem.block_entries * BYTES_TO_SORT
    most_rows = _FORWARD_SCRATCH // (list_bytes(problem) + problem.kv_heads * of_a_list)
    for chunk in chunks(op, problem, most_rows, steps, scratch):
        windows = chunk.sort_by_block(piece_for(2 * problem.group), with_bounds=True)
        chunk.common["partials_ptr"] = scratch.take(problem.dtype, chunk.lists * heads * width)
        chunk.common["partial_logs_ptr"] = scratch.take(torch.float32, chunk.lists * heads)
        steps += [
            _by_block(op, block_forward_kernel, config, chunk, windows),
            _merging(chunk, "output", problem.dv, width),
        ]
    return steps


def backward_steps(op: OverChosenKeys, problem: AttentionProblem, config: Any, scratch: Scratch) -> list[Step]:
    width, steps = problem.key_width, list[Step]()
    totals = Totals.take(problem, width, problem.both_widths, scratch) if op.spec("key_grad") else None
    heads = problem.block_entries * problem.group
    of_a_list = heads * (width * problem.dtype.itemsize + 12) + piece_bytes(problem, problem.group)
    most_rows = _BACKWARD_SCRATCH // (list_bytes(problem) + problem.kv_heads * of_a_list)
    for chunk in chunks(op, problem, most_rows, steps, scratch):
        chunk.find_deltas(problem.group)
        windows = chunk.sort_by_block(piece_for(problem.group), with_bounds=True)
        chunk.common |= dict.fromkeys(("totals_ptr", "sums_ptr", "partial_logs_ptr"))
        chunk.common["partials_ptr"] = scratch.take(problem.dtype, chunk.lists * heads * width)
        chunk.common["sorted_ptr"] = scratch.take(torch.float32, 3 * chunk.lists * heads)
        later_pieces = [adding_pieces(chunk, windows, totals)] if totals else []
        by_block = _by_block(op, block_backward_kernel, config, chunk, windows)
        steps += [by_block, *later_pieces, _merging(chunk, "query_grad", problem.d, width)]
    return totals.around(steps, problem, chunk.common) if totals else steps


def _by_block(op: OverChosenKeys, kernel: Any, config: Blocks, chunk: Chunk, windows: int) -> Step:
    given = chunk.common | value_arguments(op) | {"ROWS": config.rows, "KEYS": chunk.problem.block_keys}
    return launch(kernel, chunk.common["targets"] + windows, config.warps, given, stages=config.stages)


def _merging(chunk: Chunk, result: str, d: int, width: int) -> Step:
    heads = clamp(2048 // width, 8, 64)
    grid = (ceil_div(len(chunk.rows) * chunk.problem.group, heads), chunk.problem.kv_heads)
    given = {"result_ptr": chunk.common[f"{result}_ptr"], "D": d, "WIDTH": width, "HEADS": heads}
    return launch(merge_blocks_kernel, grid, COPY_WARPS, chunk.common | given)
