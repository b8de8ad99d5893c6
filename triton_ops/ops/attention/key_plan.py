"""The ways to the keys' gradient when gathering. See `kernels/key_gradients.py`.

Each prepares a chunk for the kernel that gives the queries' gradient, and afterwards adds the chunk to the totals.
"""

from dataclasses import replace

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2, round_up
from triton_ops.core.plan import COPY_WARPS, Scratch, Step, View, launch
from triton_ops.ops.attention.arguments import Totals
from triton_ops.ops.attention.configs import FEWEST_HEADS, LATENT_HEADS, AttentionProblem, Gather, Latent
from triton_ops.ops.attention.heuristic import adds_up_by_block
from triton_ops.ops.attention.kernels.key_gradients import block_totals_kernel, later_pieces_kernel, slot_terms_kernel
from triton_ops.ops.attention.lists import BYTES_TO_SORT, Chunk, list_bytes
from triton_ops.ops.common.matrices import take_matrix
from triton_ops.ops.sparse.plan import accumulating_steps

_CACHED_BYTES = 20 * 10**6  # of packed queries for a kv head, which then stay in the L2 cache
_PIECE_HEADS = 4096  # that one program adds up for a block


class _BySlot:
    """Each slot's term is written as a row. The two queries of a pair write one row for a key that both have."""

    def __init__(self, problem: AttentionProblem, padded_group: int, scratch: Scratch) -> None:
        d, dv = round_up(problem.d, 8), round_up(problem.dv, 8)
        self.problem, self.padded_group, self.width = problem, padded_group, d + dv * problem.has_value
        self.totals = Totals.take(problem, d * problem.has_value, self.width, scratch)
        self.has_pairs = problem.block == 1 and padded_group <= 64

    def most_rows(self, scratch_bytes: int) -> int:
        problem = self.problem
        of_a_list = _coefficient_bytes(problem, self.padded_group) + _term_bytes(problem, self.width)
        return scratch_bytes // (list_bytes(problem) * (1 + self.has_pairs) + problem.kv_heads * of_a_list)

    def prepare(self, chunk: Chunk) -> None:
        if self.has_pairs:
            chunk.pair_lists()
        chunk.find_deltas(self.padded_group)
        _take_coefficients(chunk, self.padded_group)

    def add(self, chunk: Chunk) -> None:
        problem, slots, heads = self.problem, chunk.lists * self.problem.list_length, 2 * self.padded_group
        terms = take_matrix(chunk.scratch, problem.dtype, slots, self.width)
        height, columns, stages = (64, 128, 4 if heads > 128 else 3) if problem.dtype.itemsize == 2 else (32, 32, 2)
        if not problem.gpu.has_tma:
            height, columns = height // 2, columns // 2
        coefficients = View(chunk.common["coefficients_ptr"], (slots, heads), (heads, 1), (height, ceil_pow2(heads)))
        given = chunk.common | {"coefficients_desc": coefficients, "terms_desc": replace(terms, tile=(height, columns))}
        given |= {"VALUE_COLUMN": self.totals.value_column, "COLUMN_TILES": (tiles := ceil_div(self.width, columns))}
        for together in (1, 2)[: 1 + self.has_pairs]:
            grid = (ceil_div(len(chunk.rows), together) * tiles, problem.kv_heads)
            chunk.steps.append(launch(slot_terms_kernel, grid, 4, given, stages=stages, TOGETHER=together))
        _add_terms(chunk, terms, self.totals)


class _InGluon:
    """The Gluon kernel writes the terms itself, where one program has all heads."""

    def __init__(self, problem: AttentionProblem, scratch: Scratch) -> None:
        self.problem = problem
        self.totals = Totals.take(problem, 0, problem.d, scratch)._replace(is_in_held_order=True)

    def most_rows(self, scratch_bytes: int) -> int:
        problem = self.problem
        return scratch_bytes // (list_bytes(problem) + problem.kv_heads * _term_bytes(problem, problem.d))

    def prepare(self, chunk: Chunk) -> None:
        chunk.find_deltas(self.problem.group)
        slots = chunk.lists * self.problem.list_length
        self.terms = take_matrix(chunk.scratch, self.problem.dtype, slots, self.problem.d)
        chunk.common["terms_ptr"] = self.terms.buffer

    def add(self, chunk: Chunk) -> None:
        _add_terms(chunk, self.terms, self.totals)


def _coefficient_bytes(problem: AttentionProblem, padded_group: int) -> int:
    """Those of a list."""
    return problem.list_length * 2 * padded_group * problem.dtype.itemsize


