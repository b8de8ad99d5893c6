"""Calls a function as a fused chain, by the cheapest way that is right, and differentiates it by further chains."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from triton_ops.ops.chain.captured import Path, paths_to_numbers, read_numbers
from triton_ops.ops.chain.eager import Run, prepare
from triton_ops.ops.chain.gradients import Derivatives
from triton_ops.ops.chain.program import Program, infer_results, parse
from triton_ops.ops.chain.trace import Trace
from triton_ops.ops.chain.tracing import Tracer, parameters_of
from triton_ops.ops.checks import NUMBER_TYPES, as_operand
from triton_ops.ops.dispatch import PLAIN_TYPES, is_observed, is_plain, is_transforming
from triton_ops.ops.pointwise.calling import EACH_OP
from triton_ops.ops.pointwise.inference import signature_of

_NAME = "triton_ops::fuse"
_CONSTANT_TYPES = frozenset((type(None), str, torch.dtype))  # each value has a trace of its own


class Chain:
    """A function, with its traces by the kinds of its arguments, and their launches by the arguments' layouts."""

    def __init__(self, function: Callable[..., Any], name: str, max_nodes: float = math.inf) -> None:
        self._function, self._name, self._max_nodes = function, name, max_nodes
        self._traces: Callable[..., list[Trace]] = functools.lru_cache(maxsize=256)(lambda *kinds: [])
        self._launches: Callable[..., list[tuple[Trace, Run]]] = functools.lru_cache(maxsize=4096)(lambda *keys: [])

    @functools.cached_property
    def captured_paths(self) -> tuple[Path, ...]:
        """Found on the first call, when the function's globals exist."""
        return paths_to_numbers(self._function)

    def captured(self) -> list[Any]:
        return read_numbers(self._function, self.captured_paths)

    def call(self, arguments: Sequence[Any], keywords: tuple[str, ...] = ()) -> Any:
        """The last arguments are passed by `keywords`."""
        captured = self.captured_paths and repr(self.captured())  # as text, which tells 1 from 1.0
        state = (keywords, captured, torch.get_default_dtype(), torch.is_autocast_enabled(), torch.is_grad_enabled())
        keys = None if is_observed() or forward_ad._current_level >= 0 else _plain_keys(arguments)
        if keys is None:
            return self._call_with_care(arguments, state)
        launches = self._launches(state, *keys)
        for trace, run in launches:
            if (values := trace.host_values(arguments)) is not None:
                return trace.returned(values, run(trace.pick_operands(values)))
        trace, values = self._trace_for(arguments, state)
        operands = trace.pick_operands(values)
        run = _bind(trace.program, operands)
        launches.append((trace, run))
        return trace.returned(values, run(operands))

    def _call_with_care(self, arguments: Sequence[Any], state: tuple[Any, ...]) -> Any:
        keywords = state[0]
        if any(isinstance(each, torch.fx.Proxy) for each in arguments):  # it is part of another chain
            count = len(arguments) - len(keywords)
            return self._function(*arguments[:count], **dict(zip(keywords, arguments[count:], strict=True)))
        arguments = [
            each if type(each) in _CONSTANT_TYPES else as_operand(self._name, name, each)
            for name, each in self._named(arguments, keywords)
        ]
        trace, values = self._trace_for(arguments, state)
        operands = trace.pick_operands(values)
        return trace.returned(values, _bind(trace.program, operands)(operands))

    def _trace_for(self, arguments: Sequence[Any], state: tuple[Any, ...]) -> tuple[Trace, list[Any]]:
        traces = self._traces(state, *map(_kind, arguments))
        for trace in traces:
            if (values := trace.host_values(arguments)) is not None:
                return trace, values
        tracer = Tracer(self._max_nodes)
        traces.append(Trace(self._name, tracer, tracer.run(self._function, self._named(arguments, state[0]), state[0])))
        return self._trace_for(arguments, state)

    def _named(self, arguments: Sequence[Any], keywords: Sequence[str]) -> list[tuple[str, Any]]:
        declared = [name for name, each in parameters_of(self._function).items() if each.kind < each.VAR_POSITIONAL]
        count = len(arguments) - len(keywords)
        names = [*declared, *(f"argument_{position}" for position in range(len(declared), count))][:count]
        return list(zip([*names, *keywords], arguments, strict=True))


def _plain_keys(arguments: Sequence[Any]) -> list[Any] | None:
    """All that a launch depends on, or None if an argument needs a closer look."""
    keys: list[Any] = []
    for x in arguments:
        kind = type(x)
        if kind in PLAIN_TYPES and not x.is_neg():
            try:
                keys.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad))
            except RuntimeError:  # a sparse or nested tensor
                return None
        elif kind in NUMBER_TYPES:
            keys.append(kind)
        elif kind in _CONSTANT_TYPES:
            keys.append(x)
        else:
            return None
    return keys


