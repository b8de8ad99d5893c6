"""A chain of elementwise steps as an op: one launch for each shape of result. `fuse` makes such chains."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.batching import Batched, Dims, describe_sample, one_by_one, with_rank
from triton_ops.core.entry import call, through_dispatcher
from triton_ops.core.op import Op, Operands, Options, Saved
from triton_ops.core.plan import Number, Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.elementwise import reference
from triton_ops.ops.elementwise.configs import traversal_of
from triton_ops.ops.elementwise.inference import Inferred, Signature
from triton_ops.ops.elementwise.planning import chain_config, plan_elementwise
from triton_ops.ops.elementwise.program import Program, infer_results, parse
from triton_ops.ops.elementwise.values import linearise


class Chain(Op):
    """Its operands are as many as its program's, and each is a tensor or a number."""

    program: Program
    operands: tuple[Signature, ...]
    takes_any_strides = False

    @functools.cached_property
    def inferred(self) -> Sequence[Inferred]:
        return infer_results(self.program, self.operands)

    def outputs(self) -> list[TensorSpec]:
        return [each.result for each in self.inferred]

    @property
    def function(self) -> str:
        return self.program.function

    @property
    def operand_names(self) -> Sequence[str]:
        return self.program.operands

    @property
    def device(self) -> torch.device:
        return self.inferred[0].result.device

    def is_vacuous(self) -> bool:
        return all(0 in each.shape for each in self.outputs())

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        for number in self._numbers:  # unlike the reference's errors, those of a launch name the argument
            number.encode(operands[number.operand])
        return tuple(map(_with_strides, self.program.evaluate(operands, reference.pointwise), self.inferred))

    @functools.cached_property
    def _numbers(self) -> list[Number]:
        return [each for each in linearise([each.value for each in self.inferred])[0] if isinstance(each, Number)]

    @functools.cached_property
    def _tape(self) -> Any:
        from triton_ops.ops.fuse.gradients import Tape  # derivatives are traced, and a trace runs as a chain

        return Tape(self.program, self.operands, self.outputs())

    def constant_results(self) -> Sequence[int]:
        return self._tape.constant_results

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return self._tape.saved(operands, results)

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        return self._tape.backward(saved, grads)

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        return self._tape.jvp(saved, tangents)

    @classmethod
    def batched(cls, operands: Operands, dims: Dims, options: Options, batch_size: int) -> Batched:
        sample, pairs = describe_sample(cls, operands, dims, options), list(zip(operands, dims, strict=True))
        program = sample.program
        varying = program.depending_on(
            name for name, dim in zip(program.operands, dims, strict=True) if dim is not None
        )
        # A 0-d operand has less say in the dtype, may be on the CPU, and may fill. With an axis it would lose all that.
        is_uniform = len({*program.dtypes.values()} - {torch.bool}) <= 1
        is_uniform &= len({x.device for x in operands if isinstance(x, Tensor)}) == 1
        fills = any(step.op == "masked_fill" and step.arguments[2] in varying for step in program.steps.values())
        if fills or not (is_uniform or all(dim is None or x.ndim > 1 for x, dim in pairs)):
            return one_by_one(cls, operands, dims, options, batch_size)
        rank = max(x.ndim + (dim is None) for x, dim in pairs if isinstance(x, Tensor))
        aligned = [x if dim is None else with_rank(x.movedim(dim, 0), rank) for x, dim in pairs]
        results = zip(program.results, through_dispatcher(cls, aligned, options), sample.outputs(), strict=True)
        return (
            [result.view(batch_size, *like.shape) if name in varying else result for name, result, like in results],
            [0 if name in varying else None for name in program.results],
        )


def _with_strides(tensor: Tensor, inferred: Inferred) -> Tensor:
    """A compiler has been promised these strides, and the reference's several steps can end in others."""
    return tensor if tensor.stride() == inferred.result.strides else inferred.result.empty(tensor.device).copy_(tensor)


@register
class Fuse(Chain):
    program: Program
    operands: tuple[Signature, ...]

    name, schema = "fuse", "(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]"

    def plan(self, problem: int, config: None) -> Plan:
        layouts, by_shape = [*self.operands, *self.outputs()], dict[Any, dict[int, Any]]()
        for position, (value, result) in enumerate(self.inferred, len(self.operands)):
            if 0 not in result.shape:
                by_shape.setdefault(result.shape, {})[position] = value
        traversals = [traversal_of(values, layouts) for values in by_shape.values()]
        plans = [plan_elementwise(each, chain_config(each)) for each in traversals]
        return Plan(plans[0].config, tuple(plan.steps[0] for plan in plans), 0)

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return range(len(operands))

    @classmethod
    def describe(cls, specs: Sequence[Any], options: Options) -> "Fuse":
        return cls(options[0], tuple(specs))

    @classmethod
    def checked(cls, operands: Operands, options: Options) -> tuple[Operands, Options]:
        return operands, options

    @classmethod
    def to_schema(cls, operands: Operands, options: Options) -> Sequence[Any]:
        """`torch.export.save` takes only a list of numbers of one type, and no empty one."""
        (program,), count = options, len(options[0].tensors)
        if torch.compiler.is_exporting():
            program, operands = program.with_constant_numbers(operands)
        return program.text, list(operands[:count]), list(operands[count:]) or [0]

    @classmethod
    def from_schema(cls, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        program = parse(arguments[0])
        return (*arguments[1], *arguments[2])[: len(program.operands)], (program,)


def run_program(program: Program, operands: Operands) -> Sequence[Tensor]:
    return call(Fuse, operands, (program,)) if program.results else ()
