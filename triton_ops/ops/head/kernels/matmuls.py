"""The two GEMMs that follow from the logits' gradient. They read from memory how many rows count.

    the input's gradient  = logit_grads   @ weight     has that many rows
    the weight's gradient = logit_grads.T @ input      has that many terms in each sum

A result of few tiles would leave much of the GPU idle, so its sums are cut into *splits* (split-K). Each split's
float32 tile is stored as a *partial sum*, below those of the tile's earlier splits. `round_sums_kernel` adds them in
that order.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.layout import column_pieces
from triton_ops.device.matmul import BLOCK_K, is_tma_descriptor, store_tile, swizzled_tile
from triton_ops.device.portable import dot_accumulate, pipelined_range
from triton_ops.device.rows import load_factors, load_rows, row_length, row_offset, tile_positions

ROW_TILE = tl.constexpr(128)
MOST_SPLITS = tl.constexpr(64)


@triton.jit
def _best_splits(row_tiles: tl.tensor, column_tiles: tl.tensor, capacity: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Weighs the waves of programs against the partial sums, of which there is space for `capacity` row tiles."""
    splits = 1 + tl.arange(0, MOST_SPLITS)
    waves = tl.cdiv(row_tiles * column_tiles * splits, tl.num_programs(0))
    time = tl.where((splits <= most) & (row_tiles * splits <= capacity), waves * (1 + splits / 128) / splits, 1e30)
    return tl.min(tl.where(time == tl.min(time), splits, MOST_SPLITS))


@triton.jit
def _store(result: tl.tensor, dst: Rows, top: tl.tensor, left: tl.tensor, x: tl.tensor, ADDS: tl.constexpr) -> None:
    if is_tma_descriptor(result):
        store_tile(result, top, left, x)
    else:
        pieces, row = column_pieces(x, 64), top + tl.arange(0, x.shape[0])[:, None]
        for at in tl.static_range(len(pieces)):
            columns, piece = left + at * 64 + tl.arange(0, 64)[None, :], pieces[at]
            pointers, exists = result + row_offset(dst, row) + columns, (row < dst.total) & (columns < row_length(dst))
            if ADDS:
                piece += tl.load(pointers, exists)
            tl.store(pointers, convert(piece, result.dtype.element_ty), exists)


