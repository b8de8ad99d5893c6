"""`moe_experts`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from triton_ops.core.checks import can_be_equal, check_dtype, check_leading, check_same_shape, has_shape
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Operands, Output, Saved, one_of, rows, table
from triton_ops.core.plan import Buffer, Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.experts.products import gate_kernel
from triton_ops.ops.dense_product import operand, result_matrix, rows_in, with_leading
from triton_ops.ops.moe_experts import reference
from triton_ops.ops.moe_experts.backward import BLOCK_WORDS, MoeExpertsBackward, gate_half
from triton_ops.ops.moe_experts.combine import combining, combining_steps, moe_combine
from triton_ops.ops.moe_experts.dispatch import ordering_steps
from triton_ops.ops.moe_experts.grouped import GroupedLinear, GroupedProduct, random_stack, stack_from, stack_gradient
from triton_ops.ops.moe_experts.planning import GroupedSteps
from triton_ops.ops.moe_experts.space import Grouped, Grouping
from triton_ops.ops.products import PRODUCT_DTYPES, IndexedProduct, autocast_dtype, in_order
from triton_ops.ops.sparse_products.derivatives import only_if
from triton_ops.tuning import data


def moe_experts(
    input: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *, activation: str = "silu"
) -> Tensor:
    """Sends each token through its experts, which are gated MLPs, and adds up their results by `weights`.

    An expert gives `(activation(gate) * up) @ down.T`, where `gate` and `up` are the halves of `token @ gate_up.T`.
    The result has the shape of `input`. It follows autocast and the TF32 setting. No token is dropped, and the host
    does not wait for the GPU.

    Args:
        input: Floats of shape (..., d), in float16, bfloat16 or float32.
        experts: Integers of shape (..., k). They may repeat. A negative one, or the number of experts itself, is
            padding and adds nothing. A larger one is an `IndexError` on the CPU, and makes its token NaN on a GPU.
        weights: Floats of the same shape as `experts`, in any of those three dtypes.
        gate_up: Floats of shape (experts, 2 * inner, d), with the gate's rows first.
        down: Floats of shape (experts, d, inner).
        activation: "silu", "gelu", "gelu_tanh" or "relu".
    """
    floats = (input, weights, gate_up, down)
    keeps = torch.is_grad_enabled() and any([isinstance(x, Tensor) and x.requires_grad for x in floats])  # noqa: C419
    return call(MoeExperts, (input, experts, weights, gate_up, down), (activation, keeps, autocast_dtype(input)))[0]


@register
class MoeExperts(IndexedProduct, GroupedProduct):
    """It also gives the hidden rows if it `keeps` them, the offsets, the slots, and each row's token and weight."""

    input: TensorSpec = rows()
    experts: TensorSpec = rows()
    weights: TensorSpec = rows()
    gate_up: TensorSpec = table()
    down: TensorSpec = table()
    activation: str = one_of(*reference.ACTIVATIONS)
    keeps: bool = True
    autocast: torch.dtype | None = None

    name = "moe_experts"
    schema = (
        '(Tensor input, Tensor experts, Tensor weights, Tensor gate_up, Tensor down, str activation="silu",'
        " bool keeps=True, ScalarType? autocast=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    table_name, factor_names, words = "gate_up", ("input", "weights", "gate_up", "down"), BLOCK_WORDS
    inner_results, frees_saved = (1, 2, 3, 4, 5), True
    index_name, padding_past_end = "experts", 1  # transformers gives an absent expert the number of experts as its id

    @property
    def k(self) -> int:
        return self.experts.shape[-1]

    @property
    def inner(self) -> int:
        return self.down.shape[2]

    def outputs(self) -> list[Output]:
        self._check()
        count, result = math.prod(self.experts.shape), contiguous(self.input.shape, self.dtype)
        hidden = contiguous((count, self.gate_up.shape[1]), self.dtype) if self.keeps else self.dtype
        offsets, slots = contiguous(self.down.shape[:1], torch.int32), contiguous(self.experts.shape, torch.int64)
        return [result, hidden, offsets, slots, contiguous((count,), torch.int32), contiguous((count,), torch.float32)]

    def _check(self) -> None:
        self.check_dtypes(["gate_up", "down"])
        check_leading(self.name, "experts", self.experts, "input", self.input, trailing=1)
        check_dtype(self.name, "weights", self.weights.dtype, PRODUCT_DTYPES)
        check_same_shape(self.name, "weights", self.weights, "experts", self.experts)
        d, gate_up, down = self.input.shape[-1], list(self.gate_up.shape), list(self.down.shape)
        if len(gate_up) != 3 or not can_be_equal(gate_up[2], d) or not can_be_equal(gate_up[1] % 2, 0):
            raise RuntimeError(
                f"{self.name}: gate_up has shape {gate_up}, but input of width {d} needs [experts, 2 * inner, {d}]"
            )
        wanted = [gate_up[0], d, gate_up[1] // 2]
        if not has_shape(self.down, wanted):
            raise RuntimeError(f"{self.name}: down has shape {down}, but gate_up {gate_up} needs {wanted}")

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        result, hidden, *others = reference.block(*operands, activation=self.activation, dtype=self.dtype)
        return result, only_if(self.keeps, hidden), *others

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, math.prod(self.experts.shape), self.input.shape[-1], 2 * self.inner, True)

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps = config or problem.choose_config(), GroupedSteps(problem)
        outputs = {at: each for at, each in enumerate(self.outputs()) if isinstance(each, TensorSpec)}
        result, offsets, slots, sources, scales = (Buffer(outputs[at].dtype, 5 + at) for at in (0, 2, 3, 4, 5))
        given = {"weights_ptr": Buffer(self.weights.dtype, 2), "weights": in_order(self.weights)}
        given |= {"offsets_ptr": offsets, "slots_ptr": slots, "sources_ptr": sources, "scales_ptr": scales}
        steps.steps += ordering_steps(operand(self.experts, 1), problem.experts, steps.scratch, **given)
        bands, gated = steps.bands(offsets, config.rows), steps.take_rows(self.inner)
        is_scaled = reference.scales_gated_rows(self.dtype)
        with steps.scratch.borrowed():
            tokens = steps.tokens(operand(self.input, 0), slots, sources, config.copies)
            tile = config.within(config.rows, problem.width)
            given = steps.product(tokens, steps.stack(operand(self.gate_up, 3), may_be_transposed=False), tile, 2)
            hidden = result_matrix(outputs[1], 6).buffer if self.keeps else None
            given |= {"hidden_ptr": hidden, "half": gate_half(self.dtype, problem.slots, self.inner)}
            given |= {"gated_ptr": gated.buffer, "dst": rows_in(gated), "scales_ptr": scales, "bands_ptr": bands[0]}
            programs = bands[1] * ceil_div(problem.width, tile.columns)
            steps.launch(gate_kernel, programs, given | {"ACTIVATION": self.activation, "SCALED": is_scaled}, tile)
        terms = steps.take_rows(problem.depth)
        steps.linear(gated, steps.stack(operand(self.down, 4)), None, bands, terms, config)
        placed = with_leading(terms, (problem.slots,))
        weights = None if is_scaled else (Buffer(self.weights.dtype, 2), self.weights)
        summing, summed = combining(placed[1], self.experts, problem.gpu), [(slots, outputs[3]), placed, weights]
        steps.steps += combining_steps(summing, summing.choose_config(), summed, result, steps.scratch)
        return steps.plan(config)

    def constant_results(self) -> Sequence[int]:
        """The hidden rows are not among them, so that a second derivative is refused and never silently zero."""
        return (5,)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        input, _, _, gate_up, down = operands
        if not self.keeps:  # as in a program that was exported without gradients
            return operands, ()
        for_gradients = only_if(self.gate_up.requires_grad, input), only_if(self.input.requires_grad, gate_up)
        return (*for_gradients, down, *results[2:], results[1]), ()

    def backward(self, saved: Any, grads: Sequence[Any]) -> Sequence[Tensor | None]:
        """The order of these steps keeps the least in memory at once."""
        if grads[1] is not None:
            self._refuse("a second derivative")
        if not self.keeps:
            results = list(call(MoeExperts, saved, (self.activation, True, self.autocast)))
            saved = [saved[0], *saved[3:], *results[2:], results.pop(1)]
        input, gate_up, down, offsets, slots, sources, scales = saved[:-1]
        dtypes = [only_if(each.requires_grad, each.dtype) for each in (self.weights, self.down)]
        of_hidden, of_weights, of_down = call(
            MoeExpertsBackward,
            (grads[0], down, saved.pop(), offsets, slots, sources, scales),
            (*dtypes, self.activation, self.autocast),
        )
        of_input = of_gate_up = None
        if self.gate_up.requires_grad:
            of_gate_up = stack_gradient(self, self.gate_up, of_hidden, input, offsets, slots, sources)
        if self.input.requires_grad:
            (terms,) = call(GroupedLinear, (of_hidden, gate_up.mT, offsets, None), (False, self.autocast))
            del of_hidden
            of_input = moe_combine(terms, slots)
        return of_input, None, only_if(bool(dtypes[0]), of_weights), of_gate_up, only_if(bool(dtypes[1]), of_down)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "MoeExperts":
        shape, inner = (*first.shape[:-1], fields["k"]), fields["inner"]
        gate_up, autocast = stack_from(first, fields["experts"], 2 * inner, fields["float32_table"])
        down = contiguous((fields["experts"], first.shape[-1], inner), gate_up.dtype)
        routing = contiguous(shape, torch.int64), contiguous(shape, torch.float32)
        return cls(first, *routing, gate_up, down, fields["activation"], True, autocast)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the routing."""
        input, logits = (data.filled(x, data.USUAL_DATA, -1, device) for x in (self.input, self.weights))
        experts = data.expert_choices(kind, self.experts.shape, self.down.shape[0], device)
        stacks = random_stack(self.gate_up, device, 1), random_stack(self.down, device, 2)
        return [input, experts, logits.softmax(-1), *stacks]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return super().ours(*inputs)[:1]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, experts, weights, gate_up, down = inputs
        keys, order = experts.flatten().sort()
        offsets = torch.searchsorted(keys, torch.arange(1, len(down) + 1, device=keys.device)).int()
        tokens = input.reshape(-1, input.shape[-1])[order // self.k]
        gate, up = grouped_mm(tokens, gate_up.to(self.dtype).mT, offs=offsets).chunk(2, -1)
        outputs = grouped_mm(reference.ACTIVATIONS[self.activation](gate) * up, down.to(self.dtype).mT, offs=offsets)
        terms = outputs[order.argsort().view_as(experts)] * weights[..., None].to(self.dtype)
        return (terms.sum(-2),)
