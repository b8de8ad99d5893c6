"""What the ops with grouped products share, and the two plain ones: a linear layer for each expert, and its gradient.

Those have no public function, but can be tuned and timed as the others.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from triton_ops.core.checks import has_shape
from triton_ops.core.compat import is_known
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Run, Saved, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.experts.tiles import SPAN
from triton_ops.ops.dense_product import operand, result_matrix
from triton_ops.ops.moe_experts import reference
from triton_ops.ops.moe_experts.dispatch import EXPERTS, MOST_EXPERTS, check_slots, clearing_step
from triton_ops.ops.moe_experts.planning import Factor, GroupedSteps
from triton_ops.ops.moe_experts.space import GROUPS, Grouped, Grouping
from triton_ops.ops.products import FLOAT32_TABLE, TRANSPOSED, N, Product, autocast_dtype, table_from
from triton_ops.ops.sparse_products.derivatives import only_if
from triton_ops.tuning import data, verify
from triton_ops.tuning.notation import BIAS, MAX_ELEMENTS, K, Word, switch


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def stack_from(first: TensorSpec, experts: int, n: int, float32_table: bool) -> tuple[TensorSpec, Any]:
    """The experts' matrices that the words describe, and the option `autocast`."""
    if experts * n * first.shape[-1] > MAX_ELEMENTS:
        raise ValueError(f"--experts {experts} of this size are too many: the limit of their weights is 2**40 elements")
    whole, autocast = table_from(first, experts * n, float32_table)
    return contiguous((experts, n, first.shape[-1]), whole.dtype), autocast


def random_stack(spec: TensorSpec, device: torch.device, seed: int) -> Tensor:
    """Scaled as a layer's weights are, so that a product is as large as its input."""
    return data.filled(spec, data.USUAL_DATA, -1, device, seed).mul_(spec.shape[-1] ** -0.5)


