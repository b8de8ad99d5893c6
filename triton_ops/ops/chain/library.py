"""Gives a program its autograd, by further chains, and registers `torch.ops.triton_ops.fuse` for compilers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from triton_ops.ops import dispatch
from triton_ops.ops.batching import Batched, aligned, keeps_meaning, one_by_one, sample_of
from triton_ops.ops.chain.chain import Chain
from triton_ops.ops.chain.eager import Run, prepare
from triton_ops.ops.chain.gradients import Derivatives
from triton_ops.ops.chain.program import Program, infer_results, parse
from triton_ops.ops.chain.tracing import may_need_gradient
from triton_ops.ops.dispatch import has_dtensor, is_observed, is_transforming, untraced
from triton_ops.ops.memory import check_memory, is_plain
from triton_ops.ops.pointwise.calling import EACH_OP
from triton_ops.ops.pointwise.inference import signature_of
from triton_ops.ops.sizes import is_same_shape

_NAME = "triton_ops::fuse"


def bind(program: Program, operands: Sequence[Any]) -> Run:
    """What runs `program` on operands like these, as long as torch's modes and transforms stay as they are."""
    if not program.results:
        return lambda _: ()
    if has_dtensor(operands):
        return lambda operands: dispatch.on_dtensors("fuse", program, *operands)
    count = program.tensor_count

    def through_op(operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        return tuple(torch.ops.triton_ops.fuse.default(*_packed(program, operands)))

    is_direct = not is_observed() and all(map(is_plain, operands[:count]))
    if not is_direct and (torch.compiler.is_compiling() or not is_transforming()):
        return through_op
    run, tape = prepare(program, operands) if is_direct else through_op, _Tape(program, operands)
    if not is_transforming() and not (torch.is_grad_enabled() and any(tape.derivatives.has_gradient)):
        return run
    apply = _Transformable.apply if is_transforming() else _Differentiable.apply
    return lambda operands: apply(tape, run, *operands)


def _packed(program: Program, operands: Sequence[Any]) -> tuple[str, list[torch.Tensor], list[Any]]:
    """The registered op's arguments. `torch.export.save` takes only a list of numbers of one type, and no empty one."""
    if torch.compiler.is_exporting():
        program, operands = program.with_constant_numbers(operands)
    count = program.tensor_count
    return program.text, list(operands[:count]), list(operands[count:]) or [0]


def _unpacked(text: str, tensors: list[torch.Tensor], numbers: list[Any]) -> tuple[Program, Sequence[Any]]:
    program = parse(text)
    return program, (*tensors, *numbers)[: len(program.operands)]


_derivatives = functools.lru_cache(maxsize=4096)(Derivatives)


@functools.lru_cache(maxsize=4096)
def _backward_chain(derivatives: Derivatives, broadcast: tuple[str, ...]) -> Chain:
    return Chain(
        lambda *arguments: derivatives.backward(broadcast, *arguments), f"{derivatives.program.function} backward", bind
    )


@functools.lru_cache(maxsize=4096)
def _jvp_chain(derivatives: Derivatives) -> Chain:
    return Chain(derivatives.jvp, f"{derivatives.program.function} jvp", bind)


class _Tape:
    """What autograd keeps of the calls with such operands."""

    def __init__(self, program: Program, operands: Sequence[Any]) -> None:
        tensors = dict(zip(program.operands[: program.tensor_count], operands, strict=False))
        wanted = [name for name, x in tensors.items() if may_need_gradient(x)]
        self.derivatives = _derivatives(program, frozenset(wanted))
        self._shapes = {name: x.shape for name, x in tensors.items()}
        self._needed = [program.operands.index(name) for name in self.derivatives.needed_operands]
        # Forward mode needs all, and vmap wants the same tensors saved for both modes.
        kept = range(len(program.operands)) if is_transforming() else self._needed
        self._tensors = [at for at in kept if at < len(tensors)]
        self._numbers = [at for at in kept if at >= len(tensors)]
        self._inert = [at for at, has_gradient in enumerate(self.derivatives.has_gradient) if not has_gradient]

    def remember(self, ctx: Any, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
        ctx.tape, ctx.numbers = self, [operands[at] for at in self._numbers]
        ctx.save_for_backward(*[operands[at] for at in self._tensors])
        ctx.set_materialize_grads(False)
        if self._inert:
            ctx.mark_non_differentiable(*[results[at] for at in self._inert])

    @untraced
    def backward(self, ctx: Any, grads: Sequence[torch.Tensor | None]) -> Sequence[Any]:
        """One launch for each shape of result. Autograd sums a gradient that is too large, and gives it its dtype."""
        kept = dict(zip(self._tensors + self._numbers, (*ctx.saved_tensors, *ctx.numbers), strict=True))
        known, totals = [kept[at] for at in self._needed], [None] * len(self.derivatives.program.operands)
        while (shape := next((grad.shape for grad in grads if grad is not None), None)) is not None:
            alike = [grad if grad is not None and is_same_shape(grad.shape, shape) else None for grad in grads]
            grads = [grad if taken is None else None for grad, taken in zip(grads, alike, strict=True)]
            broadcast = tuple([name for name, each in self._shapes.items() if not is_same_shape(each, shape)])
            terms = _backward_chain(self.derivatives, broadcast).call((*known, *alike))
            totals[: len(self._shapes)] = map(_sum, totals, terms, self._shapes.values())
        return totals


def _sum(total: Any, term: Any, shape: Sequence[int]) -> Any:
    if total is None or term is None:
        return term if total is None else total
    return EACH_OP.add(total.sum_to_size(shape), term.sum_to_size(shape))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, run: Run, *operands: Any) -> Any:
        results = run(operands)
        tape.remember(ctx, operands, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, *ctx.tape.backward(ctx, grads)


class _Transformable(_Differentiable):
    """`torch.func` needs a `setup_context`, which makes `apply` inspect a signature on every call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tape: _Tape, run: Run, *operands: Any) -> Any:  # type: ignore[override]
        return run(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        tape, _, *operands = inputs
        tape.remember(ctx, operands, output)
        ctx.save_for_forward(*operands[: tape.derivatives.program.tensor_count])

    @staticmethod
    @untraced
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        return _jvp_chain(ctx.tape.derivatives).call((*ctx.saved_tensors, *ctx.numbers, *tangents[2:]))


def _run(text: str, tensors: list[torch.Tensor], numbers: list[float]) -> list[torch.Tensor]:
    program, operands = _unpacked(text, tensors, numbers)
    check_memory(program.function, program.operands, tensors)
    return list(prepare(program, operands)(operands))


def _run_in_steps(text: str, tensors: list[torch.Tensor], numbers: list[float]) -> list[torch.Tensor]:
    """For the batches of `is_grads_batched`. torch loops over those for any op but one that takes a list."""
    program, operands = _unpacked(text, tensors, numbers)
    return program.evaluate(operands, lambda op, *arguments: getattr(EACH_OP, op)(*arguments))


def _fake(text: str, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    program, operands = _unpacked(text, tensors, numbers)
    return [each.result.empty() for each in infer_results(program, [*map(signature_of, operands)])]


def _vmap(info: Any, dims: Sequence[Any], text: str, tensors: list[torch.Tensor], numbers: list[Any]) -> Batched:
    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return torch.ops.triton_ops.fuse.default(text, list(tensors), numbers)

    program, dims = parse(text), dims[1]
    batched = {name for name, dim in zip(program.operands, dims, strict=False) if dim is not None}
    if not keeps_meaning(tensors, dims, program.dtypes.values()) or _fills_with(batched, program):
        return one_by_one(run, tensors, dims, info.batch_size)
    samples, varying = _fake(text, [*map(sample_of, tensors, dims)], numbers), program.depending_on(batched)
    results = zip(program.results, run(*aligned(tensors, dims)), samples, strict=True)
    return (
        [result.view(info.batch_size, *like.shape) if name in varying else result for name, result, like in results],
        [0 if name in varying else None for name in program.results],
    )


def _fills_with(operands: set[str], program: Program) -> bool:
    """`masked_fill` takes only a 0-d value."""
    names = program.depending_on(operands)
    return any(step.op == "masked_fill" and step.arguments[2] in names for step in program.steps.values())


def _remember(ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
    program, operands = _unpacked(*inputs)
    _Tape(program, operands).remember(ctx, operands, output)
    ctx.has_numbers = bool(inputs[2])


def _backward(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
    gradients = ctx.tape.backward(ctx, grads)[: ctx.tape.derivatives.program.tensor_count]
    return None, list(gradients), None if ctx.has_numbers else []  # to torch, an empty list is one of tensors


torch.library.define(
    _NAME,
    "(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
torch.library.impl(_NAME, "default", _run)
torch.library.impl(_NAME, "Batched", _run_in_steps)
torch.library.register_fake(_NAME, _fake)
torch.library.register_vmap(_NAME, _vmap)
torch.library.register_autograd(_NAME, _backward, setup_context=_remember)
