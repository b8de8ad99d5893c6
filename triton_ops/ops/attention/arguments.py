"""The arguments of attention's kernels, and the steps that all algorithms take in the backward pass."""

from typing import Any, NamedTuple

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Scratch, Step, View, launch
from triton_ops.core.scalars import float32_bits
from triton_ops.core.tensors import TensorSpec, contiguous, in_order, in_vectors, make_rows, one_for_each_row
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import AttentionProblem
from triton_ops.ops.attention.kernels.gradient_ends import deltas_kernel, round_totals_kernel
from triton_ops.ops.common.clear import clear_step
from triton_ops.ops.common.queries import batch_rows


def operand_arguments(op: OverChosenKeys, problem: AttentionProblem) -> dict[str, Any]:
    """Describes those operands and results that the op has."""
    arguments = op.visibility_arguments() | _table_arguments(op, "key", "key") | _table_arguments(op, "value", "value")
    for name, plural in (("query", "queries"), ("grad", "grads"), ("output", "outputs")):
        rows = op.given(name) and in_vectors(op.spec(name))
        arguments |= {f"{name}_ptr": rows and op.buffer(name, rows), plural: rows}
    each_head = contiguous((*op.query.shape[:-1], 1), torch.float32)
    for name in ("logsumexp", "logsumexp_grad"):
        spec = op.given(name)
        arguments |= {f"{name}_ptr": spec and op.buffer(name), f"{name}s": spec and one_for_each_row(spec, each_head)}
    sinks = op.given("sinks")
    arguments |= {f"{name}_ptr": op.spec(name) and op.ref(name, wide=True)[0] for name in op.result_names}
    return arguments | {
        "sinks_ptr": sinks and op.buffer("sinks"),
        "sinks": sinks and in_order(sinks),
        "indices_ptr": op.buffer("indices"),
        "chosen": in_order(op.indices),
        "scale": op.number("scale", float32_bits) or float32_bits(problem.d**-0.5),
        "q_len": problem.q_len,
        "n": problem.n,
        "KV_HEADS": problem.kv_heads,
        "GROUP": problem.group,
        "CHOICES": problem.choices,
        "SHARING": problem.sharing,
        "BLOCK": problem.block,
        "D": problem.d,
        "DV": problem.dv,
        "KEY_WIDTH": problem.key_width,
        "VALUE_WIDTH": problem.value_width,
        "TF32_PRODUCTS": (1 if problem.in_tf32 else 3) * (problem.dtype == torch.float32),
    }


def value_arguments(op: OverChosenKeys) -> dict[str, Any]:
    """For a kernel that reads the values apart from the keys, even where they are the same."""
    return _table_arguments(op, "value", "value" if op.given("value") else "key", op.dv)


def _table_arguments(op: OverChosenKeys, name: str, operand: str, width: int | None = None) -> dict[str, Any]:
    """Describes the first `width` columns of an operand of shape (..., n, kv heads, d) as the keys or the values."""
    if not (spec := op.given(operand)):
        return dict.fromkeys((f"{name}_ptr", f"{name}s", f"{name}_sequences"))
    (*leading, n, kv_heads, d), (*of_leading, of_keys, of_heads, step) = spec.shape, spec.strides
    vector = in_vectors(spec._replace(shape=(*leading, n, kv_heads, width or d))).align.value
    rows = make_rows(width or d, step, [n], [of_keys], vector)
    first_keys = TensorSpec((*leading, kv_heads, width or d), (*of_leading, of_heads, step), spec.dtype)
    sequences = batch_rows(first_keys, 1, (*op.leading, kv_heads), vector)
    return {f"{name}_ptr": op.buffer(operand, rows), f"{name}s": rows, f"{name}_sequences": sequences}


def entry_tile(entries: int, span: int, elements: int = 2048) -> dict[str, int]:
    """Sizes a tile of some entries of a choice, with up to `span` elements for each."""
    padded = min(ceil_pow2(span), 128)
    return {"ENTRIES": clamp(ceil_pow2(entries), 16, max(elements // padded, 16)), "SPAN": padded}


def deltas_step(problem: AttentionProblem, sequences: int, common: dict[str, Any]) -> Step:
    heads = clamp(4096 // max(problem.value_width, problem.key_width * bool(common["packed_queries_ptr"])), 4, 64)
    return launch(deltas_kernel, sequences * ceil_div(common["positions"], heads), COPY_WARPS, common, HEADS=heads)


class Totals(NamedTuple):
    """The float32 gradients of the keys and the values, side by side. See `kernels/key_gradients.py`."""

    matrix: View
    value_column: int
    is_in_held_order: bool = False  # see `device/layout.py`

    @classmethod
    def take(cls, problem: AttentionProblem, value_column: int, width: int, scratch: Scratch) -> "Totals":
        height = problem.batches * problem.kv_heads * problem.n
        return cls(View(scratch.take(torch.float32, height * width), (height, width), (width, 1)), value_column)

    def of_batches(self, batches: range, problem: AttentionProblem) -> View:
        return self.matrix.narrow(*(each * problem.kv_heads * problem.n for each in (batches.start, len(batches))))

    def around(self, steps: list[Step], problem: AttentionProblem, common: dict[str, Any]) -> list[Step]:
        """Clears the totals before the steps that add to them, and rounds them to the results afterwards."""
        (height, width), buffer, widest = self.matrix.shape, self.matrix.buffer, max(problem.d, problem.dv)
        sizes = {"total_rows": height, "TOTAL_WIDTH": width, "VALUE_COLUMN": self.value_column, "KEYS": 32, "WIDTH": 64}
        sizes["IS_IN_HELD_ORDER"] = self.is_in_held_order
        grid = (ceil_div(height, 32), ceil_div(widest, 64))
        return [
            clear_step(buffer, buffer.numel, 4 * COPY_BLOCK),
            *steps,
            launch(round_totals_kernel, grid, COPY_WARPS, common | sizes, totals_ptr=buffer),
        ]
