"""Runs an op by the cheapest way that is right, and registers `torch.ops.triton_ops.pointwise` for the other ways."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from triton_ops.ops import dispatch
from triton_ops.ops.batching import aligned, keeps_meaning, one_by_one
from triton_ops.ops.checks import NUMBER_TYPES, as_operand, check_dense
from triton_ops.ops.dispatch import has_dtensor, is_observed, is_transforming, make_entries, needs_autograd
from triton_ops.ops.memory import address_of, check_memory, is_plain
from triton_ops.ops.out import refuse_autograd
from triton_ops.ops.pointwise.derivatives import DERIVATIVES, needs
from triton_ops.ops.pointwise.eager import prepare, prepare_out, run_eager, run_eager_into
from triton_ops.ops.pointwise.inference import infer, signature_of
from triton_ops.ops.pointwise.table import STEPS, Op
from triton_ops.ops.symbol import Symbol

_NAME = "triton_ops::pointwise"
_SLOTS = 4


def call(op: Op, operands: Sequence[Any], out: torch.Tensor | None = None) -> torch.Tensor:
    """The common case is spelled out here, `keys_of` included, because each function call adds 0.2 µs to about 10."""
    if out is None and not is_observed() and forward_ad._current_level < 0:
        keys: list[Any] = [op, torch.get_default_dtype()]
        for x in operands:
            kind = type(x)
            if kind in NUMBER_TYPES:
                keys.append(kind)
            elif (address := address_of(x)) is None or (x.requires_grad and torch.is_grad_enabled()):
                break
            else:
                try:
                    keys.append((x.shape, x.stride(), x.dtype, x.device, address & 15))
                except RuntimeError:  # a nested tensor, for which `_checked` has a better message
                    break
        else:
            return prepare(*keys)(operands)
    for x in operands:
        if isinstance(x, Symbol):
            return x.tracer.step(op, operands, out)
    return _call_with_care(op, _checked(op, operands), out)


def _checked(op: Op, operands: Sequence[Any]) -> list[Any]:
    return [as_operand(op.function, name, x) for name, x in zip(op.operands, operands, strict=True)]


def _call_with_care(op: Op, operands: Sequence[Any], out: torch.Tensor | None) -> torch.Tensor:
    # As in torch, no gradient goes back through a comparison, so the result may need none.
    operands = [
        x.detach()
        if isinstance(x, torch.Tensor) and x.requires_grad and name not in DERIVATIVES.get(op.name, ())
        else x
        for name, x in zip(op.operands, operands, strict=True)
    ]
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    if out is not None:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"{op.function}: out must be a Tensor, not {type(out).__name__}")
        check_dense(op.function, "out", out)
        tensors.append(out)
        refuse_autograd(op.function, tensors)

    if has_dtensor(operands):
        result = dispatch.on_dtensors("pointwise", op.name, *operands)
    elif is_observed() or not all(is_plain(x) for x in tensors):
        result = _entries.observed(op.name, *_to_slots(operands))
    elif op.name in DERIVATIVES and any(needs_autograd(x) for x in tensors):
        result = _entries.with_autograd(op.name, *_to_slots(operands))
    elif out is None:
        return run_eager(op, operands)
    else:
        run_eager_into(op, operands, out)
        return out
    if out is None:
        return result
    prepare_out(op, operands, out, result)
    return out.copy_(result)


def _to_slots(operands: Sequence[Any]) -> list[Any]:
    """A schema has no type for "tensor or number", so each operand has two arguments, of which one is None."""
    slots: list[Any] = [None] * (2 * _SLOTS)
    for position, x in enumerate(operands):
        slots[2 * position + (not isinstance(x, torch.Tensor))] = x
    return slots


def _from_slots(slots: Sequence[Any]) -> list[Any]:
    return [x for x in slots if x is not None]


def _run(name: str, *slots: Any) -> torch.Tensor:
    return run_eager(STEPS[name], _from_slots(slots))


def _run_dispatched(name: str, *slots: Any) -> torch.Tensor:
    check_memory(STEPS[name].function, STEPS[name].operands, _from_slots(slots))
    return _run(name, *slots)


def _fake(name: str, *slots: Any) -> torch.Tensor:
    return infer(STEPS[name], [signature_of(x) for x in _from_slots(slots)]).result.empty()


def _vmap(info: Any, dims: Sequence[int | None], name: str, *slots: Any) -> tuple[torch.Tensor, int]:
    def run(*slots: Any) -> list[torch.Tensor]:
        return [torch.ops.triton_ops.pointwise.default(name, *slots)]

    if keeps_meaning(slots, dims[1:]):
        return run(*aligned(slots, dims[1:]))[0], 0
    return one_by_one(run, slots, dims[1:], info.batch_size)[0][0], 0


def _remember(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    op, known = STEPS[inputs[0]], [*_from_slots(inputs[1:]), output]
    # Forward mode and `torch.func` do not say which operands they differentiate.
    unknown = is_transforming()
    kinds = [(unknown or x.requires_grad) if isinstance(x, torch.Tensor) else None for x in known]
    tensors, numbers = _to_keep(op, *kinds)
    saved = [known[position] for position in tensors.values()]
    ctx.op, ctx.saved_names, ctx.numbers = op, tensors, {name: known[at] for name, at in numbers.items()}
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    if unknown:
        ctx.result_shape, ctx.result_dtype = output.shape, output.dtype
        ctx.save_for_forward(*saved)


@functools.cache
def _to_keep(op: Op, *kinds: bool | None) -> tuple[dict[str, int], dict[str, int]]:
    """The positions of the tensors, and of the numbers, that the backward pass will need.

    `kinds` says of each operand and the result whether it is differentiated, or with None that it is a number.
    """
    position = {name: at for at, name in enumerate((*op.operands, "result"))}
    formulas = [formula for name, formula in DERIVATIVES.get(op.name, {}).items() if kinds[position[name]]]
    kept = {name: position[name] for formula in formulas for name in needs(formula)}
    tensors = {name: at for name, at in kept.items() if kinds[at] is not None}
    return tensors, {name: at for name, at in kept.items() if name not in tensors}


def _apply_formulas(ctx: Any, factors: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Each operand's partial derivative times its factor, where it has one."""
    kept = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True), **ctx.numbers)
    formulas = [DERIVATIVES[ctx.op.name].get(name) for name in ctx.op.operands]
    return [
        None
        if factor is None or formula is None
        else formula(EACH_OP, factor, *(kept[name] for name in needs(formula)))
        for formula, factor in zip(formulas, factors, strict=False)
    ]


