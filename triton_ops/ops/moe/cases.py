"""The flags, inputs and baselines of the router and the experts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm
from typing_extensions import Self

from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.cases import FLOAT32_TABLE, TRANSPOSED, MatmulCase, N, is_same_sum, table_from
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.grouped_linear import GroupedGradient, GroupedLinear, GroupedMatmul
from triton_ops.ops.moe.moe_combine import MoeCombine
from triton_ops.ops.moe.moe_dispatch import MoeDispatch
from triton_ops.ops.moe.moe_experts import MoeExperts, MoeExpertsBackward
from triton_ops.ops.moe.moe_route import SCORES, MoeRoute, moe_route
from triton_ops.tuning import data, verify
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import BIAS, MAX_ELEMENTS, Flag, K, switch

EXPERTS = Flag("experts", "how many there are.", None, is_required=True)


EXPERTS_FLAGS = (
    K,
    EXPERTS,
    Flag("inner", "the width of an expert's gate.", None, is_required=True),
    Flag("activation", "silu, gelu, gelu_tanh or relu.", tuple(reference.ACTIVATIONS)),
    FLOAT32_TABLE,
)


def stack_from(first: TensorSpec, experts: int, n: int, float32_table: bool) -> tuple[TensorSpec, Any]:
    """The experts' matrices that the flags describe, and the option `autocast`."""
    if experts * n * first.shape[-1] > MAX_ELEMENTS:
        raise ValueError(f"--experts {experts} of this size are too many: the limit of their weights is 2**40 elements")
    whole, autocast = table_from(first, experts * n, float32_table)
    return contiguous((experts, n, first.shape[-1]), whole.dtype), autocast


def random_stack(spec: TensorSpec, device: torch.device, seed: int) -> Tensor:
    """Makes weights that are scaled as a layer's are, so that a matmul's result is as large as its input."""
    return data.filled(spec, data.USUAL_DATA, -1, device, seed).mul_(spec.shape[-1] ** -0.5)


def _usual_group_top(logits: TensorSpec, groups: int) -> int:
    return 1 if logits.shape[-1:] == (groups,) else 2


class MoeRouteCase(OpCase, MoeRoute):
    is_rounded = True

    flags = (
        *(K, Flag("score", "softmax, sigmoid, sqrt_softplus or none.", SCORES), BIAS),
        *(Flag("groups", "the groups of experts.", 1), Flag("top-groups", "the groups that a token may use.", 1)),
        Flag("group-top", "the scores that rank a group: 2, or 1 in groups of one.", None),
        switch("unnormalized", "normalize=False.", "normalize"),
        *(switch("return-scores", "with all scores."), switch("return-counts", "with the experts' counts.")),
    )

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        bias = contiguous(first.shape[-1:], torch.float32) if fields.pop("bias") else None
        if fields["group_top"] is None:
            fields["group_top"] = _usual_group_top(first, fields["groups"])
        return cls(first, bias, **fields)

    def spelled(self, flag: Flag) -> str:
        if flag.field == "top_groups" and self.groups > 1:
            return f" --top-groups {self.top_groups}"
        is_usual = self.groups == 1 or self.group_top == _usual_group_top(self.logits, self.groups)
        return "" if flag.field == "group_top" and is_usual else super().spelled(flag)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        bias = self.bias and data.make_input("randn", self.bias.shape, torch.float32, 0, first.device, 1) / 10
        return [bias, 1.0, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Tensor | None]:
        (logits, bias), score = inputs[:2], self.score
        scores = logits.softmax(-1, dtype=torch.float32) if score == "softmax" else reference.scores_of(logits, score)
        choice, counts = scores if bias is None else scores + bias, None
        if self.groups > 1:
            choice = choice.unflatten(-1, (self.groups, -1))
            ranks = choice.topk(self.group_top).values.sum(-1)
            kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(-1, ranks.topk(self.top_groups).indices, True)
            choice = choice.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
        weights, experts = choice.topk(self.k)
        if bias is not None or self.groups > 1:
            weights = scores.gather(-1, experts)
        if self.return_counts:
            chosen = experts.flatten()
            counts = chosen.new_zeros(logits.shape[-1]).scatter_add_(0, chosen, torch.ones_like(chosen))
        weights = weights / weights.sum(-1, keepdim=True) if self.normalize else weights
        return weights, experts, scores if self.return_scores else None, counts

    def expected(self, *inputs: Any) -> Sequence[Tensor | None]:
        """Our own scores decide, if they are right, because their last bit can settle a near tie."""
        scores = reference.scores_of(inputs[0], self.score)
        ours: Any = moe_route(
            inputs[0].detach(), 1, score=self.score, groups=self.groups, top_groups=1, group_top=1, return_scores=True
        ).scores
        decides = ours.dtype == scores.dtype and verify.is_close(ours, scores)
        return self.results_from(ours + (scores - scores.detach()) if decides else scores, *inputs)