class GroupedProduct(Product):
    """Its table is a stack of matrices, with one for each expert."""

    space, family, depends_on_data = GROUPS, "experts", True
    plain_way = "moe_dispatch, torch's own products and moe_combine"

    def grouping(self, gpu: Gpu, slots: int, depth: int, width: int, reads_tokens: bool) -> Grouping:
        experts = self.table_spec.shape[0]
        if experts > MOST_EXPERTS:
            raise RuntimeError(f"{self.name}: {self.table_name} has {experts} experts, and the limit is 2**20")
        check_slots(self.name, "experts" if "experts" in self.operand_names else "input", slots)
        if experts * max(depth, width) >= SPAN.value:
            raise RuntimeError(
                f"{self.name}: {self.table_name} is too large: the experts times a matrix's side must be below 2**30"
            )
        in_tf32 = self.dtype == torch.float32 and _allows_tf32()
        return Grouping(self.name, self.dtype, slots, experts, depth, width, reads_tokens, in_tf32, gpu)

    def bind(self) -> Run:
        """The TF32 setting may change between two calls that share a plan."""
        bind, first = super().bind, super().bind()
        if self.dtype != torch.float32:
            return first
        runs = {_allows_tf32(): first}

        def run(*operands: Any) -> Any:
            if (setting := _allows_tf32()) not in runs:
                runs[setting] = bind()
            return runs[setting](*operands)

        return run

    # For the command line, sweeps and the benchmark.

    @property
    def elements(self) -> int:
        return max(math.prod(each.shape) for each in (*self.specs, *self.outputs()) if isinstance(each, TensorSpec))

    def spelled(self, word: Word) -> str:
        sizes = {"experts": self.table_spec.shape[0], "n": self.table_spec.shape[1]}
        return word.spelled(sizes[word.field]) if word.field in sizes else super().spelled(word)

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


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on each run of a `Dispatch`, with `weight[expert]` and `bias[expert]`. Padding gives zeros."""
    return call(GroupedLinear, (input, weight, offsets, bias), (True, autocast_dtype(input)))[0]


def stack_gradient(of: Product, stack: TensorSpec, grad: Tensor, input: Tensor, *ordering: Tensor) -> Tensor:
    """The ordering is the offsets, and if `input` holds tokens, the slots and the sources."""
    operands = (grad, input, *ordering, None, None)[:5]
    return call(GroupedGradient, operands, (stack.dtype, of.autocast))[0]


@register
class GroupedLinear(GroupedProduct):
    """Unless it `clears` them, the rows past the last offset are left as they were allocated."""

    input: TensorSpec = rows()
    weight: TensorSpec = table()
    offsets: TensorSpec = table()
    bias: TensorSpec | None = table(default=None)
    clears: bool = True
    autocast: torch.dtype | None = None

    name = "grouped_linear"
    schema = (
        "(Tensor input, Tensor weight, Tensor offsets, Tensor? bias=None, bool clears=True,"
        " ScalarType? autocast=None) -> Tensor"
    )
    table_name, mixes_rows, words = "weight", True, (EXPERTS, N, FLOAT32_TABLE, TRANSPOSED, BIAS)

    def outputs(self) -> list[TensorSpec]:
        self.check_dtypes(["weight", "bias"])
        wanted = {"input": (self.input.shape[0], self.weight.shape[-1]), "offsets": self.weight.shape[:1]}
        for name, shape in (wanted | {"bias": self.weight.shape[:-1]}).items():
            given = getattr(self, name)
            if given and not has_shape(given, shape):
                needs = f"weight {list(self.weight.shape)} needs {list(shape)}"
                raise RuntimeError(f"{self.name}: {name} has shape {list(given.shape)}, but {needs}")
        if self.bias and is_known(self.input.shape[1] == 0):
            raise RuntimeError(f"{self.name}: with a bias, input must have a width of at least 1")
        return [contiguous((self.input.shape[0], self.weight.shape[1]), self.dtype)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        input, weight, offsets, bias = operands
        return (reference.linear(input, weight, offsets, self.dtype, bias).to(self.dtype),)

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, self.input.shape[0], self.input.shape[1], self.weight.shape[1], False)

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps, result = config or problem.choose_config(), GroupedSteps(problem), result_matrix(self.result, 4)
        input, weight = steps.matrix(operand(self.input, 0)), steps.stack(operand(self.weight, 1))
        offsets = steps.packed(self.offsets, 2)
        bands = steps.bands(offsets, config.rows)
        if self.clears:
            steps.steps.append(clearing_step(offsets, problem.experts, result, problem.gpu.multiprocessors))
        steps.linear(input, weight, self.bias and operand(self.bias, 3), bands, result, config)
        return steps.plan(config)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        input, weight, offsets, _ = operands
        return (only_if(self.weight.requires_grad, input), only_if(self.input.requires_grad, weight), offsets), ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        (input, weight, offsets), (grad,) = saved, grads
        of_input = of_weight = of_bias = None
        if self.input.requires_grad:
            (of_input,) = call(GroupedLinear, (grad, weight.mT, offsets, None), (True, self.autocast))
        if self.weight.requires_grad and self.transposed:  # laid out as the weight is, or autograd would copy it
            of_weight = stack_gradient(self, self.weight, input, grad, offsets).mT
        elif self.weight.requires_grad:
            of_weight = stack_gradient(self, self.weight, grad, input, offsets)
        if self.bias and self.bias.requires_grad:
            of_bias = stack_gradient(self, self.bias, grad, grad.new_ones(()).expand(grad.shape[0], 1), offsets)[..., 0]
        return of_input, of_weight, None, of_bias

    @property
    def transposed(self) -> bool:
        return self.weight.strides[1] < self.weight.strides[2]

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "GroupedLinear":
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


@register
class GroupedGradient(GroupedProduct):
    """For each expert, `grad.T @ input` over its run. With `slots` and `sources`, `input` has the tokens themselves."""

    grad: TensorSpec = rows()
    input: TensorSpec = table()
    offsets: TensorSpec = table()
    slots: TensorSpec | None = table()
    sources: TensorSpec | None = table()
    table_dtype: torch.dtype
    autocast: torch.dtype | None = None

    name = "grouped_gradient"
    schema = (
        "(Tensor grad, Tensor input, Tensor offsets, Tensor? slots, Tensor? sources, ScalarType table_dtype,"
        " ScalarType? autocast=None) -> Tensor"
    )
    table_name, factor_names, mixes_rows, differentiated = "the weight", ("grad", "input"), True, ()
    words = (K, EXPERTS, N, FLOAT32_TABLE, switch("dispatched", "the input is already in the experts' order."))

    @property
    def table_spec(self) -> TensorSpec:
        return contiguous((self.offsets.shape[0], self.grad.shape[1], self.input.shape[-1]), self.table_dtype)

    def outputs(self) -> list[TensorSpec]:
        return [self.table_spec]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        grad, input, offsets, _, sources = operands
        input = input if sources is None else reference.dispatched(input, sources, offsets)
        return (reference.weight_gradient(grad, input, offsets, self.dtype).to(self.table_dtype),)

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, self.grad.shape[0], self.grad.shape[1], self.input.shape[-1], bool(self.slots))

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps = config or problem.choose_config(), GroupedSteps(problem)
        left, offsets = Factor(steps.matrix(operand(self.grad, 0))), steps.packed(self.offsets, 2)
        if self.slots and self.sources:
            slots, sources = steps.packed(self.slots, 3), steps.packed(self.sources, 4)
            right = steps.tokens(operand(self.input, 1), slots, sources, config.copies)
        else:
            right = Factor(steps.matrix(operand(self.input, 1)))
        steps.weight_gradient(left, right, offsets, result_matrix(self.result, 5), config)
        return steps.plan(config)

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
    def from_words(cls, first: TensorSpec, **fields: Any) -> "GroupedGradient":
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