def _backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """Autograd itself sums each gradient over the broadcast axes, and gives it the operand's dtype."""
    gradients: list[torch.Tensor | None] = [None] * (1 + 2 * _SLOTS)
    factors = [grad if wanted else None for wanted in ctx.needs_input_grad[1::2]]
    for position, gradient in enumerate(_apply_formulas(ctx, factors)):
        gradients[1 + 2 * position] = gradient
    return tuple(gradients)


def _jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> torch.Tensor | None:
    """An elementwise op has a diagonal Jacobian, so the same formulas serve."""
    terms = [term for term in _apply_formulas(ctx, tangents[::2]) if term is not None]
    if not terms:
        return None
    return functools.reduce(EACH_OP.add, terms).expand(ctx.result_shape).to(ctx.result_dtype, copy=True)


# The `f` of the derivatives' formulas.
EACH_OP = SimpleNamespace(**{name: lambda *operands, op=op: call(op, operands) for name, op in STEPS.items()})

_parameters = ", ".join(f"Tensor? tensor{slot}, Scalar? number{slot}" for slot in range(_SLOTS))
torch.library.define(
    _NAME, f"(str op, {_parameters}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
)
torch.library.impl(_NAME, "default", _run_dispatched)
torch.library.register_fake(_NAME, _fake)
torch.library.register_vmap(_NAME, _vmap)
_entries = make_entries(torch.ops.triton_ops.pointwise.default, _run, _remember, _backward, _jvp)
