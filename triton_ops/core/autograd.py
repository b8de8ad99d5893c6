"""Hands an op's derivatives to autograd: for a plain call, for the registered op, and for `torch.func`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import SYMBOLIC_TYPES
from triton_ops.core.compat import bare_apply, is_transforming, is_watched, release_saved
from triton_ops.core.op import Op, Operands, Options, Run, named, picker
from triton_ops.core.tensors import spec_of


def may_need_gradient(tensor: Tensor) -> bool:
    """Forward mode and `torch.func` do not say which tensors they differentiate."""
    return tensor.requires_grad or (is_transforming() and tensor.is_floating_point())


def operand_spec_of(operand: Any) -> Any:
    """The `TensorSpec` of a tensor that may be fake, the type of a number that may be symbolic, or None."""
    if isinstance(operand, Tensor):
        return spec_of(operand, may_need_gradient(operand))
    return None if operand is None else SYMBOLIC_TYPES.get(type(operand), type(operand))


def describe(op: type[Op], operands: Operands, options: Options) -> Any:
    return op.describe([operand_spec_of(x) for x in operands], options)


def detached(operands: Operands, kept: Sequence[int]) -> list[Any]:
    """Detaches all but the `kept` operands, so that the graph has no edge to one that never gets a gradient."""
    is_cut = [at not in kept and isinstance(x, Tensor) and x.requires_grad for at, x in enumerate(operands)]
    return [x.detach() if cut else x for x, cut in zip(operands, is_cut, strict=True)]


class Saving:
    """Turns the names that a call saves into positions, once for all calls that share its plan."""

    def __init__(self, call: Op) -> None:
        names, operands = list(filter(None, call.saved())), tuple(call.operand_names)
        numbers = [name for name in names if name in operands and not call.spec(name)]
        tensors = [name for name in names if name not in numbers]
        self.pick_tensors, self.pick_numbers = (picker(list(map(call.position, each))) for each in (tensors, numbers))
        self.saved = named((*tensors, *numbers), absent=(*operands, *call.result_names))
        self.grads, self.nones = named(tuple(call.result_names)), (None,) * len(operands)


def save(ctx: Any, call: Op, operands: Operands, results: Sequence[Any], saving: Saving | None = None) -> Sequence[Any]:
    saving, values = saving or Saving(call), (*operands, *results)
    ctx.state = call, saving, saving.pick_numbers(values)
    ctx.save_for_backward(*(tensors := saving.pick_tensors(values)))
    ctx.set_materialize_grads(False)
    return tensors


def constants_among(call: Op, results: Sequence[Tensor]) -> list[Tensor]:
    """Picks the results without a gradient, of a call that has come through the dispatcher."""
    constant, described = call.constant_results(), zip(call.result_names, call.outputs(), results, strict=True)
    return [
        x
        for name, spec, x in described
        if name in constant or isinstance(spec, torch.dtype) or not x.is_floating_point()
    ]


def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """Returns None for a `Function`'s first argument, then the operands' gradients. Autograd takes surplus Nones."""
    call, saving, numbers = ctx.state
    for grad in grads:
        if grad is not None:
            saved = saving.saved(ctx.saved_tensors + numbers)
            if call.frees_saved and not is_watched():
                release_saved(ctx)
            return None, *call.backward(saved, saving.grads(grads)), *saving.nones
    return None, *saving.nones


@dataclass(frozen=True)
class _Site:
    """What a `Function` needs besides the operands, as one argument that no transform takes apart."""

    run: Run
    subject: Any  # an `Op`, or under a transform a function that describes one
    saving: Saving | None = None
    constant_results: Sequence[int] = ()


def recording(call: Op, run: Run, recorded: Sequence[int], differentiable: Sequence[int]) -> Run:
    """Gives `run` a node in the graph, where the operands at `recorded` require a gradient."""
    if not set(recorded) & set(differentiable):
        return torch.no_grad()(run) if call.device.type == "cpu" else run  # a reference is made of torch's ops
    site = _Site(run, call, Saving(call), list(map(call.result_names.index, call.constant_results())))
    apply = functools.partial(bare_apply(_function_named(call.name, _Plain)), site)
    if set(recorded) <= set(differentiable):
        return apply
    return lambda *operands: apply(*detached(operands, differentiable))


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: _Site, *operands: Any) -> Any:
        results = site.run(*operands)
        save(ctx, site.subject, operands, results, site.saving)
        if site.constant_results:
            ctx.mark_non_differentiable(*[results[at] for at in site.constant_results])
        return results

    backward = staticmethod(backward)


def call_transformable(op: type[Op], operands: Operands, options: Options, run: Callable[..., Any]) -> Any:
    """A registered op's own autograd supports neither `torch.func` nor forward mode."""
    site = _Site(lambda *given: run(op, given, options), lambda given: describe(op, given, options))
    return _function_named(op.name, _Transformable).apply(site, *operands)


class _Transformable(torch.autograd.Function):
    """`torch.func` needs a `setup_context`, which makes `apply` inspect a signature on every call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(site: _Site, *operands: Any) -> Any:
        return site.run(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        site, *operands = inputs
        call, ctx.result_count = site.subject(operands), len(output)
        ctx.save_for_forward(*save(ctx, call, operands, output))
        ctx.state = call.wanting(ctx.needs_input_grad[1:]), *ctx.state[1:]
        ctx.mark_non_differentiable(*constants_among(call, output))

    backward = staticmethod(backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        call, saving, numbers = ctx.state
        given = call.jvp(saving.saved((*ctx.saved_tensors, *numbers)), call.by_name(tangents[1:]))
        return *given, *[None] * (ctx.result_count - len(given))


@functools.cache
def _function_named(name: str, base: type) -> Any:
    """The name shows in a `grad_fn`, and in a profile."""
    return type(name.title().replace("_", ""), (base,), {})
