"""The backward pass of `moe_experts`, as far as the hidden rows. It can be tuned and timed as the public ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from triton_ops.core.device import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Output, one_of, rows, table
from triton_ops.core.plan import Buffer, Plan, View
from triton_ops.core.registration import register
from triton_ops.core.rows import Rows
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.experts.dispatch import slot_sums_kernel
from triton_ops.kernels.experts.products import gate_backward_kernel
from triton_ops.ops.dense_product import operand, result_matrix, rows_in
from triton_ops.ops.moe_experts import reference
from triton_ops.ops.moe_experts.dispatch import EXPERTS, SLOTS_A_PROGRAM
from triton_ops.ops.moe_experts.grouped import GroupedProduct, random_stack, stack_from
from triton_ops.ops.moe_experts.planning import Factor, GroupedSteps, transposed
from triton_ops.ops.moe_experts.space import Grouped, Grouping
from triton_ops.ops.products import FLOAT32_TABLE
from triton_ops.tuning import data
from triton_ops.tuning.notation import K, Word

BLOCK_WORDS = (
    K,
    EXPERTS,
    Word("inner", "the width of an expert's gate.", None, is_required=True),
    Word("activation", "silu, gelu, gelu_tanh or relu.", tuple(reference.ACTIVATIONS)),
    FLOAT32_TABLE,
)


def gate_half(dtype: torch.dtype, slots: int, inner: int) -> Rows:
    """The rows of the gate's half of the hidden rows."""
    return rows_in(View(Buffer(dtype), (slots, inner), (2 * inner, 1)))


@register
class MoeExpertsBackward(GroupedProduct):
    """The gradients of the hidden rows, of the router's weights and of `down`. One whose dtype is None is left out."""

    grad: TensorSpec = rows()
    down: TensorSpec = table()
    hidden: TensorSpec = table()
    offsets: TensorSpec = table()
    slots: TensorSpec = rows()
    sources: TensorSpec = table()
    scales: TensorSpec = table()
    weights_dtype: torch.dtype | None
    down_dtype: torch.dtype | None
    activation: str = one_of(*reference.ACTIVATIONS)
    autocast: torch.dtype | None = None

    name = "moe_experts_backward"
    schema = (
        "(Tensor grad, Tensor down, Tensor hidden, Tensor offsets, Tensor slots, Tensor sources, Tensor scales,"
        ' ScalarType? weights_dtype, ScalarType? down_dtype, str activation="silu", ScalarType? autocast=None)'
        " -> (Tensor, Tensor, Tensor)"
    )
    table_name, factor_names, mixes_rows = "down", ("grad", "down", "hidden"), True
    words, differentiated = BLOCK_WORDS, ()

    @property
    def k(self) -> int:
        return self.slots.shape[-1]

    @property
    def inner(self) -> int:
        return self.down.shape[2]

    def outputs(self) -> list[Output]:
        wanted = ((self.hidden, self.dtype), (self.slots, self.weights_dtype), (self.down, self.down_dtype))
        return [contiguous(like.shape, dtype) if dtype else self.dtype for like, dtype in wanted]

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        results = reference.block_backward(*operands, activation=self.activation, dtype=self.dtype)
        dtypes = (self.dtype, self.weights_dtype, self.down_dtype)
        return [x.to(dtype).contiguous() if dtype else None for x, dtype in zip(results, dtypes, strict=True)]

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, self.hidden.shape[0], self.down.shape[1], self.inner, True)

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps, count = config or problem.choose_config(), GroupedSteps(problem), problem.slots
        offsets, slots, sources, scales = (steps.packed(self.specs[at], at) for at in range(3, 7))
        tile = config.within(config.rows, self.inner)
        stripes, gated = ceil_div(self.inner, tile.columns), steps.take_rows(self.inner) if self.down_dtype else None
        is_scaled, placed = reference.scales_gated_rows(self.dtype), operand(self.grad, 0)
        grad = steps.tokens(placed, slots, sources, config.copies)
        with steps.scratch.borrowed():
            hidden, (bands, most) = steps.packed(self.hidden, 2, is_wide=True), steps.bands(offsets, tile.rows)
            terms = steps.scratch.take(torch.float32, count * stripes, vectors=False) if self.weights_dtype else None
            given = steps.product(grad, steps.stack(transposed(operand(self.down, 1))), tile)
            given |= {"hidden_ptr": hidden, "half": gate_half(hidden.dtype, count, self.inner), "scales_ptr": scales}
            given |= {"hidden_grad_ptr": result_matrix(self.result, 7).buffer, "gated_ptr": gated and gated.buffer}
            given |= {"dst": rows_in(gated) if gated else given["half"], "terms_ptr": terms, "bands_ptr": bands}
            given |= {"ACTIVATION": self.activation, "SCALED": is_scaled}
            steps.launch(gate_backward_kernel, most * stripes, given, tile)
            if self.weights_dtype:
                given = {"terms_ptr": terms, "slots_ptr": slots, "result_ptr": Buffer(self.weights_dtype, 8)}
                given |= {"slots": count, "stripes": stripes, "BLOCK": SLOTS_A_PROGRAM}
                steps.launch(slot_sums_kernel, ceil_div(count, SLOTS_A_PROGRAM), given)
        if gated and isinstance(of_down := self.outputs()[2], TensorSpec):
            if not is_scaled:  # the plain copy has served, so the scaled one may take its place
                copy = grad.matrix if config.copies else steps.take_rows(problem.depth)
                grad = steps.dispatched(placed, slots, copy, scales)
            tile = problem.for_gradient(gathers=bool(grad.sources))
            steps.weight_gradient(grad, Factor(gated), offsets, result_matrix(of_down, 9), tile)
        return steps.plan(config)

    @property
    def shown(self) -> TensorSpec:
        return contiguous((math.prod(self.leading), self.down.shape[1]), self.dtype)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "MoeExpertsBackward":
        slots, inner = contiguous((*first.shape[:-1], fields["k"]), torch.int64), fields["inner"]
        like, autocast = stack_from(first, experts := fields["experts"], inner, fields["float32_table"])
        down, count = contiguous((experts, first.shape[-1], inner), like.dtype), math.prod(slots.shape)
        hidden, offsets = contiguous((count, 2 * inner), first.dtype), contiguous((experts,), torch.int32)
        sources, scales = contiguous((count,), torch.int32), contiguous((count,), torch.float32)
        options = (torch.float32, down.dtype, fields["activation"], autocast)
        return cls(first, down, hidden, offsets, slots, sources, scales, *options)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the routing."""
        floats = enumerate((self.grad, self.hidden, self.scales))
        grad, hidden, scales = (data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in floats)
        return [
            grad,
            random_stack(self.down, device, 3),
            hidden,
            *self.ordering(kind, self.slots.shape, device),
            scales,
        ]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        grad, down, hidden, offsets, slots, sources, scales = inputs
        grad = grad.reshape(-1, grad.shape[-1])[sources]
        gated, of_hidden, of_scales = reference.gate_backward(
            grouped_mm(grad, down.to(self.dtype), offs=offsets), hidden, scales.to(self.dtype), self.activation
        )
        of_down = grouped_mm(grad.T, gated * scales.to(self.dtype)[:, None], offs=offsets)
        return of_hidden, of_scales[slots].float(), of_down.to(down.dtype)