@triton.jit
def gradient_matmul_kernel(
    logit_grads_desc: tl.tensor_descriptor,
    factor_desc: tl.tensor_descriptor,
    count_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    result: tl.tensor,
    splits_ptr: tl.tensor,
    dst: Rows,
    classes: tl.tensor,
    most_splits: tl.tensor,
    OF_WEIGHT: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """logit_grads (rows, classes), and the weight (classes, d) or the input (rows, d) as the factor -> result.

    With a `splits_ptr` it chooses the splits and stores their number there, and the result has the partial sums. It may
    multiply by the scalars `scale` and `upstream`. Both factors must be zeros from the count up to a multiple of
    `BLOCK_K` rows.
    """
    COLUMNS: tl.constexpr = factor_desc.block_shape[1]
    count = tl.load(count_ptr)
    row_tiles, terms = tl.cdiv(classes if OF_WEIGHT else count, ROW_TILE), count if OF_WEIGHT else classes
    column_tiles, splits = tl.cdiv(dst.length, COLUMNS), 1
    if splits_ptr is not None:
        splits = _best_splits(row_tiles, column_tiles, dst.total // ROW_TILE, most_splits)
        tl.store(splits_ptr, splits, tl.program_id(0) == 0)
    scale = 1.0 if scale_ptr is None else tl.load(scale_ptr) * tl.load(upstream_ptr)
    tiles, steps = row_tiles * column_tiles, tl.maximum(tl.cdiv(terms, splits * BLOCK_K), 1)
    tl.assume(steps > 0)
    end = tl.where(terms > 0, tiles * splits, 0) if ADDS else tiles * splits
    for program in pipelined_range(tl.program_id(0), end, tl.num_programs(0), flatten=True):
        split, tile = program // tiles, program % tiles
        row_tile, column_tile = swizzled_tile(tile, row_tiles, column_tiles)
        total = tl.zeros((ROW_TILE, COLUMNS), tl.float32)
        for step in pipelined_range(0, steps, 1, flatten=False):
            first = (split * steps + step) * BLOCK_K
            if OF_WEIGHT:  # nothing has been written to the later rows, and TMA gives zeros past the end
                first = tl.where(first < terms, first, 2**30)
                logit_grads = logit_grads_desc.load([first, row_tile * ROW_TILE]).T
            else:
                logit_grads = logit_grads_desc.load([row_tile * ROW_TILE, first])
            total = dot_accumulate(total, logit_grads, factor_desc.load([first, column_tile * COLUMNS]))
        _store(result, dst, (row_tile * splits + split) * ROW_TILE, column_tile * COLUMNS, total * scale, ADDS)


@triton.jit
def round_sums_kernel(
    sums_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    count_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    label_grads_ptr: tl.tensor,
    table_ptr: tl.tensor,
    result_ptr: tl.tensor,
    sums: Rows,
    row_scales: Rows,
    table: Rows,
    dst: Rows,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """sums (positions, d), or the partial sums of so many splits -> result (rows, d), scaled and rounded.

    With `sources`, each position goes back to its row, and an ignored row gets zeros. With `labels`, a row gains its
    label's row of the table, times the gradient of that logit. See `exponentials.py`.
    """
    position, columns = tile_positions(dst, ROWS, WIDTH)
    exists = position < dst.total
    row, counts = position, exists
    if sources_ptr is not None:
        row, counts = tl.load(sources_ptr + position, exists, other=0), position < tl.load(count_ptr)
    if splits_ptr is None:
        total = load_rows(sums_ptr, sums, position, columns, counts)
    else:
        total, splits, split = tl.zeros((ROWS, WIDTH), tl.float32), tl.load(splits_ptr), 0
        while split < splits:
            own = (position // ROW_TILE * splits + split) * ROW_TILE + position % ROW_TILE
            total += load_rows(sums_ptr, sums, own, columns, counts)
            split += 1
    if row_scales_ptr is not None:
        scale = tl.load(row_scales_ptr + row_offset(row_scales, row), counts, other=0.0)
        scale = scale if scale_ptr is None else scale * tl.load(scale_ptr)
        total = tl.where(total == 0, 0.0, total * scale)  # an ignored row's zeros stay, whatever comes from upstream
    if labels_ptr is not None:
        label = tl.load(labels_ptr + row, counts, other=-1)
        of_label = load_factors(table_ptr, table, label, columns, label >= 0, table_ptr.dtype.element_ty)
        total += tl.load(label_grads_ptr + row, counts, other=0.0) * of_label
    pointers, exists = result_ptr + row_offset(dst, row) + columns, exists & (columns < row_length(dst))
    if ADDS:
        total += tl.load(pointers, exists)
    tl.store(pointers, convert(total, result_ptr.dtype.element_ty), exists)


@triton.jit
def column_sums_kernel(
    logit_grads_ptr: tl.tensor,
    count_ptr: tl.tensor,
    result_ptr: tl.tensor,
    src: Rows,
    classes: tl.tensor,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """logit_grads (positions, classes) -> result (classes,), the sum of the rows that count: the bias's gradient."""
    columns, count, done = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH), tl.load(count_ptr), 0
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    while done < count:
        position = done + tl.arange(0, ROWS)[:, None]
        sums += convert(load_rows(logit_grads_ptr, src, position, columns[None, :], position < count), tl.float32)
        done += ROWS
    total = tl.sum(sums, 0)
    if ADDS:
        total += tl.load(result_ptr + columns, columns < classes)
        tl.debug_barrier()  # several threads may hold one element
    tl.store(result_ptr + columns, convert(total, result_ptr.dtype.element_ty), columns < classes)