def _kind(x: Any) -> Any:
    """All that a trace depends on."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.device, x.ndim == 0
    return x if type(x) in _CONSTANT_TYPES else type(x)


def _bind(program: Program, operands: Sequence[Any]) -> Run:
    if not program.results:
        return lambda _: ()
    count = program.tensor_count

    def through_op(operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        return tuple(torch.ops.triton_ops.fuse.default(program.text, list(operands[:count]), list(operands[count:])))

    is_direct = not is_observed() and all(map(is_plain, operands[:count]))
    if not is_direct and (torch.compiler.is_compiling() or not is_transforming()):
        return through_op
    run, tape = prepare(program, operands) if is_direct else through_op, _Tape(program, operands)
    if not is_transforming() and not (torch.is_grad_enabled() and any(tape.derivatives.has_gradient)):
        return run
    apply = _Transformable.apply if is_transforming() else _Differentiable.apply
    return lambda operands: apply(tape, run, *operands)


_derivatives = functools.lru_cache(maxsize=4096)(Derivatives)


@functools.lru_cache(maxsize=4096)
def _backward_chain(derivatives: Derivatives, broadcast: tuple[str, ...]) -> Chain:
    return Chain(
        lambda *arguments: derivatives.backward(broadcast, *arguments), f"{derivatives.program.function} backward"
    )


@functools.lru_cache(maxsize=4096)
def _jvp_chain(derivatives: Derivatives) -> Chain:
    return Chain(derivatives.jvp, f"{derivatives.program.function} jvp")


class _Tape:
    """What autograd keeps of the calls with such operands."""

    def __init__(self, program: Program, operands: Sequence[Any]) -> None:
        tensors = dict(zip(program.operands[: program.tensor_count], operands, strict=False))
        # Forward mode and `torch.func` do not say which operands they differentiate.
        wanted = [
            name for name, x in tensors.items() if x.requires_grad or (is_transforming() and x.is_floating_point())
        ]
        self.derivatives = _derivatives(program, frozenset(wanted))
        self._shapes = {name: x.shape for name, x in tensors.items()}
        needed = [program.operands.index(name) for name in self.derivatives.needed_operands]
        self._tensors, self._numbers = (
            [at for at in needed if at < len(tensors)],
            [at for at in needed if at >= len(tensors)],
        )
        self._inert = [at for at, has_gradient in enumerate(self.derivatives.has_gradient) if not has_gradient]

    def remember(self, ctx: Any, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
        ctx.tape, ctx.numbers = self, [operands[at] for at in self._numbers]
        ctx.save_for_backward(*[operands[at] for at in self._tensors])
        ctx.set_materialize_grads(False)
        if self._inert:
            ctx.mark_non_differentiable(*[results[at] for at in self._inert])

    def backward(self, ctx: Any, grads: Sequence[torch.Tensor | None]) -> Sequence[Any]:
        """One launch for each shape of result. Autograd sums a gradient that is too large, and gives it its dtype."""
        known, totals = (*ctx.saved_tensors, *ctx.numbers), [None] * len(self.derivatives.program.operands)
        while (shape := next((grad.shape for grad in grads if grad is not None), None)) is not None:
            alike = [grad if grad is not None and grad.shape == shape else None for grad in grads]
            grads = [grad if taken is None else None for grad, taken in zip(grads, alike, strict=True)]
            broadcast = tuple([name for name, each in self._shapes.items() if each != shape])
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
        count = tape.derivatives.program.tensor_count
        ctx.save_for_forward(*operands[:count])
        ctx.all_numbers = operands[count:]

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        return _jvp_chain(ctx.tape.derivatives).call((*ctx.saved_tensors, *ctx.all_numbers, *tangents[2:]))


def _run(text: str, tensors: list[torch.Tensor], numbers: list[float]) -> list[torch.Tensor]:
    operands = (*tensors, *numbers)
    return list(prepare(parse(text), operands)(operands))


def _fake(text: str, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    return [each.result.empty() for each in infer_results(parse(text), [*map(signature_of, (*tensors, *numbers))])]


def _remember(ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
    text, tensors, numbers = inputs
    _Tape(parse(text), tensors).remember(ctx, (*tensors, *numbers), output)


def _backward(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
    program = ctx.tape.derivatives.program
    gradients = list(ctx.tape.backward(ctx, grads))
    # To torch, an empty list is one of tensors.
    return None, gradients[: program.tensor_count], None if gradients[program.tensor_count :] else []


torch.library.define(
    _NAME,
    "(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _backward, setup_context=_remember)
