"""The launches that sort more winners than one program can."""

from dataclasses import replace

import torch

from triton_ops.core.gpu import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Buffer, Scratch, Step, TorchCall, launch
from triton_ops.core.tensors import packed_rows, signed_like
from triton_ops.ops.topk.arguments import TopkBuffers, common_arguments, smem_arguments
from triton_ops.ops.topk.kernels.sort import merge_kernel, permute_kernel, sort_keys_kernel, sort_runs_kernel
from triton_ops.ops.topk.problem import Selection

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
