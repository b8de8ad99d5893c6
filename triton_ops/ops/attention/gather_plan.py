"""The launches of attention by gathering. See `kernels/gather.py`."""

from dataclasses import replace
from typing import Any

import torch

from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import COPY_WARPS, Plan, Scratch, Step, launch
from triton_ops.ops.attention.arguments import entry_tile
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import LATENT_HEADS, AttentionProblem, Gather, Latent
from triton_ops.ops.attention.heuristic import choose_gather
from triton_ops.ops.attention.kernels.gather import gather_backward_kernel, gather_forward_kernel
from triton_ops.ops.attention.kernels.probs import entry_probs_kernel, slot_probs_kernel
from triton_ops.ops.attention.key_plan import key_gradient_for
from triton_ops.ops.attention.lists import Chunk, chunks, list_bytes

_FORWARD_SCRATCH, _BACKWARD_SCRATCH = 70 * 10**6, 1450 * 10**6  # bytes for a chunk


def _by_query(kernel: Any, config: Gather, chunk: Chunk) -> Step:
    grid = (len(chunk.rows) * ceil_div(chunk.problem.group, config.heads), chunk.problem.kv_heads)
    sizes = {"HEADS": config.heads, "SLOTS": config.slots}
    # Wide float32 tiles spill in any case, and the assembler would then settle for 32 registers.
    registers = 255 if len(chunk.problem.key_widths) > 4 and config.warps <= 8 else None
    return launch(kernel, grid, config.warps, chunk.common | sizes, stages=config.stages, max_registers=registers)


def _attending(config: Gather | Latent, chunk: Chunk) -> Step:
    problem = chunk.problem
    if isinstance(config, Gather):
        return _by_query(gather_backward_kernel if problem.is_backward else gather_forward_kernel, config, chunk)
    # These are imported only now. See `device/gluon.py`.
    from triton_ops.ops.attention.kernels.latent_backward import latent_backward_kernel
    from triton_ops.ops.attention.kernels.latent_forward import latent_forward_kernel

    grid = (len(chunk.rows) * ceil_div(problem.group, LATENT_HEADS), problem.kv_heads)
    if problem.is_backward:
        return launch(latent_backward_kernel, grid, 8, chunk.common)
    return launch(latent_forward_kernel, grid, 4, chunk.common, max_registers=128)


def forward_steps(op: OverChosenKeys, problem: AttentionProblem, config: Any, scratch: Scratch) -> list[Step]:
    steps: list[Step] = []
    for chunk in chunks(op, problem, _FORWARD_SCRATCH // list_bytes(problem), steps, scratch):
        chunk.steps.append(_attending(config, chunk))
    return steps


def backward_steps(op: OverChosenKeys, problem: AttentionProblem, config: Any, scratch: Scratch) -> list[Step]:
    steps: list[Step] = []
    if not op.spec("key_grad"):
        for chunk in chunks(op, problem, _FORWARD_SCRATCH // list_bytes(problem), steps, scratch):
            chunk.find_deltas(problem.group)
            steps.append(_attending(config, chunk))
        return steps
    of_keys = key_gradient_for(problem, config, scratch)
    for chunk in chunks(op, problem, of_keys.most_rows(_BACKWARD_SCRATCH), steps, scratch):
        of_keys.prepare(chunk)
        steps.append(_attending(config, chunk))
        of_keys.add(chunk)
    return of_keys.totals.around(steps, problem, chunk.common)


def plan_probs(op: OverChosenKeys, problem: AttentionProblem) -> Plan:
    config, scratch, steps = choose_gather(replace(problem, dv=1)), Scratch(), list[Step]()
    parts, heads = problem.kv_heads * ceil_div(problem.group, config.heads), problem.kv_heads * problem.group
    most_rows = 2 * _FORWARD_SCRATCH // (list_bytes(problem) + 4 * problem.list_length * (parts + problem.choices))
    sizes = {"k": problem.k, "parts": parts // problem.choices, "heads": heads // problem.choices}
    sizes |= entry_tile(problem.k, problem.block)
    for chunk in chunks(op, problem, most_rows, steps, scratch, with_entries=True):
        chunk.common["parts_ptr"] = scratch.take(torch.float32, len(chunk.rows) * parts * problem.list_length)
        chunk.common["probs_ptr"] = op.buffer("result").after(chunk.rows.start * problem.choices * problem.k)
        by_entry = launch(entry_probs_kernel, len(chunk.rows) * problem.choices, COPY_WARPS, chunk.common | sizes)
        steps += [_by_query(slot_probs_kernel, config, chunk), by_entry]
    return Plan(None, tuple(steps), scratch.nbytes)
