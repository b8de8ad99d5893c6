"""The indexer's launches: for each chunk of queries, their scores and then a top-k."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from triton_ops.core.integers import ceil_div, clamp, round_up
from triton_ops.core.plan import (
    COPY_BLOCK,
    COPY_WARPS,
    MAX_PROGRAMS,
    Buffer,
    Plan,
    Scratch,
    Step,
    View,
    launch,
    with_pdl,
)
from triton_ops.core.tensors import (
    VECTOR_BYTES,
    Rows,
    in_order,
    in_vectors,
    make_rows,
    packed_rows,
)
from triton_ops.device.keys import Order
from triton_ops.ops.common.queries import batch_rows, in_whole_waves
from triton_ops.ops.indexer.base import Indexer
from triton_ops.ops.indexer.configs import MOST_SCRATCH, Indexing, Tiles
from triton_ops.ops.indexer.kernels.hidden import drop_hidden_kernel
from triton_ops.ops.indexer.kernels.scores import scores_kernel
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.configs import Config
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.plan import topk_steps
from triton_ops.ops.topk.problem import Selection

_LEAST_SHARE = 8  # tiles of keys, which repay a program's loading of its queries


def operand_arguments(op: Indexer, problem: Indexing) -> dict[str, Any]:
    """Returns the arguments that describe the indexer's operands."""
    queries, vector = in_vectors(op.query), in_vectors(op.key).align.value
    keys = make_rows(problem.d, op.key.strides[-1], [problem.n], [op.key.strides[-2]], vector)
    return {
        **op.visibility_arguments(),
        **op.pointers("weights"),
        "query_ptr": op.buffer("query", queries),
        "key_ptr": op.buffer("key", keys),
        "queries": queries,
        "keys": keys,
        "batches": batch_rows(op.key, 2, op.leading, vector),
        "weights": op.weights and in_order(op.weights),
        "q_len": problem.q_len,
        "HEADS": problem.heads,
        "RELU": op.relu,
        "BLOCK": problem.block,
        "IN_TF32": problem.in_tf32,
    }


def tile_arguments(problem: Indexing, config: Tiles) -> dict[str, int]:
    width = problem.width(config)
    sizes = {"QUERIES": config.queries, "KEYS": config.keys, "SPACING": problem.spacing(config.keys)}
    return sizes | {"WIDTH": width, "K_STEPS": ceil_div(problem.d, width)}


