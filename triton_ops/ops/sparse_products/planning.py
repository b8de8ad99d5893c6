"""The launches of the products that read chosen rows."""

import math
from dataclasses import replace
from typing import Any

import torch

from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.device import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import Buffer, Plan, Scratch, Step, launch
from triton_ops.core.rows import VECTOR_BYTES, Rows, packed_rows
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous
from triton_ops.kernels.sparse_products import add_parts_kernel
from triton_ops.kernels.table_gradient import (
    PIECE,
    branches_kernel,
    pieces_kernel,
    table_gradient_kernel,
    terms_kernel,
)
from triton_ops.ops.elementwise.embedded import Placed, copy_step
from triton_ops.ops.products import in_order, in_vectors
from triton_ops.ops.runs import run_steps
from triton_ops.ops.sparse_products.space import Gather, Gathering
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS

_ONE_COLUMN = Gather(rows=128, slots=8, width=1, parts=1, warps=4)


def gathering(op: str, read: TensorSpec, dtype: torch.dtype, height: int, slots: int, gpu: Gpu) -> Gathering:
    """Each element of a strided row costs a 32-byte sector, so a copy pays once a quarter of the rows are read."""
    rows = in_vectors(read)
    packs = rows.step > 1 and 4 * height * slots >= rows.total
    read = contiguous(read.shape, dtype) if packs else read
    return Gathering(op, read.dtype, in_vectors(read), height, slots, gpu.multiprocessors, packs)


def _reading(problem: Gathering, read: Placed, scratch: Scratch) -> tuple[list[Step], Buffer]:
    buffer, spec = read
    if not problem.packs:
        return [], replace(buffer, alignment=VECTOR_BYTES * problem.read.is_aligned)
    copy = scratch.take(problem.dtype, math.prod(spec.shape))
    return [copy_step(read, (copy, contiguous(spec.shape, problem.dtype)))], copy


def _matrix(height: int, width: int, dtype: torch.dtype) -> Rows:
    return in_vectors(contiguous((height, width), dtype))


def _tile(config: Gather) -> dict[str, int]:
    return {"ROWS": config.rows, "SLOTS": config.slots, "WIDTH": config.width}


def plan_product(kernel: Any, problem: Gathering, config: Gather, table: Placed, result: Buffer, **given: Any) -> Plan:
    steps = product_steps(kernel, problem, config, table, result, scratch := Scratch(), **given)
    return Plan(config, tuple(steps), scratch.nbytes)


def product_steps(
    kernel: Any, problem: Gathering, config: Gather, table: Placed, result: Buffer, scratch: Scratch, **arguments: Any
) -> list[Step]:
    """For the kernels of `sparse_matmul` and `gather_linear`. They round their factors as the result, or to `DTYPE`."""
    stripes, steps = problem.stripes_and_steps(config)
    share = max(ceil_div(steps, config.parts), 1)
    parts, has_slots = max(ceil_div(steps, share), 1), problem.op == "gather_linear"
    width = problem.slots if has_slots else problem.read.length
    packing, table_ptr = _reading(problem, table, scratch)
    target = scratch.take(torch.float32, parts * problem.height * width) if parts > 1 else result
    height = parts * problem.height
    dst = packed_rows(height, width) if has_slots else _matrix(height, width, target.dtype)
    arguments |= {"table_ptr": table_ptr, "table": problem.read, "dst": dst, "share": share}
    arguments["result_ptr"] = target if parts > 1 else buffer_of(result.dtype, result.operand, dst)
    arguments.setdefault("DTYPE", TRITON_DTYPES[result.dtype])
    grid = (ceil_div(problem.height, config.rows) * stripes, parts)
    registers = None if has_slots else problem.registers(config)
    launches = [launch(kernel, grid, config.warps, arguments | _tile(config), max_registers=registers)]
    if parts > 1:
        numel, block = problem.height * width, COPY_BLOCK // 4
        adding = {"parts_ptr": target, "result_ptr": result, "numel": numel, "parts": parts, "BLOCK": block}
        launches.append(launch(add_parts_kernel, ceil_div(numel, block), COPY_WARPS, adding))
    return [*packing, *launches]


def plan_table_gradient(
    problem: Gathering, config: Gather, operands: list[TensorSpec], dtype: torch.dtype, results: list[Any]
) -> Plan:
    """The operands are the values, the indices and the input. Each of the two `results` may be a bare dtype."""
    (values, indices, input), (of_table, of_bias), scratch = operands, results, Scratch()
    steps, runs = run_steps(Buffer(indices.dtype, 1), in_order(indices), problem.height, scratch)
    common = runs._asdict() | {"DTYPE": TRITON_DTYPES[dtype], "src": problem.read}
    common["sources_ptr"] = scratch.take(torch.int32, runs.slots)  # there are no more rows than slots
    common["scales_ptr"] = scratch.take(torch.float32, runs.slots)
    given = {"values_ptr": Buffer(values.dtype, 0), "weights": in_order(values), "BLOCK": COPY_BLOCK}
    steps.append(launch(terms_kernel, ceil_div(runs.slots, COPY_BLOCK), COPY_WARPS, common | given, overlaps=True))
    if isinstance(of_table, TensorSpec) and problem.read.length:
        packing, input_ptr = _reading(problem, (Buffer(input.dtype, 2), input), scratch)
        dst = _matrix(problem.height, problem.read.length, of_table.dtype)
        given = {"input_ptr": input_ptr, "dst": dst, "result_ptr": buffer_of(of_table.dtype, 3, dst)}
        # A later piece is seldom short, and many windows have none: more slots at once, and few programs.
        for_pieces = replace(problem, height=runs.slots, slots=PIECE.value).tile(8, 2048, warps=4)
        steps += [*packing, *_summing(common | given, config, for_pieces, scratch)]
    if isinstance(of_bias, TensorSpec):
        given = {"input_ptr": None, "dst": packed_rows(problem.height, 1), "result_ptr": Buffer(of_bias.dtype, 4)}
        steps += _summing(common | given, _ONE_COLUMN, replace(_ONE_COLUMN, slots=16), scratch)
    return Plan(config, tuple(steps), scratch.nbytes)


def _summing(common: dict[str, Any], config: Gather, for_pieces: Gather, scratch: Scratch) -> list[Step]:
    dst, windows = common["dst"], ceil_div(common["slots"], PIECE.value)
    sums_ptr = scratch.take(torch.float32, windows * dst.length) if windows > 1 else None
    common = common | {"sums": _matrix(windows, dst.length, torch.float32), "sums_ptr": sums_ptr}

    def step(kernel: Any, height: int, tile: Gather) -> Step:
        programs = ceil_div(height, tile.rows) * ceil_div(dst.length, tile.width)
        # More registers keep more loads in flight, but narrow loads would need more than these.
        registers = 96 if kernel is not table_gradient_kernel and dst.length % 4 == 0 else None
        return launch(kernel, programs, tile.warps, common | _tile(tile), max_registers=registers, overlaps=True)

    tree = [step(kernel, windows, for_pieces) for kernel in (pieces_kernel, branches_kernel)[: windows - 1]]
    return [*tree, step(table_gradient_kernel, dst.total, config)]
