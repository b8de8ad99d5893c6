"""The launches of flash attention under a bitmask. See `kernels/tiles.py` and `kernels/masked.py`.

The masks are taken in *rounds*, each of which first builds as many as fit in scratch memory. The backward pass cuts a
round further into chunks, whose coefficients must fit too.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from triton_ops.core import gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_WARPS, Scratch, Step, View, launch
from triton_ops.ops.attention.arguments import Totals, deltas_step, entry_tile, operand_arguments, value_arguments
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import MOST_COEFFICIENT_BYTES, AttentionProblem, Masked
from triton_ops.ops.attention.kernels.choices import KEY_TILE, mark_keys_kernel
from triton_ops.ops.attention.kernels.masked import masked_backward_kernel, masked_forward_kernel
from triton_ops.ops.attention.kernels.masked_keys import recomputed_totals_kernel, tile_totals_kernel
from triton_ops.ops.attention.kernels.tiles import TILE_BITMASKS, list_tiles_kernel, pack_keys_kernel
from triton_ops.ops.common.clear import clear_step
from triton_ops.ops.common.matrices import take_matrix
from triton_ops.ops.common.queries import in_whole_waves

_ROUND_SCRATCH = 200 * 10**6  # bytes, unless one mask takes more
_CHUNK_SCRATCH = 1150 * 10**6  # bytes, unless it takes more to give each multiprocessor a program
_MOST_BITMASKS = 1024  # in shared memory
_FEWEST_TILES = 16  # of a sequence in a chunk; with fewer, adding to the totals would take as long as the GEMM


def _masks_in_a_round(problem: AttentionProblem) -> int:
    return clamp(_ROUND_SCRATCH // problem.mask_bytes, 1, problem.batches * problem.choices)


def _round_arguments(op: OverChosenKeys, problem: AttentionProblem, config: Masked, scratch: Scratch) -> dict[str, Any]:
    masks, key_tiles = _masks_in_a_round(problem), problem.key_tiles
    row_tiles, bitmasks = ceil_div(problem.q_len * problem.group, config.rows), key_tiles * TILE_BITMASKS.value
    height = masks * problem.sharing * key_tiles * KEY_TILE.value
    packed = take_matrix(scratch, problem.dtype, height, problem.both_widths)
    return {
        **operand_arguments(op, problem),
        **value_arguments(op),
        "marks_ptr": scratch.take(torch.uint32, masks * problem.q_len * bitmasks),
        "counts_ptr": scratch.take(torch.int32, masks * problem.q_len),
        "used_ptr": scratch.take(torch.uint32, masks * bitmasks),
        "tile_lists_ptr": scratch.take(torch.int32, masks * row_tiles * key_tiles),
        "tile_counts_ptr": scratch.take(torch.int32, masks * row_tiles),
        "flags_ptr": scratch.take(torch.uint8, masks * row_tiles * key_tiles) if problem.is_backward else None,
        "packed_keys_ptr": packed.buffer,
        "key_desc": replace(packed, tile=(config.keys, problem.key_width)),
        "value_desc": replace(packed, tile=(config.keys, problem.value_width)),
        "row_tiles": row_tiles,
        "key_tiles": key_tiles,
        "ROWS": config.rows,
        "KEYS": config.keys,
    }


def _rounds(
    op: OverChosenKeys, problem: AttentionProblem, config: Masked, steps: list[Step], scratch: Scratch
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each round's number of sequences and its arguments, once the steps that build its masks are in `steps`."""
    common, size, total = (
        _round_arguments(op, problem, config, scratch),
        _masks_in_a_round(problem),
        problem.batches * problem.choices,
    )
    reads_each_key = op.key_mask and problem.block > 1
    marking = entry_tile(problem.k, min(ceil_div(problem.block, 32), 4), 128 if reads_each_key else 1024)
    marking |= {"BITMASKS": _MOST_BITMASKS // (4 if problem.key_tiles <= 64 else 1), "IN_SMEM": gpu.HAS_INLINE_SMEM}
    listing = {"QUERIES": min(ceil_pow2(ceil_div(config.rows, problem.group)), 8), "TILES": 64}
    for first in op.chunk_starts(total, size):
        masks, given = min(size, total - first), common | {"first_mask": first}
        steps += [
            clear_step(common["used_ptr"], common["used_ptr"].numel),
            launch(mark_keys_kernel, masks * problem.q_len, 1 if problem.k <= 64 else 4, given | marking),
            launch(list_tiles_kernel, masks * common["row_tiles"], COPY_WARPS, given | listing),
            launch(
                pack_keys_kernel, masks * problem.sharing * problem.key_tiles * TILE_BITMASKS.value, COPY_WARPS, given
            ),
        ]
        yield masks * problem.sharing, given


def forward_steps(op: OverChosenKeys, problem: AttentionProblem, config: Any, scratch: Scratch) -> list[Step]:
    steps: list[Step] = []
    for sequences, common in _rounds(op, problem, config, steps, scratch):
        programs = sequences * common["row_tiles"]
        steps.append(launch(masked_forward_kernel, programs, config.warps, common, stages=config.stages))
    return steps


def backward_steps(op: OverChosenKeys, problem: AttentionProblem, config: Any, scratch: Scratch) -> list[Step]:
    totals = Totals.take(problem, problem.key_width, problem.both_widths, scratch) if op.spec("key_grad") else None
    steps: list[Step] = []
    for sequences, common in _rounds(op, problem, config, steps, scratch):
        first_key = common["first_mask"] * problem.sharing * problem.n
        common["totals_ptr"] = totals.matrix.buffer.after(first_key * problem.both_widths) if totals else None
        for chunk in _chunks(op, problem, config, sequences, common["row_tiles"]):
            with scratch.borrowed():
                steps += _chunk_steps(problem, config, *chunk, common, scratch)
    return totals.around(steps, problem, common) if totals else steps


def _chunks(
    op: OverChosenKeys, problem: AttentionProblem, config: Masked, sequences: int, row_tiles: int
) -> Iterator[tuple[range, range]]:
    """Yields each chunk's sequences, and the row tiles that it takes of each."""
    coefficients = (
        2 * problem.key_tiles * KEY_TILE.value * bool(op.spec("key_grad") and not problem.recomputes_coefficients)
    )
    tile_bytes = config.rows * (coefficients + problem.both_widths) * problem.dtype.itemsize
    programs = clamp(MOST_COEFFICIENT_BYTES // tile_bytes, 1, problem.gpu.multiprocessors)
    programs = in_whole_waves(max(programs, _CHUNK_SCRATCH // tile_bytes), sequences * row_tiles, problem.gpu)
    op.chunk_starts(problem.batches * problem.kv_heads * row_tiles, programs)  # for its limit
    together = clamp(programs // min(_FEWEST_TILES, row_tiles), 1, sequences)
    together = ceil_div(sequences, ceil_div(sequences, together))
    tiles = min(programs // together, row_tiles)
    for first, end in itertools.product(range(0, sequences, together), range(row_tiles, 0, -tiles)):
        yield range(first, min(first + together, sequences)), range(max(end - tiles, 0), end)


def _chunk_steps(
    problem: AttentionProblem, config: Masked, sequences: range, tiles: range, common: dict[str, Any], scratch: Scratch
) -> list[Step]:
    programs = len(sequences) * len(tiles)
    packed = take_matrix(scratch, problem.dtype, programs * config.rows, problem.both_widths)
    common = common | {
        "packed_queries_ptr": packed.buffer,
        "query_desc": replace(packed, tile=(config.rows, problem.key_width)),
        "grad_desc": replace(packed, tile=(config.rows, problem.value_width)),
        **dict.fromkeys(("coefficients_ptr", "offsets_ptr", "shifts_ptr")),
        "first_row": 0,
        "first_sequence": sequences.start,
        "first_tile": tiles.start,
        "chunk_tiles": len(tiles),
        "first_position": tiles.start * config.rows,
        "positions": len(tiles) * config.rows,
        "PADDED_GROUP": problem.group,
        "IS_BY_MASK": True,
    }
    key_gradient = _by_recomputing if problem.recomputes_coefficients else _from_coefficients
    of_keys = [key_gradient(problem, len(sequences), packed, common, scratch)] if common["totals_ptr"] else []
    of_queries = launch(masked_backward_kernel, programs, config.warps, common, stages=config.stages)
    return [deltas_step(problem, len(sequences), common), of_queries, *of_keys]


def _from_coefficients(
    problem: AttentionProblem, sequences: int, packed: View, common: dict[str, Any], scratch: Scratch
) -> Step:
    """It also says in `common` where the coefficients go."""
    coefficients = take_matrix(scratch, problem.dtype, packed.shape[0] * problem.key_tiles * 2, KEY_TILE.value)
    common["coefficients_ptr"] = coefficients.buffer
    step, columns, stages = (64, 256, 7) if problem.dtype.itemsize == 2 else (32, 64, 3)
    if not problem.gpu.has_tma:
        step, stages = step // 2, 2
    step, columns = min(step, common["ROWS"]), min(problem.key_width, problem.value_width, columns)
    programs = sequences * problem.key_tiles * problem.both_widths // columns
    given = {
        "factors_desc": replace(packed, tile=(step, columns)),
        "coefficients_desc": replace(coefficients, tile=(step, KEY_TILE.value)),
        "row_lists_ptr": scratch.take(torch.int32, programs * common["chunk_tiles"]),
    }
    return launch(tile_totals_kernel, programs, 8 if columns == 256 else 4, common | given, stages=stages)


def _by_recomputing(
    problem: AttentionProblem, sequences: int, packed: View, common: dict[str, Any], scratch: Scratch
) -> Step:
    """It also says in `common` where the offsets and shifts go."""
    common |= {name: scratch.take(torch.float32, packed.shape[0]) for name in ("offsets_ptr", "shifts_ptr")}
    step, keys = min(64, common["ROWS"]), 64
    programs = sequences * problem.key_tiles * KEY_TILE.value // keys
    heights = {"query_desc": step, "grad_desc": step, "key_desc": keys, "value_desc": keys}
    given = {name: replace(common[name], tile=(height, common[name].tile[1])) for name, height in heights.items()}
    given["row_lists_ptr"] = scratch.take(torch.int32, programs * common["chunk_tiles"])
    return launch(recomputed_totals_kernel, programs, 4, common | given, stages=5)
