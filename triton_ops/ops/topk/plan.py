"""Turns top-k's problem and a config into launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops.core import gpu
from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, round_up
from triton_ops.core.op import only_if
from triton_ops.core.plan import (
    COPY_BLOCK,
    COPY_WARPS,
    Buffer,
    Number,
    Plan,
    Scratch,
    Step,
    TorchCall,
    launch,
    with_pdl,
)
from triton_ops.core.tensors import VECTOR_BYTES, Rows, as_bits, packed_rows, positions_grid, signed_like
from triton_ops.device.histogram import BUCKETS
from triton_ops.device.radix import GRAIN, OWN_KEYS, TALLY_SIZE
from triton_ops.ops.topk import configs
from triton_ops.ops.topk.configs import Block, Config, Drop, Nested, Prune, Radix, Sample, Selection, Tile
from triton_ops.ops.topk.kernels.block import block_kernel
from triton_ops.ops.topk.kernels.drop import drop_kernel
from triton_ops.ops.topk.kernels.listing import SUPERBLOCK, list_kernel, mark_kernel, threshold_kernel
from triton_ops.ops.topk.kernels.maxima import maxima_across_kernel, maxima_along_kernel
from triton_ops.ops.topk.kernels.nested import gather_kernel, renumber_kernel
from triton_ops.ops.topk.kernels.pack import pack_kernel
from triton_ops.ops.topk.kernels.prune import prune_kernel
from triton_ops.ops.topk.kernels.radix import clear_kernel, radix_collect_kernel, radix_count_kernel
from triton_ops.ops.topk.kernels.sample import ListLayout, sample_kernel
from triton_ops.ops.topk.kernels.sort import merge_kernel, permute_kernel, sort_keys_kernel, sort_runs_kernel
from triton_ops.ops.topk.kernels.tile import tile_kernel
from triton_ops.ops.topk.kernels.windows import padding_kernel, windows_kernel
from triton_ops.ops.topk.reference import unfilled_value

_MOST_SHARED_BYTES = 40 * 1024  # of the 48 KB that a kernel may declare
_ENOUGH_BUCKETS = 2048


class TopkBuffers(NamedTuple):
    """A selection's pointers, under the names of the kernels' parameters."""

    input_ptr: Buffer
    values_ptr: Buffer
    indices_ptr: Buffer
    lengths_ptr: Buffer | None = None
    # For a softmax, where `takes_partials` allows. See `device/softmax.py`.
    partials_ptr: Buffer | None = None
    inverse_temperature: Number | Buffer | None = None
    softcap: Number | None = None


def common_arguments(problem: Selection, buffers: TopkBuffers, **more: Any) -> dict[str, Any]:
    """Returns the arguments that any top-k kernel may take."""
    rows = {"src": problem.src, "dst": problem.dst, "lengths": problem.lengths, "k": problem.k}
    rows["positions"] = only_if(problem.finishes_windows, problem.k + problem.spare_positions)
    rows["UNFILLED_BITS"] = _unfilled_bits(problem) if problem.finishes_windows else None
    return {**buffers._asdict(), **rows, "ORDER": problem.order, "SORTED": problem.sorted, **more}


def smem_arguments(
    problem: Selection, width: int, warps: int, scratch: Scratch, reserved: int = 0, least: int = 0, runs: int = 0
) -> dict[str, Any]:
    """Sizes the shared memory in which to `finish` a list of `width` candidates, or to sort so many `runs` of a row.

    That part of the buffer follows so many `reserved` bytes, and has at `least` so many. See `device/smem.py`.
    """
    by_network = problem.sorts_by_network and not runs
    by_ranks = problem.sorted and not by_network

    def arguments(positions: int, buckets: int) -> dict[str, Any]:
        needed = max(problem.dtype.itemsize, 4) * positions + 4 * (buckets + 1) if by_ranks else 4 * positions
        nbytes = round_up(reserved + max(needed, least), VECTOR_BYTES)
        return {"SMEM_BYTES": nbytes, "WIDTH": positions, "BUCKETS": buckets if by_ranks else None}

    positions = width if by_network else max(width, WARP * warps)  # PTX that adds needs an entry for every thread
    buckets = positions * (4 if problem.is_latency_bound else 2)  # more take fewer rounds, and more registers
    shared = arguments(positions, max(min(buckets, _ENOUGH_BUCKETS), positions))
    if gpu.HAS_INLINE_SMEM and shared["SMEM_BYTES"] <= _MOST_SHARED_BYTES:
        return {**shared, "smem_fallback_ptr": None}
    smallest = arguments(width, width)
    fallback = scratch.take(torch.uint8, problem.rows * max(runs, 1) * smallest["SMEM_BYTES"], vectors=False)
    return {**smallest, "smem_fallback_ptr": fallback}


_BITMASK_WIDTH = 32  # items in a bitmask, and so the least that a block may hold


def tile_steps(problem: Selection, config: Tile, buffers: TopkBuffers) -> list[Step]:
    common = common_arguments(problem, buffers, BLOCK=ceil_pow2(problem.n), POSITIONS=ceil_pow2(problem.k))
    programs = ceil_div(problem.rows, config.rows)
    side = problem.side_by_side if config.rows >= problem.side_by_side and not buffers.partials_ptr else 1
    common |= {"ROWS": config.rows, "SPAN": config.span, "SIDE": side, "CHUNK": min(Tile.chunk(problem), config.span)}
    return [launch(tile_kernel, programs, config.warps, common)]


def _lanes(problem: Selection, block: int, warps: int) -> dict[str, int]:
    """Four lanes a winner make the bound tight, and two do for a list of 2 k. One a thread costs no more than fewer."""
    k, threads = ceil_pow2(problem.k), WARP * warps
    lanes = 2 * k if problem.most_listed > k > threads else 4 * k
    return {"BLOCK": block, "LANES": min(max(lanes, threads), block)}


def _block_registers(problem: Selection, per_thread: int, warps: int) -> int | None:
    """ptxas would take up to half as many again, so that fewer programs fit, which costs 10 to 35%."""
    if problem.dtype.itemsize == 2 and not problem.sorted and warps >= 4:
        return {64: 64, 128: 96 if problem.compares_pairs else None}.get(per_thread)
    if problem.dtype.itemsize != 4 or warps == MAX_WARPS or problem.most_listed > 4 * WARP * warps:
        return None
    return {64: 128, 128: 168}.get(per_thread)


def block_steps(problem: Selection, config: Block, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    block, threads = max(ceil_pow2(problem.n), _BITMASK_WIDTH), WARP * config.warps
    smem: dict[str, Any] = {"smem_fallback_ptr": None, "SMEM_BYTES": None, "BUCKETS": None, "WIDTH": block}
    if problem.lists_only_winners:
        smem = smem_arguments(problem, WARP, config.warps, scratch, least=2 * ceil_pow2(problem.k))
        smem["WIDTH"] = max(ceil_pow2(problem.k), threads)
    elif not (problem.sorts_by_network and problem.most_listed >= block):
        smem = smem_arguments(problem, problem.most_listed, config.warps, scratch)
    is_listed = bool(smem["SMEM_BYTES"]) and smem["WIDTH"] < block
    if problem.sorted and not is_listed:
        buffers = buffers._replace(input_ptr=replace(buffers.input_ptr, alignment=0))  # see `Scratch.take`
    common = common_arguments(problem, buffers, **_lanes(problem, block, config.warps), **smem)
    common["ONLY_WINNERS"] = problem.lists_only_winners
    limit = None if problem.lists_only_winners else _block_registers(problem, block // threads, config.warps)
    return [launch(block_kernel, problem.rows, config.warps, common, max_registers=limit)]


def take_maxima(problem: Selection, chunk: int, scratch: Scratch) -> Buffer:
    return scratch.take(problem.key_dtype, problem.rows * problem.chunks(chunk))


def maxima_step(problem: Selection, config: Prune | Nested, buffers: TopkBuffers, maxima: Buffer) -> Step:
    chunks = problem.chunks(config.chunk)
    common = common_arguments(problem, buffers, maxima_ptr=maxima, chunks=chunks, CHUNK=config.chunk)
    if not problem.src.lie_across:
        programs = problem.rows * ceil_div(chunks, config.group)
        return launch(maxima_along_kernel, programs, COPY_WARPS, common, GROUP=config.group)
    rows = min(ceil_pow2(problem.rows), 2 * WARP)
    group = COPY_WARPS * WARP * problem.side_by_side // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(chunks, group)
    return launch(maxima_across_kernel, programs, COPY_WARPS, common, GROUP=group, ROWS=rows, SIDE=problem.side_by_side)


def _prune_registers(problem: Selection, config: Prune, width: int) -> int | None:
    """Unless enough programs fit on a multiprocessor, no other row's loads hide one's selection."""
    threads = WARP * config.warps
    if problem.dtype.itemsize == 8:
        return None
    if problem.lengths and config.warps == MAX_WARPS:
        return 64
    if config.split or config.keys(problem) > 64 * threads:
        return None
    if problem.is_latency_bound:
        return 128
    return 64 if config.keys(problem) <= 32 * threads and width <= 2 * threads else None


def prune_steps(problem: Selection, config: Prune, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    chosen = max(ceil_pow2(problem.k), _BITMASK_WIDTH // config.chunk, 8)
    maxima = take_maxima(problem, config.chunk, scratch) if config.split else None
    block = max(config.block(problem), _BITMASK_WIDTH)
    smem = smem_arguments(problem, problem.most_listed, config.warps, scratch, reserved=2 * chosen)
    common = common_arguments(problem, buffers, maxima_ptr=maxima, **smem)
    common |= _lanes(problem, block, config.warps)
    common |= {"chunks": problem.chunks(config.chunk), "CHUNK": config.chunk, "CHOSEN": chosen}
    limit = _prune_registers(problem, config, smem["WIDTH"])
    group = None if config.split else min(config.group, block)
    step = launch(prune_kernel, problem.rows, config.warps, common, max_registers=limit, GROUP=group)
    return [maxima_step(problem, config, buffers, maxima), step] if maxima else [step]


class _Lists(NamedTuple):
    """Each row's candidates. See `kernels/threshold.py`."""

    columns_ptr: Buffer | None = None
    candidates_ptr: Buffer | None = None
    totals_ptr: Buffer | None = None
    capacity: int = 0


