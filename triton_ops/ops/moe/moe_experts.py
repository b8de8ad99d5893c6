"""`moe_experts`, and its backward pass as far as the hidden rows, which can be tuned and timed as the public ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import (
    as_number,
    can_be_equal,
    check_dtype,
    check_finite_in_float32,
    check_leading,
    check_same_shape,
    has_shape,
)
from triton_ops.core.compat import clamp_passes_at_limit, is_known
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Named, Output, named, one_of, only_if, optional_runtime, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.scalars import float32_bits
from triton_ops.core.tensors import TensorSpec, contiguous, in_order
from triton_ops.ops.common.matmul import MATMUL_DTYPES, IndexedMatmul, autocast_dtype
from triton_ops.ops.common.matrices import result_matrix, rows_in, with_leading
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.configs import Grouped, Grouping
from triton_ops.ops.moe.grouped_linear import GroupedLinear, GroupedMatmul, bias_gradient, stack_gradient
from triton_ops.ops.moe.kernels.dispatch import slot_sums_kernel
from triton_ops.ops.moe.kernels.grouped_matmul import gate_backward_kernel, gate_kernel
from triton_ops.ops.moe.moe_combine import moe_combine
from triton_ops.ops.moe.plan import (
    SLOTS_A_PROGRAM,
    Factor,
    GroupedSteps,
    combining,
    combining_steps,
    gate_half,
    ordering_steps,
    transposed,
)
from triton_ops.ops.sparse.gather_linear import GatherLinear
from triton_ops.ops.sparse.table_gradient import TableGradient

_NUMBERS = ("limit", "alpha", "up_offset")
_GATE_SCHEMA = "Scalar? limit=None, Scalar? alpha=None, Scalar? up_offset=None, bool interleaved=False"


def moe_experts(
    input: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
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
        gate_up_bias: Floats of shape (experts, 2 * inner), in the order of the rows of `gate_up`.
        down_bias: Floats of shape (experts, d).
        limit: A positive number. `gate` is first capped at it from above, and `up` on both sides.
        alpha: Only for "silu", which becomes `gate * sigmoid(alpha * gate)`.
        up_offset: Is added to `up`, after the limit.
        interleaved: Whether the rows of `gate` and `up` alternate in `gate_up`, as in GPT-OSS.
    """
    numbers = (_number("limit", limit, None), _number("alpha", alpha, 1), _number("up_offset", up_offset, 0))
    if limit is not None and limit <= 0:
        raise ValueError(f"moe_experts: limit must be positive, not {limit}")
    floats = (input, weights, gate_up, down, gate_up_bias, down_bias)
    keeps = torch.is_grad_enabled() and any([isinstance(x, Tensor) and x.requires_grad for x in floats])  # noqa: C419
    operands = (input, experts, weights, gate_up, down, gate_up_bias, down_bias, *numbers)
    return call(MoeExperts, operands, (activation, keeps, autocast_dtype(input), interleaved))[0]


def _number(name: str, value: Any, neutral: int | None) -> float | None:
    """A `neutral` value changes nothing, and is left out of the kernels."""
    if value is neutral or (number := as_number("moe_experts", name, value)) == neutral:
        return None
    check_finite_in_float32("moe_experts", name, number)
    return float(number)


class _Gated(GroupedMatmul):
    """What the two passes share."""

    down: TensorSpec
    activation: str
    interleaved: bool

    @property
    def inner(self) -> int:
        return self.down.shape[2]

    def gate(self, operands: Sequence[Any]) -> reference.Gate:
        limit, alpha, up_offset = operands[-3:]
        return reference.Gate(self.activation, limit, alpha, up_offset, self.interleaved)

    def gate_arguments(self) -> dict[str, Any]:
        numbers = {name: self.number(name, float32_bits) for name in _NUMBERS}
        options = {"ACTIVATION": self.activation, "INTERLEAVED": self.interleaved}
        return numbers | options | {"SCALED": reference.scales_gated_rows(self.dtype)}


