"""The descriptions of the elementwise ops. A chain of steps takes one launch for each shape of result."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.batching import Batched, Dims, describe_sample, one_by_one, with_rank
from triton_ops.core.entry import through_dispatcher
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Operands, Options, variadic
from triton_ops.core.plan import Number, Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import OperandSpec, TensorSpec
from triton_ops.core.variadic import Variadic
from triton_ops.ops.elementwise import reference
from triton_ops.ops.elementwise.calls import apply
from triton_ops.ops.elementwise.configs import Config, Traversal, chain_config, traversal_of
from triton_ops.ops.elementwise.ir.derivatives import DERIVATIVES
from triton_ops.ops.elementwise.ir.inference import Inferred, infer
from triton_ops.ops.elementwise.ir.primitives import PRIMITIVES, PUBLIC, Primitive
from triton_ops.ops.elementwise.ir.program import Instruction, Program, infer_results, parse
from triton_ops.ops.elementwise.ir.values import cast, linearise
from triton_ops.ops.elementwise.plan import plan_elementwise
from triton_ops.ops.elementwise.space import ELEMENTWISE
from triton_ops.ops.elementwise.tracing.gradients import Tape
from triton_ops.tuning.tunable import Tunable


class Chain(Variadic):
    """Its operands are as many as its program's, and each is a tensor or a number."""

    program: Program
    takes_any_strides = False

    @functools.cached_property
    def inferred(self) -> Sequence[Inferred]:
        return infer_results(self.program, self.operands)

    def outputs(self) -> list[TensorSpec]:
        return [each.result for each in self.inferred]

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
        return Tape(self.program, self.operands, self.outputs())

    def constant_results(self) -> Sequence[str]:
        return self._tape.constant_results

    def saved(self) -> Sequence[str]:
        return self._tape.saved

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        return self._tape.backward(saved, grads)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor | None]:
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
    operands: tuple[OperandSpec, ...] = variadic()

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

    @classmethod
    def signature(cls, options: Options) -> Program:
        return options[0]

    @property
    def result_names(self) -> Sequence[str]:  # type: ignore[override]
        return self.program.results

    @classmethod
    def differentiable_positions(cls, options: Options) -> Sequence[int]:
        return range(len(options[0].operands))


_MOST_OPERANDS = 4
_FUNCTIONS = {name: each.function for name, each in PUBLIC.items()} | {"select": "select"}


@register
class Pointwise(Chain, Tunable):
    """A single elementwise op: a chain of one step, which can also be tuned, and can write to an `out`."""

    primitive: str
    operands: tuple[OperandSpec, ...] = variadic()
    out: TensorSpec | None = variadic(default=None)  # one more operand, in place of the result

    name, space = "pointwise", ELEMENTWISE
    # A schema has no type for "tensor or number", so each operand has two arguments, of which one is None.
    schema = (
        f"(str op, {', '.join(f'Tensor? tensor{at}, Scalar? number{at}' for at in range(_MOST_OPERANDS))}) -> Tensor"
    )

    @functools.cached_property
    def inferred(self) -> Sequence[Inferred]:
        return [infer(PRIMITIVES[self.primitive], self.operands)]

    @functools.cached_property
    def program(self) -> Program:  # type: ignore[override]
        named = zip((*self.operand_names, "result"), (*self.operands, self.inferred[0].result), strict=True)
        dtypes = {name: each.dtype for name, each in named if isinstance(each, TensorSpec)}
        return Program.of_one_step(self.function, Instruction(self.primitive, self.operand_names), dtypes)

    def outputs(self) -> list[TensorSpec]:
        return [self.out] if self.out else super().outputs()

    def takes_config(self) -> bool:
        return self.primitive in PUBLIC

    def problem(self, gpu: Gpu) -> Traversal:
        value = cast(self.inferred[0].value, self.result.dtype)
        return traversal_of({len(self.operands): value}, [*self.operands, self.result])

    def plan(self, problem: Traversal, config: Config | None) -> Plan:
        return plan_elementwise(problem, config)

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return (operands[-1].copy_(super().reference(*operands[:-1])[0]),) if self.out else super().reference(*operands)

    @classmethod
    def to_schema(cls, operands: Operands, options: Options) -> Sequence[Any]:
        arguments: list[Any] = [None] * (2 * _MOST_OPERANDS)
        for position, x in enumerate(operands):
            arguments[2 * position + (not isinstance(x, Tensor))] = x
        return options[0], *arguments

    @classmethod
    def from_schema(cls, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        return [x for x in arguments[1:] if x is not None], (arguments[0],)

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        return _FUNCTIONS

    @classmethod
    def signature(cls, options: Options) -> Primitive:
        return PRIMITIVES[options[0]]

    @classmethod
    def can_cast_to_out(cls, options: Options) -> bool:
        return cls.signature(options).function not in ("where", "select")

    @classmethod
    def differentiable_positions(cls, options: Options) -> Sequence[int]:
        formulas = DERIVATIVES.get(options[0], ())
        return [at for at, name in enumerate(cls.signature(options).operands) if name in formulas]


@torch.library.impl("triton_ops::fuse", "Batched")
def _run_in_steps(*arguments: Any) -> list[Tensor]:
    """Serves the batches of `is_grads_batched`. torch loops over those for any op but one that takes a list."""
    operands, (program,) = Fuse.from_schema(arguments)
    return program.evaluate(operands, lambda name, *given: apply(name, given))