class MoeDispatchCase(OpCase, MoeDispatch):
    family, flags = "experts", (K, EXPERTS)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        return cls(first, contiguous((*first.shape[:-1], fields["k"]), torch.int64), fields["experts"])

    def spelled(self, flag: Flag) -> str:
        return flag.spelled(self.num_experts) if flag is EXPERTS else super().spelled(flag)

    @property
    def elements(self) -> int:
        return math.prod(self.result.shape)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the routing."""
        experts = data.expert_choices(kind, self.experts.shape, self.num_experts, device)
        return [data.filled(self.input, data.USUAL_DATA, -1, device), experts]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        (input, experts), positions = inputs, torch.arange(inputs[1].numel(), device=inputs[1].device)
        keys, order = experts.flatten().sort(stable=True)
        ends = torch.arange(1, self.num_experts + 1, device=keys.device)
        slots = torch.empty_like(order).scatter_(0, order, positions).view_as(experts)
        return input.reshape(-1, input.shape[-1])[order // self.k], torch.searchsorted(keys, ends).int(), slots

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        tokens, *others = self.reference(inputs[0].float(), inputs[1])  # so that the gradient adds up in float32
        return tokens.to(self.input.dtype), *others

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return is_same_sum(result, expected, result.dtype)


class MoeCombineCase(MatmulCase, MoeCombine):
    family = "experts"

    flags = (K, switch("unweighted", "with no weights.", negated="weights"))

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        shape = (*first.shape[:-1], fields["k"])
        outputs = contiguous((math.prod(shape), first.shape[-1]), first.dtype)
        weights = contiguous(shape, torch.float32) if fields["weights"] else None
        return cls(contiguous(shape, torch.int64), outputs, weights)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of a routing to 64 experts."""
        slots = reference.ordering(data.expert_choices(kind, self.slots.shape, 64, device), 64)[1]
        floats = enumerate((self.table, self.weights))
        return [slots, *(x and data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in floats)]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        slots, outputs, weights = inputs
        terms = outputs[slots] if weights is None else outputs[slots] * weights[..., None]
        return (terms.sum(-2).to(self.dtype),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return (reference.combine(inputs[1].float(), inputs[0], inputs[2]).to(self.dtype),)


class GroupedCase(MatmulCase, GroupedMatmul):
    family, hard_data = "experts", data.HARD_DATA

    @property
    def elements(self) -> int:
        return max(math.prod(each.shape) for each in (*self.specs, *self.outputs()) if isinstance(each, TensorSpec))

    def spelled(self, flag: Flag) -> str:
        sizes = {"experts": self.table_spec.shape[0], "n": self.table_spec.shape[1]}
        return flag.spelled(sizes[flag.field]) if flag.field in sizes else super().spelled(flag)

    def ordering(self, kind: str, shape: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The offsets, the slots and the sources of a routing of this kind."""
        experts = self.table_spec.shape[0]
        offsets, slots, order = reference.ordering(data.expert_choices(kind, shape, experts, device), experts)
        return offsets, slots, (order // shape[-1]).int()

    def expected(self, *inputs: Any) -> Sequence[Tensor | None]:
        return self.reference(*inputs)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        if not expected.is_floating_point():
            return verify.has_same_bits(result, expected)
        return verify.is_close_in_norm(result, expected, self.dtype)

    is_right_gradient = is_right


class GroupedLinearCase(GroupedCase, GroupedLinear):
    flags, transposed = (EXPERTS, N, FLOAT32_TABLE, TRANSPOSED, BIAS), GroupedLinear.is_transposed

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        first = contiguous((math.prod(first.shape[:-1]), first.shape[-1]), first.dtype)
        weight, autocast = stack_from(first, fields["experts"], n := fields["n"], fields["float32_table"])
        weight = weight._replace(strides=(weight.strides[0], 1, n)) if fields["transposed"] else weight
        bias = contiguous(weight.shape[:2], weight.dtype) if fields["bias"] else None
        return cls(first, weight, contiguous(weight.shape[:1], torch.int32), bias, True, autocast)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the routing."""
        input, bias = (x and data.filled(x, data.USUAL_DATA, -1, device) for x in (self.input, self.bias))
        offsets, _, _ = self.ordering(kind, (self.input.shape[0], 1), device)
        return [input, random_stack(self.weight, device, 1), offsets, bias]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, offsets, bias = inputs
        result = grouped_mm(input, weight.to(self.dtype).mT, offs=offsets)
        if bias is None:
            return (result,)
        experts = torch.searchsorted(offsets, torch.arange(len(input), device=input.device), right=True)
        return (result + bias.to(self.dtype)[experts],)


class GroupedGradientCase(GroupedCase, GroupedGradient):
    differentiated = ()

    flags = (K, EXPERTS, N, FLOAT32_TABLE, switch("dispatched", "the input is already in the experts' order."))

    @property
    def k(self) -> int:
        return self.slots.shape[-1] if self.slots else 1

    @property
    def dispatched(self) -> bool:
        return not self.slots

    @property
    def shown(self) -> TensorSpec:
        return contiguous((math.prod(self.input.shape[:-1]), self.input.shape[-1]), self.dtype)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        slots = contiguous((*first.shape[:-1], fields["k"]), torch.int64)
        stack, autocast = stack_from(first, fields["experts"], fields["n"], fields["float32_table"])
        count, offsets = math.prod(slots.shape), contiguous(stack.shape[:1], torch.int32)
        grad, options = contiguous((count, fields["n"]), first.dtype), (stack.dtype, autocast)
        if fields["dispatched"]:
            return cls(grad, contiguous((count, first.shape[-1]), first.dtype), offsets, None, None, *options)
        return cls(grad, first, offsets, slots, contiguous((count,), torch.int32), *options)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the routing."""
        floats = [data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in enumerate(self.specs[:2])]
        offsets, *others = self.ordering(kind, self.slots.shape if self.slots else (self.grad.shape[0], 1), device)
        return [*floats, offsets, *(others if self.slots else (None, None))]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        grad, input, offsets, _, sources = inputs
        input = input if sources is None else input.reshape(-1, input.shape[-1])[sources]
        return (grouped_mm(grad.T, input, offs=offsets).to(self.table_dtype),)


class MoeExpertsCase(GroupedCase, MoeExperts):
    flags = EXPERTS_FLAGS

    @property
    def k(self) -> int:
        return self.experts.shape[-1]

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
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
        return [input, experts, logits.softmax(-1), *stacks, *[None] * 5]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return super().ours(*inputs)[:1]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, experts, weights, gate_up, down = inputs[:5]
        keys, order = experts.flatten().sort()
        offsets = torch.searchsorted(keys, torch.arange(1, len(down) + 1, device=keys.device)).int()
        tokens = input.reshape(-1, input.shape[-1])[order // self.k]
        gate, up = grouped_mm(tokens, gate_up.to(self.dtype).mT, offs=offsets).chunk(2, -1)
        outputs = grouped_mm(reference.ACTIVATIONS[self.activation](gate) * up, down.to(self.dtype).mT, offs=offsets)
        terms = outputs[order.argsort().view_as(experts)] * weights[..., None].to(self.dtype)
        return (terms.sum(-2),)


class MoeExpertsBackwardCase(GroupedCase, MoeExpertsBackward):
    flags, differentiated = EXPERTS_FLAGS, ()

    @property
    def k(self) -> int:
        return self.slots.shape[-1]

    @property
    def shown(self) -> TensorSpec:
        return contiguous((math.prod(self.leading), self.down.shape[1]), self.dtype)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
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
            *[None] * 3,
        ]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        grad, down, hidden, offsets, slots, sources, scales = inputs[:7]
        grad = grad.reshape(-1, grad.shape[-1])[sources]
        gated, of_hidden, of_scales = reference.Gate(self.activation).backward(
            grouped_mm(grad, down.to(self.dtype), offs=offsets), hidden, scales.to(self.dtype)
        )
        of_down = grouped_mm(grad.T, gated * scales.to(self.dtype)[:, None], offs=offsets)
        return of_hidden, of_scales[slots].float(), of_down.to(down.dtype)
