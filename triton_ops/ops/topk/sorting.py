"""The launches that sort the winners where the selecting kernel cannot."""

from dataclasses import replace

import torch

from triton_ops.core.device import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import Buffer, Scratch, Step, TorchCall, launch
from triton_ops.core.rows import packed_rows
from triton_ops.core.tensors import signed_like
from triton_ops.kernels.topk.merge import merge_kernel, sort_runs_kernel
from triton_ops.kernels.topk.reorder import permute_kernel, sort_keys_kernel
from triton_ops.ops.topk.configs import Selection
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS, TopkBuffers, common_arguments, room_arguments

_SHORTEST_RUN = 512
_MOST_MERGED = {1: 2**13, 2: 2**17, 4: 2**17, 8: 2**19}  # by the bytes of an element


def merges(problem: Selection) -> bool:
    """Or else `torch.sort` is faster. It takes a pass for each byte, where merging takes one for each doubling."""
    return problem.k <= _MOST_MERGED[problem.dtype.itemsize]


def take_winners(problem: Selection, scratch: Scratch) -> tuple[Buffer, Buffer]:
    """For their values and their columns."""
    total = problem.rows * problem.k
    return scratch.take(problem.dtype, total, vectors=False), scratch.take(problem.column_dtype, total, vectors=False)


def merge_sort_steps(
    problem: Selection, winners: tuple[Buffer, Buffer] | None, buffers: TopkBuffers, scratch: Scratch
) -> list[Step]:
    """Of `winners` in index order, or else of whole rows."""
    rows, k, packed = problem.rows, problem.k, packed_rows(problem.rows, problem.k)
    run = clamp(ceil_pow2(k), _SHORTEST_RUN, problem.widest_sort)
    programs, warps, passes = rows * ceil_div(k, run), run // (8 * WARP), (ceil_div(k, run) - 1).bit_length()
    # The passes go back and forth between two places, and the last one writes the result.
    places = [take_winners(problem, scratch)] if passes else []
    places += [winners or take_winners(problem, scratch)] if passes > 1 else []
    targets = [(*places[each % 2], packed) for each in range(passes)]
    targets.append((buffers.values_ptr, buffers.indices_ptr, problem.dst))
    into = [dict(zip(("values_ptr", "indices_ptr", "dst"), each, strict=True)) for each in targets]

    values, columns = winners or (replace(buffers.input_ptr, alignment=0), None)  # see `Scratch.take`
    common = common_arguments(problem, buffers, input_ptr=values, columns_ptr=columns, BLOCK=COPY_BLOCK)
    common |= {"src": packed, "lengths_ptr": None, "lengths": None} if winners else {}
    room = room_arguments(problem, run, warps, scratch, runs=ceil_div(k, run))
    steps: list[Step] = [launch(sort_runs_kernel, programs, warps, common | room | into[0])]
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
