"""The launches of `linear_batch_topk`, and of `sparse_matmul` with offsets. See `kernels/ragged.py`."""

import math

import torch

from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.integers import ceil_div, floor_pow2
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Buffer, Plan, Scratch, Step, View, launch, with_pdl
from triton_ops.core.tensors import TensorSpec, in_order
from triton_ops.ops.common.matmul import Matmul
from triton_ops.ops.common.matrices import Packer
from triton_ops.ops.sparse.kernels.ragged import flat_winners_kernel, row_starts_kernel, slot_rows_kernel
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.configs import Config
from triton_ops.ops.topk.plan import topk_steps
from triton_ops.ops.topk.problem import Selection

_SEARCHES_A_PROGRAM = 128


def plan_batch_topk(op: Matmul, problem: Selection, config: Config) -> Plan:
    """torch stores all of the scores, and one top-k reads them as a single row."""
    scratch, steps, n = Scratch(), list[Step](), op.table_spec.shape[0]
    factors = Packer(op.dtype, False, scratch, steps).factors(op)
    scores, winners = scratch.take(op.dtype, problem.n), scratch.take(torch.int64, problem.k, vectors=False)
    steps.append(factors.into(View(scores, (factors.rows, n), (n, 1)))[0])
    steps += topk_steps(problem, config, TopkBuffers(scores, op.buffer("values"), winners), scratch)
    given = op.pointers("indices", "offsets") | {"winners_ptr": winners, "slots": problem.k, "rows": factors.rows}
    given |= {"n": n, "step": floor_pow2(problem.k), "BLOCK": _SEARCHES_A_PROGRAM}
    steps.append(launch(flat_winners_kernel, ceil_div(problem.k, _SEARCHES_A_PROGRAM), COPY_WARPS, given, pdl=True))
    return Plan(config, tuple(steps), scratch.nbytes)


def slot_steps(op: Matmul, scratch: Scratch, with_values: bool = False) -> tuple[list[Step], dict[str, Buffer]]:
    """Returns the launches that give each of an op's ragged slots its row, and the buffers that they fill."""
    offsets, slots, n = op.spec("offsets"), op.spec("indices").shape[0], op.table_spec.shape[0]
    rows = math.prod(offsets.shape)
    filled = {
        "starts_ptr": scratch.take(torch.int32, rows + 2, vectors=False),
        "keys_ptr": scratch.take(torch.int32, slots, vectors=False),
        "sources_ptr": scratch.take(torch.int32 if n < 2**31 else torch.int64, slots, vectors=False),
        "scales_ptr": scratch.take(torch.float32, slots * with_values, vectors=False),
    }
    given = filled | op.pointers("offsets", "indices") | {"slots": slots, "rows": rows, "n": n}
    given["offsets"] = in_order(TensorSpec((*offsets.shape, 1), (*offsets.strides, 1), offsets.dtype))
    given |= {"chosen": in_order(op.spec("indices")), "step": floor_pow2(rows), "DTYPE": TRITON_DTYPES[op.dtype]}
    given["values_ptr"] = op.buffer("values") if with_values else None
    given["weights"] = in_order(op.spec("values")) if with_values else None
    steps = [
        launch(row_starts_kernel, 1, 16, given, BLOCK=8 * COPY_BLOCK),
        launch(slot_rows_kernel, ceil_div(slots, COPY_BLOCK), COPY_WARPS, given, BLOCK=COPY_BLOCK),
    ]
    return with_pdl(steps), filled