@register
class MoeExperts(IndexedMatmul, _Gated):
    """Also gives the offsets, the slots, each row's token and weight, and the hidden rows if it `keeps` them."""

    input: TensorSpec = rows()
    experts: TensorSpec = rows()
    weights: TensorSpec = rows()
    gate_up: TensorSpec = table()
    down: TensorSpec = table()
    activation: str = one_of(*reference.ACTIVATIONS)
    keeps: bool = True
    autocast: torch.dtype | None = None
    gate_up_bias: TensorSpec | None = table(default=None)
    down_bias: TensorSpec | None = table(default=None)
    limit: Any = optional_runtime()
    alpha: Any = optional_runtime()
    up_offset: Any = optional_runtime()
    interleaved: bool = False

    name = "moe_experts"
    schema = (
        '(Tensor input, Tensor experts, Tensor weights, Tensor gate_up, Tensor down, str activation="silu",'
        " bool keeps=True, ScalarType? autocast=None, Tensor? gate_up_bias=None, Tensor? down_bias=None,"
        f" {_GATE_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    table_name, differentiable = "gate_up", ("input", "weights", "gate_up", "down", "gate_up_bias", "down_bias")
    inner_results = ("hidden", "offsets", "slots", "sources", "scales")
    result_names, frees_saved = ("result", *inner_results), True
    index_name, padding_past_end = "experts", 1  # transformers gives an absent expert the number of experts as its id

    def outputs(self) -> list[Output]:
        self._check()
        count, result = math.prod(self.experts.shape), contiguous(self.input.shape, self.dtype)
        hidden = contiguous((count, self.gate_up.shape[1]), self.dtype) if self.keeps else self.dtype
        offsets, slots = contiguous(self.down.shape[:1], torch.int32), contiguous(self.experts.shape, torch.int64)
        return [result, hidden, offsets, slots, contiguous((count,), torch.int32), contiguous((count,), torch.float32)]

    def _check(self) -> None:
        self.check_dtypes(["gate_up", "down", "gate_up_bias", "down_bias"])
        check_leading(self.name, "experts", self.experts, "input", self.input, trailing=1)
        check_dtype(self.name, "weights", self.weights.dtype, MATMUL_DTYPES)
        check_same_shape(self.name, "weights", self.weights, "experts", self.experts)
        d, gate_up, down = self.input.shape[-1], list(self.gate_up.shape), list(self.down.shape)
        if len(gate_up) != 3 or not can_be_equal(gate_up[2], d) or not can_be_equal(gate_up[1] % 2, 0):
            raise RuntimeError(
                f"{self.name}: gate_up has shape {gate_up}, but input of width {d} needs [experts, 2 * inner, {d}]"
            )
        wanted = [gate_up[0], d, gate_up[1] // 2]
        if not has_shape(self.down, wanted):
            raise RuntimeError(f"{self.name}: down has shape {down}, but gate_up {gate_up} needs {wanted}")
        for name, shape in (("gate_up", gate_up), ("down", down)):
            if bias := self.spec(f"{name}_bias"):
                if not has_shape(bias, shape[:2]):
                    needs = f"{name} {shape} needs {shape[:2]}"
                    raise RuntimeError(f"{self.name}: {name}_bias has shape {list(bias.shape)}, but {needs}")
                if is_known(d * gate_up[1] == 0):
                    raise RuntimeError(f"{self.name}: with a {name}_bias, d and inner must be at least 1")
        if self.alpha and self.activation != "silu":
            raise ValueError(f'{self.name}: alpha is for the activation "silu", and not for "{self.activation}"')

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        result, hidden, *others = reference.block(*operands[:-3], gate=self.gate(operands), dtype=self.dtype)
        return result, only_if(self.keeps, hidden), *others

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, math.prod(self.experts.shape), self.input.shape[-1], 2 * self.inner, True)

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps = config or problem.choose_config(), GroupedSteps(self, problem)
        offsets, slots, sources, scales = map(self.buffer, ("offsets", "slots", "sources", "scales"))
        given = self.pointers("weights", "offsets", "slots", "sources", "scales") | {"weights": in_order(self.weights)}
        steps.steps += ordering_steps(self.ref("experts"), problem.experts, steps.scratch, **given)
        row_tiles, gated = steps.row_tiles(offsets, config.rows), steps.take_rows(self.inner)
        is_scaled = reference.scales_gated_rows(self.dtype)
        with steps.scratch.borrowed():
            tokens = steps.tokens(steps.operand("input"), slots, sources, config.copies)
            tile = config.within(config.rows, problem.width)
            gate_up = steps.stack(steps.operand("gate_up"), may_be_transposed=self.interleaved)
            given = steps.matmul(tokens, gate_up, tile, 1 if self.interleaved else 2) | self.gate_arguments()
            given |= {
                "bias_ptr": self.buffer("gate_up_bias"),
                "biases": self.gate_up_bias and in_order(self.gate_up_bias),
            }
            hidden = result_matrix(self, "hidden").buffer if self.keeps else None
            given |= {"hidden_ptr": hidden, "half": gate_half(self.dtype, problem.slots, self.inner)}
            given |= {
                "gated_ptr": gated.buffer,
                "dst": rows_in(gated),
                "scales_ptr": scales,
                "row_tiles_ptr": row_tiles[0],
            }
            programs = row_tiles[1] * ceil_div(problem.width, tile.columns)
            steps.launch(gate_kernel, programs, given, tile)
        terms = steps.take_rows(problem.k_dim)
        down, bias = steps.stack(steps.operand("down")), steps.operand("down_bias")
        steps.linear(gated, down, bias, row_tiles, terms, config, only_if(bias and is_scaled, scales))
        ref = with_leading(terms, (problem.slots,))
        weights = None if is_scaled else self.ref("weights")
        summing, summed = combining(ref[1], self.experts, problem.gpu), [self.ref("slots"), ref, weights]
        steps.steps += combining_steps(summing, summing.choose_config(), summed, self.buffer("result"), steps.scratch)
        return steps.plan(config)

    def constant_results(self) -> Sequence[str]:
        """The hidden rows are not among them, so that a second derivative is refused and never silently zero."""
        return ("scales",)

    def saved(self) -> Sequence[str | None]:
        if not self.keeps:  # as in a program that was exported without gradients
            return self.operand_names
        for_gradients = only_if(self.gate_up.requires_grad, "input"), only_if(self.input.requires_grad, "gate_up")
        for_down_bias = ("down_bias", "experts", "weights") if self.down_bias else ()
        return *for_gradients, *for_down_bias, "down", *_NUMBERS, *self.inner_results

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        """The order of these steps keeps the least in memory at once."""
        if grads.hidden is not None:
            self._refuse("a second derivative")
        forward = saved
        if not self.keeps:
            operands = [getattr(saved, name) for name in self.operand_names]
            options = (self.activation, True, self.autocast, self.interleaved)
            forward = named(self.result_names)(call(MoeExperts, operands, options))
        offsets, slots, sources = forward.offsets, forward.slots, forward.sources
        weights_dtype = self.weights.dtype if self.weights.requires_grad else None
        down_dtype = self.down.dtype if self.down.requires_grad else None
        others = (offsets, slots, sources, forward.scales, saved.limit, saved.alpha, saved.up_offset)
        of_hidden, of_weights, of_down = call(
            MoeExpertsBackward,
            (grads.result, saved.down, forward.release("hidden"), *others),
            (weights_dtype, down_dtype, self.activation, self.autocast, self.interleaved),
        )
        gradients = {"weights": only_if(weights_dtype, of_weights), "down": only_if(down_dtype, of_down)}
        if self.down_bias:
            gradients |= self._through_down_bias(saved, grads.result, gradients["weights"])
        if self.gate_up_bias and self.gate_up_bias.requires_grad:
            gradients["gate_up_bias"] = bias_gradient(self, self.gate_up_bias, of_hidden, offsets)
        if self.gate_up.requires_grad:
            gradients["gate_up"] = stack_gradient(self, self.gate_up, of_hidden, saved.input, offsets, slots, sources)
        if self.input.requires_grad:
            (terms,) = call(GroupedLinear, (of_hidden, saved.gate_up.mT, offsets, None), (False, self.autocast))
            del of_hidden
            gradients["input"] = moe_combine(terms, slots)
        return self.by_operand(**gradients)

    def _through_down_bias(self, saved: Named, grad: Tensor, of_weights: Tensor | None) -> dict[str, Any]:
        """The bias's share of the result is a `sparse_matmul` of the router's weights with it."""
        count, bias, gradients = self.down.shape[0], saved.down_bias, {}
        experts = (ids := saved.experts.long()).masked_fill(ids == count, -1)
        if of_weights is not None:
            (term,) = call(GatherLinear, (grad, bias.to(self.dtype), experts, None, None), (torch.float32,))
            gradients["weights"] = (of_weights + term).to(of_weights.dtype)
        if self.spec("down_bias").requires_grad:
            options = (count, bias.dtype, None, torch.float32)
            gradients["down_bias"] = call(TableGradient, (saved.weights, experts, grad, None), options)[0]
        return gradients


@register
class MoeExpertsBackward(_Gated):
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
    limit: Any = optional_runtime()
    alpha: Any = optional_runtime()
    up_offset: Any = optional_runtime()
    interleaved: bool = False

    name = "moe_experts_backward"
    schema = (
        "(Tensor grad, Tensor down, Tensor hidden, Tensor offsets, Tensor slots, Tensor sources, Tensor scales,"
        ' ScalarType? weights_dtype, ScalarType? down_dtype, str activation="silu", ScalarType? autocast=None,'
        f" {_GATE_SCHEMA}) -> (Tensor, Tensor, Tensor)"
    )
    table_name, differentiable, mixes_rows = "down", ("grad", "down", "hidden"), True
    result_names = ("hidden_grad", "weights_grad", "down_grad")

    def outputs(self) -> list[Output]:
        wanted = ((self.hidden, self.dtype), (self.slots, self.weights_dtype), (self.down, self.down_dtype))
        return [contiguous(like.shape, dtype) if dtype else self.dtype for like, dtype in wanted]

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        results = reference.block_backward(*operands[:-3], gate=self.gate(operands), dtype=self.dtype)
        dtypes = (self.dtype, self.weights_dtype, self.down_dtype)
        return [x.to(dtype).contiguous() if dtype else None for x, dtype in zip(results, dtypes, strict=True)]

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, self.hidden.shape[0], self.down.shape[1], self.inner, True)

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps, count = config or problem.choose_config(), GroupedSteps(self, problem), problem.slots
        offsets, slots, sources, scales = map(steps.packed, ("offsets", "slots", "sources", "scales"))
        tile = config.within(config.rows, self.inner)
        column_tiles = ceil_div(self.inner, tile.columns)
        gated = steps.take_rows(self.inner) if self.down_dtype else None
        is_scaled, ref = reference.scales_gated_rows(self.dtype), steps.operand("grad")
        grad = steps.tokens(ref, slots, sources, config.copies)
        with steps.scratch.borrowed():
            hidden, (row_tiles, most) = steps.packed("hidden", is_wide=True), steps.row_tiles(offsets, tile.rows)
            terms = (
                steps.scratch.take(torch.float32, count * column_tiles, vectors=False) if self.weights_dtype else None
            )
            given = steps.matmul(grad, steps.stack(transposed(steps.operand("down"))), tile)
            given |= {"hidden_ptr": hidden, "half": gate_half(hidden.dtype, count, self.inner), "scales_ptr": scales}
            given |= {"hidden_grad_ptr": result_matrix(self, "hidden_grad").buffer, "gated_ptr": gated and gated.buffer}
            given |= {"dst": rows_in(gated) if gated else given["half"], "terms_ptr": terms, "row_tiles_ptr": row_tiles}
            given |= self.gate_arguments() | {"hidden_grads": rows_in(result_matrix(self, "hidden_grad"))}
            given["PASSES_AT_LIMIT"] = bool(self.limit) and clamp_passes_at_limit()
            steps.launch(gate_backward_kernel, most * column_tiles, given, tile)
            if self.weights_dtype:
                given = {"terms_ptr": terms, "slots_ptr": slots, "result_ptr": self.buffer("weights_grad")}
                given |= {"slots": count, "column_tiles": column_tiles, "BLOCK": SLOTS_A_PROGRAM}
                steps.launch(slot_sums_kernel, ceil_div(count, SLOTS_A_PROGRAM), given)
        if gated:
            if not is_scaled:  # the plain copy has served, so the scaled one may take its place
                copy = grad.matrix if config.copies else steps.take_rows(problem.k_dim)
                grad = steps.dispatched(ref, slots, copy, scales)
            tile = problem.for_gradient(gathers=bool(grad.sources))
            steps.weight_gradient(grad, Factor(gated), offsets, result_matrix(self, "down_grad"), tile)
        return steps.plan(config)