_WHOLE_ROWS = _Lists()


def sample_steps(problem: Selection, config: Sample, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    # Unless each thread loads a whole vector, Triton 3.6 may pick a layout whose reductions it gets wrong.
    config = replace(
        config, group=max(config.group, WARP * (COPY_WARPS if config.split else config.warps) * problem.vector)
    )
    rows, capacity = problem.rows, config.capacity(problem)
    column_dtype = torch.int32 if config.split else problem.column_dtype
    list_bytes = capacity * (problem.dtype.itemsize + column_dtype.itemsize) + 2 * ceil_pow2(problem.k)
    in_smem = gpu.HAS_INLINE_SMEM and not (config.split or problem.sorted) and list_bytes <= _MOST_SHARED_BYTES
    vectors = not (config.split or in_smem) and (problem.sorted_width or 0) < capacity
    columns, candidates = (
        None if in_smem else scratch.take(dtype, rows * capacity, vectors) for dtype in (column_dtype, problem.dtype)
    )
    lists = _Lists(columns, candidates, scratch.take(torch.int32, rows) if config.split else None, capacity)
    # The launches of a split one load vectors from any row, so one compilation serves every alignment.
    reading = {"src": problem.src.as_unaligned(), "input_ptr": replace(buffers.input_ptr, alignment=0)}
    given = lists._asdict() | (reading if config.split else {})
    listing = _listing(problem, config, common_arguments(problem, buffers, **given), scratch) if config.split else []
    if config.ends_in_radix(problem):
        # More segments than a list needs, for the rare row that has none.
        radix = Radix(clamp(2 * problem.multiprocessors // rows, 1, 256), config.warps)
        return listing + radix_steps(problem, radix, buffers, scratch, lists)

    items = ceil_pow2(problem.k) if in_smem else capacity  # see `_append`
    smem = smem_arguments(problem, problem.sorted_width or WARP, config.warps, scratch, least=2 * items)
    listed = packed_rows(rows, capacity, problem.vector if vectors else 1)
    layout = ListLayout(capacity, TRITON_DTYPES[problem.dtype], tl.uint16 if column_dtype.itemsize == 2 else tl.uint32)
    common = common_arguments(problem, buffers, **given, **smem, lists=listed, LIST=layout, RUN=config.run)
    common["SAMPLE"] = None if config.split else config.size
    group = config.group
    if config.split:  # if it were the capacity, Triton would lay the list out as a row's vectors, at great cost
        group = WARP * config.warps * (8 if capacity == 16 * WARP * config.warps else 16)
    limit = _sample_registers(problem, config)
    selecting = launch(sample_kernel, rows, config.warps, common, max_registers=limit, GROUP=group)
    return [*listing, selecting]


def _sample_registers(problem: Selection, config: Sample) -> int | None:
    """ptxas may spend 240 on the paths for a bad threshold."""
    threads = WARP * config.warps
    if config.split or problem.dtype.itemsize == 8 or config.warps < 4:
        return None
    is_light = max(config.capacity(problem), config.group) <= 32 * threads
    return 80 if is_light and not problem.sorted and config.warps < MAX_WARPS else 128


def _listing(problem: Selection, config: Sample, common: dict[str, Any], scratch: Scratch) -> list[Step]:
    rows, extent, superblock = problem.rows, problem.n + problem.max_skew, SUPERBLOCK.value
    # Short segments fill the GPU and share out a sorted row's candidates. Long ones add up fewer counts.
    segment = max(
        clamp(ceil_pow2(rows * problem.n) // 2048, 4096, 16384), ceil_pow2(extent) // superblock**2, config.group
    )
    segments = ceil_div(extent, segment)
    superblocks, per_segment = ceil_div(segments, superblock), segment // 32
    thresholds = scratch.take(problem.key_dtype, rows)
    bitmasks = scratch.take(torch.uint32, rows * segments * per_segment)
    cuts, counts, superblock_counts = (scratch.take(torch.int32, rows * each) for each in (1, segments, superblocks))
    common |= {"thresholds_ptr": thresholds, "cuts_ptr": cuts, "bitmasks_ptr": bitmasks}
    common |= {"counts_ptr": counts, "superblock_counts_ptr": superblock_counts, "segments": segments}
    warps = clamp(config.size // (32 * WARP), 1, MAX_WARPS)
    listing_programs = rows * superblocks * min(segments, superblock)
    guessing = launch(
        threshold_kernel, rows, warps, common, superblocks=superblocks, SAMPLE=config.size, RUN=config.run
    )
    return [
        replace(guessing, forbids_pdl=True),  # so that the input is complete for `mark_kernel`, which reads it early
        launch(mark_kernel, rows * segments, COPY_WARPS, common, groups=segment // config.group, GROUP=config.group),
        launch(list_kernel, listing_programs, COPY_WARPS, common, BITMASKS=per_segment, STEP=2 * per_segment),
    ]


def radix_steps(
    problem: Selection, config: Radix, buffers: TopkBuffers, scratch: Scratch, lists: _Lists = _WHOLE_ROWS
) -> list[Step]:
    steps, common = tallying_steps(problem, config, buffers, scratch, lists)
    programs, threads = problem.rows * common["segments"], WARP * config.warps
    return [*steps, launch(radix_collect_kernel, programs, config.warps, common, STEP=8 * threads)]


def tallying_steps(
    problem: Selection,
    config: Radix,
    buffers: TopkBuffers,
    scratch: Scratch,
    lists: _Lists = _WHOLE_ROWS,
    ranks: Buffer | None = None,
    notes_nans: bool = False,
) -> tuple[list[Step], dict[str, Any]]:
    """The launches that find the k-th key, or that of each row's own rank, and the arguments for what follows them."""
    threads, width = WARP * config.warps, problem.dtype.itemsize
    block = threads * (16 if lists.totals_ptr or width == 8 or not problem.src.is_aligned else 32)
    segments = min(
        config.segments, ceil_div(problem.n, 32768 if problem.has_scratch_limit and not ranks else GRAIN.value)
    )
    programs, counters = problem.rows * segments, problem.rows * width * BUCKETS.value
    own = scratch.take(torch.uint64 if width == 8 else torch.uint32, programs * OWN_KEYS.value)
    tallies = scratch.take(torch.int32, programs * TALLY_SIZE.value)
    row_tallies = scratch.take(torch.int32 if problem.n < 2**31 else torch.int64, counters + problem.rows * notes_nans)
    common = common_arguments(problem, buffers, **lists._asdict(), own_ptr=own, tallies_ptr=tallies, segments=segments)
    common |= {"row_tallies_ptr": row_tallies, "SEGMENTS": max(ceil_pow2(config.segments), 128), "BLOCK": block}
    common |= {"ranks_ptr": ranks, "nans_ptr": row_tallies.after(counters) if notes_nans else None}
    cleared, (first, *others) = row_tallies.numel, reversed(range(width))
    clearing = {"counters_ptr": row_tallies, "total": cleared, "BLOCK": COPY_BLOCK}
    return [
        launch(clear_kernel, ceil_div(cleared, COPY_BLOCK), COPY_WARPS, clearing),
        launch(radix_count_kernel, programs, config.warps, common, byte=first),
        *(launch(radix_count_kernel, programs, config.warps, common, byte=byte, nans_ptr=None) for byte in others),
    ], common


_SHORTEST_RUN = 512
_MOST_MERGED = {1: 2**13, 2: 2**17, 4: 2**17, 8: 2**19}  # by the bytes of an element


def merges(problem: Selection) -> bool:
    """Whether merging beats `torch.sort`. That takes a pass for each byte, and merging one for each doubling."""
    return problem.k <= _MOST_MERGED[problem.dtype.itemsize]


def take_winners(problem: Selection, scratch: Scratch) -> tuple[Buffer, Buffer]:
    """Takes scratch memory for the winners' values and columns."""
    total = problem.rows * problem.k
    return scratch.take(problem.dtype, total, vectors=False), scratch.take(problem.column_dtype, total, vectors=False)


def merge_sort_steps(
    problem: Selection, winners: tuple[Buffer, Buffer] | None, buffers: TopkBuffers, scratch: Scratch
) -> list[Step]:
    """Sorts `winners` that are in index order, or else whole rows."""
    rows, k, packed = problem.rows, problem.k, packed_rows(problem.rows, problem.k)
    run = clamp(ceil_pow2(k), _SHORTEST_RUN, problem.widest_sort)
    programs, warps, passes = rows * ceil_div(k, run), run // (8 * WARP), (ceil_div(k, run) - 1).bit_length()
    # The passes go back and forth between two pairs of buffers, and the last one writes the result.
    pairs = [take_winners(problem, scratch)] if passes else []
    pairs += [winners or take_winners(problem, scratch)] if passes > 1 else []
    targets = [(*pairs[each % 2], packed) for each in range(passes)]
    targets.append((buffers.values_ptr, buffers.indices_ptr, problem.dst))
    into = [dict(zip(("values_ptr", "indices_ptr", "dst"), each, strict=True)) for each in targets]

    values, columns = winners or (replace(buffers.input_ptr, alignment=0), None)  # see `Scratch.take`
    common = common_arguments(problem, buffers, input_ptr=values, columns_ptr=columns, BLOCK=COPY_BLOCK)
    common |= {"src": packed, "lengths_ptr": None, "lengths": None} if winners else {}
    smem = smem_arguments(problem, run, warps, scratch, runs=ceil_div(k, run))
    steps: list[Step] = [launch(sort_runs_kernel, programs, warps, common | smem | into[0])]
    for each, (runs, columns, _) in enumerate(targets[:-1]):
        given = {"runs_ptr": runs, "columns_ptr": columns, "run": run << each, **into[each + 1]}
        steps.append(launch(merge_kernel, rows * ceil_div(k, COPY_BLOCK), COPY_WARPS, common | given))
    return steps


def torch_sort_steps(
    problem: Selection, winners: tuple[Buffer, Buffer], buffers: TopkBuffers, scratch: Scratch
) -> list[Step]:
    rows, k = problem.rows, problem.k
    if k >= 2**31:
        raise RuntimeError(f"topk: k = {k} is too many to sort: the limit is 2**31 - 1, unless sorted=False")
    total, key_type, block = rows * k, signed_like(problem.dtype), 4 * COPY_BLOCK
    keys, sorted_keys, order = (scratch.take(dtype, total) for dtype in (key_type, key_type, torch.int64))
    common = common_arguments(problem, buffers, columns_ptr=winners[1], keys_ptr=keys, order_ptr=order)
    common |= {"winners_ptr": replace(winners[0], alignment=keys.alignment)}
    return [
        launch(sort_keys_kernel, ceil_div(total, block), COPY_WARPS, common, total=total, BLOCK=block),
        TorchCall(_sort_rows, (keys, sorted_keys, order, k)),
        launch(permute_kernel, rows * ceil_div(k, COPY_BLOCK), COPY_WARPS, common, BLOCK=COPY_BLOCK),
    ]


def _sort_rows(keys: torch.Tensor, sorted_keys: torch.Tensor, order: torch.Tensor, k: int) -> None:
    torch.sort(keys.view(-1, k), dim=1, stable=True, out=(sorted_keys.view(-1, k), order.view(-1, k)))


_WIDE_BLOCK = 4 * COPY_BLOCK


def plan_topk(problem: Selection, config: Config, buffers: TopkBuffers, starts_ptr: Buffer | None) -> Plan:
    scratch, steps = Scratch(), []
    if problem.starts:
        clamping, problem, buffers = _clamp_windows(problem, problem.starts, starts_ptr, buffers, scratch)
        steps.append(clamping)
    return Plan(config, tuple(with_pdl([*steps, *topk_steps(problem, config, buffers, scratch)])), scratch.nbytes)


def scratch_bytes(problem: Selection, config: Config) -> int:
    unplaced = Buffer(problem.dtype)
    buffers = TopkBuffers(unplaced, unplaced, unplaced, problem.lengths and unplaced)
    return plan_topk(problem, config, buffers, unplaced).scratch_bytes


def _clamp_windows(
    problem: Selection, given: Rows, starts_ptr: Buffer | None, buffers: TopkBuffers, scratch: Scratch
) -> tuple[Step, Selection, TopkBuffers]:
    """Adds the launch that clamps the windows. From then on, the rows of `src` begin at their starts."""
    starts, lengths = (scratch.take(torch.int64, problem.rows, vectors=False) for _ in range(2))
    pointers = {"starts_ptr": starts_ptr, "clamped_starts_ptr": starts, "clamped_lengths_ptr": lengths}
    common = common_arguments(problem, buffers, **pointers, starts=given, n=problem.n, BLOCK=COPY_BLOCK)
    clamped = packed_rows(problem.rows, 1)
    return (
        launch(windows_kernel, ceil_div(problem.rows, COPY_BLOCK), COPY_WARPS, common),
        replace(problem, src=problem.src._replace(starts=starts), lengths=clamped, starts=None),
        buffers._replace(lengths_ptr=lengths),
    )


def topk_steps(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    if not config.fits(problem):
        raise ValueError(f"config {config} cannot take k = {problem.k} of n = {problem.n} {problem.dtype} elements")
    if problem.side_by_side > 1:
        buffers = buffers._replace(input_ptr=replace(buffers.input_ptr, alignment=VECTOR_BYTES))
    if problem.lengths and not _ends_with_a_program_a_row(problem, config):
        return with_pdl([*_steps(problem, config, buffers, scratch), _padding(problem, buffers)])
    return with_pdl(_steps(replace(problem, finishes_windows=bool(problem.lengths)), config, buffers, scratch))


def _ends_with_a_program_a_row(problem: Selection, config: Config) -> bool:
    """Whether the last launch reads the rows where they are, and writes each one's result from one program."""
    if not isinstance(config, Block | Prune | Sample) or _packs(problem, config):
        return False
    if problem.sorted:
        return configs.can_sort(config, problem)
    return not (isinstance(config, Sample) and config.ends_in_radix(problem))


def takes_partials(problem: Selection, config: Config) -> bool:
    """Whether the algorithm can take a softmax's partials as it reads a row. A `Prune` must be split."""
    return isinstance(config, Tile | Block) or not (isinstance(config, Sample | Radix | Drop) or problem.src.lie_across)


def _unfilled_bits(problem: Selection) -> int:
    worst = unfilled_value(problem.dtype, problem.order.largest, "abs" if problem.order.by_abs else "value")
    return int(as_bits(torch.tensor(worst, dtype=problem.dtype, device="cpu"))) % 256**problem.dtype.itemsize


def _padding(problem: Selection, buffers: TopkBuffers) -> Step:
    dst = problem.dst._replace(length=problem.k + problem.spare_positions)
    programs, sizes = positions_grid(dst, positions=2048)  # most programs have nothing to write
    common = common_arguments(problem, buffers, **sizes)
    return launch(padding_kernel, programs, COPY_WARPS, common, dst=dst, UNFILLED_BITS=_unfilled_bits(problem))


def _steps(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    if isinstance(config, Tile):
        return tile_steps(problem, config, buffers)
    if isinstance(config, Nested):
        return _nested(problem, config, buffers, scratch)
    if isinstance(config, Drop):
        return _drop(problem, config, buffers, scratch)
    if _packs(problem, config):
        return _pack_then_select(problem, config, buffers, scratch)
    if problem.sorted and not configs.can_sort(config, problem):
        return _select_then_sort(problem, config, buffers, scratch)
    if isinstance(config, Block):
        return block_steps(problem, config, buffers, scratch)
    if isinstance(config, Prune):
        return prune_steps(problem, config, buffers, scratch)
    if isinstance(config, Sample):
        return sample_steps(problem, config, buffers, scratch)
    return radix_steps(problem, config, buffers, scratch)


def _packs(problem: Selection, config: Config) -> bool:
    """Whether strided rows are first copied to contiguous ones. `Sample` reads no others."""
    if isinstance(config, Sample):
        return not problem.src.is_contiguous
    pays = problem.src.lie_across and problem.rows * problem.n >= 2**20
    return pays and isinstance(config, Block | Radix) and not problem.has_scratch_limit


def _pack_then_select(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    packing, packed, copy = pack_step(problem, buffers, scratch)
    return [packing, *_steps(replace(problem, src=packed), config, buffers._replace(input_ptr=copy), scratch)]


def pack_step(problem: Selection, buffers: TopkBuffers, scratch: Scratch) -> tuple[Step, Rows, Buffer]:
    """The launch that copies the rows to contiguous ones, and where those are."""
    copy = scratch.take(problem.dtype, problem.rows * problem.n)
    packed = packed_rows(problem.rows, problem.n, problem.vector)
    rows = 1 if not problem.src.lie_across else max(8, problem.side_by_side) if problem.rows <= 16 else 64
    width = _WIDE_BLOCK * (2 if problem.dtype.itemsize < 4 and problem.side_by_side > 1 else 1) // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(problem.n, width)
    common = common_arguments(problem, buffers, SIDE=problem.side_by_side)
    packing = launch(pack_kernel, programs, COPY_WARPS, common, packed_ptr=copy, packed=packed, ROWS=rows, WIDTH=width)
    return packing, packed, copy


def _nested(problem: Selection, config: Nested, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    rows, k = problem.rows, problem.k
    maxima = take_maxima(problem, config.chunk, scratch)
    best_maxima, chosen = scratch.take(maxima.dtype, rows * k), scratch.take(torch.int64, rows * k)
    among_maxima, among_candidates = problem.among_maxima(config.chunk), problem.among_candidates(config.chunk)
    width = among_candidates.n
    candidates = scratch.take(problem.dtype, rows * width)
    common = common_arguments(problem, buffers, chunks_ptr=chosen, CHUNK=config.chunk, BLOCK=COPY_BLOCK)
    final = TopkBuffers(candidates, buffers.values_ptr, buffers.indices_ptr)
    gathering = rows * ceil_div(width, COPY_BLOCK)
    return [
        maxima_step(problem, config, buffers, maxima),
        *_steps(among_maxima, configs.choose_config(among_maxima), TopkBuffers(maxima, best_maxima, chosen), scratch),
        launch(gather_kernel, gathering, COPY_WARPS, common, candidates_ptr=candidates, candidates=width),
        *_steps(among_candidates, configs.choose_config(among_candidates), final, scratch),
        launch(renumber_kernel, rows * ceil_div(k, COPY_BLOCK), COPY_WARPS, common),
    ]


def _drop(problem: Selection, config: Drop, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    rows, steps, losers = 1, [], None
    if problem.k < problem.n:
        worst = problem.among_losers()
        values, losers = (scratch.take(dtype, worst.rows * worst.k) for dtype in (problem.dtype, torch.int32))
        last_column = replace(buffers.input_ptr.after(problem.n - 1), alignment=0)
        steps = _steps(worst, configs.choose_config(worst), TopkBuffers(last_column, values, losers), scratch)
    elif problem.src.lie_across:
        rows = min(ceil_pow2(problem.rows), 2 * WARP, config.block)
    else:
        rows = max(config.block // ceil_pow2(problem.k), 1)
    width = config.block // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(problem.k, width)
    common = common_arguments(problem, buffers, losers_ptr=losers, ROWS=rows, WIDTH=width)
    return [*steps, launch(drop_kernel, programs, COPY_WARPS, common, ACROSS=problem.src.lie_across)]


def _select_then_sort(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    """Selects in index order, so that a stable sort sends ties to the lowest index."""
    keeps_config = buffers.partials_ptr is not None  # whose kernel takes them
    if problem.k == problem.n and merges(problem) and not keeps_config:
        return merge_sort_steps(problem, None, buffers, scratch)
    values, columns = winners = take_winners(problem, scratch)
    unsorted = replace(problem, dst=packed_rows(problem.rows, problem.k), sorted=False)
    config = configs.choose_config(unsorted) if unsorted.has_few_losers and not keeps_config else config
    with scratch.borrowed():
        selecting = _steps(unsorted, config, buffers._replace(values_ptr=values, indices_ptr=columns), scratch)
    return selecting + (merge_sort_steps if merges(problem) else torch_sort_steps)(problem, winners, buffers, scratch)