def _take_coefficients(chunk: Chunk, padded_group: int) -> None:
    count = chunk.lists * chunk.problem.list_length * 2 * padded_group
    chunk.common["coefficients_ptr"] = chunk.scratch.take(chunk.problem.dtype, count)


def _term_bytes(problem: AttentionProblem, width: int) -> int:
    """The scratch memory for a list's terms, for their sort, and for the sums of long runs."""
    return problem.list_length * (width * problem.dtype.itemsize + BYTES_TO_SORT + width // 16)


def _add_terms(chunk: Chunk, terms: View, totals: Totals) -> None:
    problem = chunk.problem
    chunk.find_targets(problem.list_length, block=1)
    targets, matrix = chunk.common["targets_ptr"], totals.of_batches(chunk.batches, problem)
    chunk.steps += accumulating_steps(
        terms, targets, matrix, len(chunk.rows), problem.gpu.multiprocessors, chunk.scratch
    )


class _ByBlock:
    """Each block gathers the queries that chose it."""

    def __init__(self, problem: AttentionProblem, padded_group: int, scratch: Scratch) -> None:
        self.problem, self.padded_group, self.width = problem, padded_group, problem.both_widths
        self.totals = Totals.take(problem, problem.key_width, self.width, scratch)

    def most_rows(self, scratch_bytes: int) -> int:
        problem, packed_bytes = self.problem, self.padded_group * self.width * self.problem.dtype.itemsize
        of_a_list = (
            _coefficient_bytes(problem, self.padded_group) + packed_bytes + piece_bytes(problem, self.padded_group)
        )
        cached = max(_CACHED_BYTES // packed_bytes, problem.gpu.multiprocessors)
        return min(scratch_bytes // (list_bytes(problem) + problem.kv_heads * of_a_list), cached)

    def prepare(self, chunk: Chunk) -> None:
        packed = chunk.scratch.take(self.problem.dtype, chunk.lists * self.padded_group * self.width)
        chunk.find_deltas(self.padded_group, packed)
        _take_coefficients(chunk, self.padded_group)

    def add(self, chunk: Chunk) -> None:
        problem, windows = self.problem, chunk.sort_by_block(piece_for(self.padded_group))
        is_half, later_pieces = problem.dtype.itemsize == 2, adding_pieces(chunk, windows, self.totals)
        keys = clamp(ceil_pow2(problem.block), 16, 128 if is_half else 32)
        columns = min(problem.key_width, problem.value_width, (256 if keys <= 32 else 128) if is_half else 64)
        rows, stages = (64, 3) if is_half and problem.gpu.has_tma else (32, 2)
        grid = (chunk.common["targets"] + windows, ceil_div(problem.block, keys), self.width // columns)
        given, warps = chunk.common | {"ROWS": rows, "KEYS": keys, "WIDTH": columns}, 8 if keys * columns > 8192 else 4
        chunk.steps += [launch(block_totals_kernel, grid, warps, given, stages=stages), later_pieces]


def key_gradient_for(
    problem: AttentionProblem, config: Gather | Latent, scratch: Scratch
) -> _BySlot | _ByBlock | _InGluon:
    if isinstance(config, Latent) and problem.group <= LATENT_HEADS:
        return _InGluon(problem, scratch)
    return (_ByBlock if adds_up_by_block(problem) else _BySlot)(problem, round_up(problem.group, FEWEST_HEADS), scratch)


def piece_for(group: int) -> int:
    """The entries in a piece of a block's run."""
    return max(floor_pow2(_PIECE_HEADS // group), 16)


def piece_bytes(problem: AttentionProblem, group: int) -> int:
    """The scratch memory for each list to sort its entries, and for the sums of later pieces."""
    of_a_piece = 4 * problem.block * problem.both_widths
    return problem.block_entries * (BYTES_TO_SORT + ceil_div(of_a_piece, piece_for(group)))


def adding_pieces(chunk: Chunk, windows: int, totals: Totals) -> Step:
    """Says where the pieces of the blocks' runs go, and returns the step that adds the later ones to the totals."""
    problem, matrix = chunk.problem, totals.of_batches(chunk.batches, chunk.problem)
    sums = chunk.scratch.take(torch.float32, windows * problem.block * matrix.shape[1])
    chunk.common |= {"totals_ptr": matrix.buffer, "sums_ptr": sums}
    keys, columns = min(ceil_pow2(problem.block), 16), min(problem.key_width, problem.value_width, 256)
    grid = (windows, ceil_div(problem.block, keys), matrix.shape[1] // columns)
    return launch(later_pieces_kernel, grid, COPY_WARPS, chunk.common, KEYS=keys, WIDTH=columns)