def _key_arguments(problem: Indexing, config: Tiles, common: dict[str, Any]) -> dict[str, Any]:
    """Gives the keys as a TMA descriptor if those of all batches are rows of one matrix, and else as a pointer."""
    keys, batches, pointer = common["keys"], common["batches"], common["key_ptr"]
    (stride,), is_wide = keys.strides, keys.align.value * problem.dtype.itemsize == VECTOR_BYTES
    suits = problem.gpu.has_tma and problem.dtype.itemsize == 2 and is_wide and common["SPACING"] == problem.block
    if not suits or stride * keys.align.value < problem.d or any(each % stride for each in batches.strides):
        return {"key": pointer}
    in_keys = make_rows(1, 1, batches.sizes, [each // stride for each in batches.strides])
    height = problem.n + sum((size - 1) * step for size, step in zip(in_keys.sizes, in_keys.strides, strict=True))
    matrix = View(pointer, (height, problem.d), (stride * keys.align.value, 1), (config.keys, common["WIDTH"]))
    return {"key": matrix, "batches": in_keys} if height < 2**30 else {"key": pointer}


def _chunks(op: Indexer, problem: Indexing, config: Tiles) -> Iterator[tuple[range, range]]:
    """Yields each chunk's tiles and its rows. A tile's queries are all of one batch."""
    tiles_per_batch = ceil_div(problem.q_len, config.queries)
    total, most_rows = problem.batches * tiles_per_batch, min(config.chunk, MOST_SCRATCH // problem.row_bytes)
    size = in_whole_waves(max(most_rows // min(config.queries, problem.q_len), 1), total, problem.gpu)

    def row_of(tile: int) -> int:
        return tile // tiles_per_batch * problem.q_len + tile % tiles_per_batch * config.queries

    for first in op.chunk_starts(total, size):
        tiles = range(first, min(first + size, total))
        yield tiles, range(row_of(tiles.start), row_of(tiles.stop))


def plan_indexer(op: Indexer, problem: Indexing, config: Tiles) -> Plan:
    common = operand_arguments(op, problem) | tile_arguments(problem, config)
    common |= _key_arguments(problem, config, common)
    chunks, scratch, multiprocessors = list(_chunks(op, problem, config)), Scratch(), problem.gpu.multiprocessors
    together = max(config.keys // common["SPACING"], 1)  # a tile stores so many blocks, even past the last
    height, stride = max(len(rows) for _, rows in chunks), round_up(problem.blocks, max(together, 32))
    scores = scratch.take(torch.uint32 if problem.has_mask else torch.float32, height * stride)
    starts, lengths = (scratch.take(torch.int64, height, vectors=False) for _ in range(2))
    common |= {"scores_ptr": scores, "block_starts_ptr": starts, "block_lengths_ptr": lengths}
    src = make_rows(round_up(problem.blocks, 4), 1, [height], [stride], 4)
    src = src.as_unaligned()._replace(starts=starts) if problem.has_starts else src
    selection = _selection(problem, src, scores.dtype)
    topk_config = choose_config(selection)  # for all chunks, which then share its compilations
    most_parts = min(ceil_div(problem.blocks, together), MAX_PROGRAMS[1])
    steps: list[Step] = []
    for tiles, rows in chunks:
        grid = (len(tiles), clamp(config.programs * multiprocessors // len(tiles), 1, most_parts))
        given = {"dst": packed_rows(len(rows), stride), "first_row": rows.start, "last_tile": tiles[-1]}
        given["least_share"] = _LEAST_SHARE if len(tiles) >= multiprocessors else 1
        scoring = launch(scores_kernel, grid, config.warps, common | given, stages=config.stages)
        steps.append(replace(scoring, forbids_pdl=True))  # it would not fit beside the top-k before it
        with scratch.borrowed():
            steps += _choosing(op, problem, selection, topk_config, rows, scores.aligned_for(src), lengths, scratch)
    return Plan(config, tuple(with_pdl(steps)), scratch.nbytes)


def _selection(problem: Indexing, src: Rows, dtype: torch.dtype) -> Selection:
    """The top-k of the largest chunk. Under a key mask its winners go to scratch memory, and else to the results."""
    taken = min(problem.k, problem.blocks)
    positions = taken if problem.has_mask else problem.k
    dst, lengths = make_rows(taken, 1, [src.total], [positions]), packed_rows(src.total, 1)
    selection = Selection(dtype, src, dst, Order(), problem.sorted, problem.gpu.multiprocessors, lengths)
    return replace(selection, index_dtype=torch.int32, spare_positions=positions - taken)


def _choosing(
    op: Indexer,
    problem: Indexing,
    largest: Selection,
    config: Config,
    rows: range,
    scores: Buffer,
    lengths: Buffer,
    scratch: Scratch,
) -> list[Step]:
    """Takes the top-k of a chunk, which may have fewer rows than the `largest`."""
    count, taken = len(rows), largest.k
    selection = replace(largest, src=largest.src._replace(total=count), dst=largest.dst._replace(total=count))
    best, indices = (op.buffer(name).after(rows.start * problem.k) for name in ("scores", "indices"))
    if not problem.has_mask:
        return topk_steps(selection, config, TopkBuffers(scores, best, indices, lengths), scratch)
    ordered, columns = (scratch.take(dtype, count * taken, vectors=False) for dtype in (scores.dtype, torch.int32))
    steps = topk_steps(selection, config, TopkBuffers(scores, ordered, columns, lengths), scratch)
    given = {"ordered_ptr": ordered, "columns_ptr": columns, "scores_ptr": best, "indices_ptr": indices}
    return [
        *steps,
        launch(drop_hidden_kernel, count, COPY_WARPS, given, taken=taken, k=problem.k, BLOCK=2 * COPY_BLOCK),
    ]
