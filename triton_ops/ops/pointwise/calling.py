"""Runs an op by the cheapest way that is right, and registers `torch.ops.triton_ops.pointwise` for the other ways."""

import functools
import numbers
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from triton_ops.ops.checks import check_dense
from triton_ops.ops.dispatch import is_observed, is_plain, is_transforming, make_entries, needs_autograd
from triton_ops.ops.out import refuse_autograd
from triton_ops.ops.pointwise.derivatives import DERIVATIVES, needs
from triton_ops.ops.pointwise.eager import NUMBER_TYPES, prepare_out, run_eager, run_eager_into
from triton_ops.ops.pointwise.inference import Layout, Signature, infer
from triton_ops.ops.pointwise.table import OPS, Op

_NAME = "triton_ops::pointwise"
_SLOTS = 4
_SYMBOLIC_TYPES = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}


def call(op: Op, operands: Sequence[Any], out: torch.Tensor | None = None) -> torch.Tensor:
    if out is None and not is_observed():
        for x in operands:
            if not (type(x) in NUMBER_TYPES or (is_plain(x) and not needs_autograd(x))):
                break
        else:
            try:
                return run_eager(op, operands)
            except RuntimeError:
                _checked(op, operands)  # a sparse tensor fails on the way, with a message that says less
                raise
    return _call_with_care(op, _checked(op, operands), out)


def _checked(op: Op, operands: Sequence[Any]) -> list[Any]:
    checked = []
    for name, x in zip(op.operands, operands, strict=True):
        if isinstance(x, torch.Tensor):
            check_dense(op.function, name, x)
        elif type(x) not in NUMBER_TYPES and type(x) not in _SYMBOLIC_TYPES:
            x = _as_number(op, name, x)
        checked.append(x)
    return checked


def _as_number(op: Op, name: str, value: Any) -> int | float:
    """NumPy's scalars, and subclasses of Python's."""
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, complex):
        raise NotImplementedError(f"{op.function}: {name} is complex, and only real numbers are supported")
    raise TypeError(f"{op.function}: {name} must be a Tensor or a number, not {type(value).__name__}")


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

    if is_observed() or not all(is_plain(x) for x in tensors):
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
    padded = [*operands, *[None] * (_SLOTS - len(operands))]
    return [slot for x in padded for slot in ((x, None) if isinstance(x, torch.Tensor) else (None, x))]


def _from_slots(name: str, slots: Sequence[Any]) -> list[Any]:
    pairs = zip(slots[::2], slots[1::2], OPS[name].operands, strict=False)
    return [number if tensor is None else tensor for tensor, number, _ in pairs]


def _run(name: str, *slots: Any) -> torch.Tensor:
    return run_eager(OPS[name], _from_slots(name, slots))


def _fake(name: str, *slots: Any) -> torch.Tensor:
    def signature(x: Any) -> Signature:
        if isinstance(x, torch.Tensor):
            return Layout(x.shape, x.stride(), x.dtype, x.device)
        return _SYMBOLIC_TYPES.get(type(x), type(x))

    result = infer(OPS[name], [signature(x) for x in _from_slots(name, slots)]).result
    return torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=result.device)


def _remember(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.op, ctx.result_shape, ctx.result_dtype = OPS[inputs[0]], output.shape, output.dtype
    known = dict(zip(ctx.op.operands, _from_slots(inputs[0], inputs[1:]), strict=True), result=output)
    formulas = DERIVATIVES.get(ctx.op.name, {})
    # Forward mode and `torch.func` do not say which operands they differentiate.
    unknown = is_transforming()
    wanted = [
        name for name in formulas if isinstance(known[name], torch.Tensor) and (unknown or known[name].requires_grad)
    ]
    kept = {name: known[name] for operand in wanted for name in needs(formulas[operand])}
    ctx.numbers = {name: x for name, x in kept.items() if not isinstance(x, torch.Tensor)}
    ctx.saved_names = [name for name in kept if name not in ctx.numbers]
    ctx.save_for_backward(*(kept[name] for name in ctx.saved_names))
    ctx.save_for_forward(*(kept[name] for name in ctx.saved_names))
    ctx.set_materialize_grads(False)


def _apply_formulas(ctx: Any, factors: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Each operand's partial derivative times its factor, where it has one."""
    kept = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True), **ctx.numbers)
    formulas = [DERIVATIVES[ctx.op.name].get(name) for name in ctx.op.operands]
    return [
        None
        if factor is None or formula is None
        else formula(_ALL_OPS, factor, *(kept[name] for name in needs(formula)))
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
    return functools.reduce(_ALL_OPS.add, terms).expand(ctx.result_shape).to(ctx.result_dtype, copy=True)


_ALL_OPS = SimpleNamespace(**{name: lambda *operands, op=op: call(op, operands) for name, op in OPS.items()})

_parameters = ", ".join(f"Tensor? tensor{slot}, Scalar? number{slot}" for slot in range(_SLOTS))
torch.library.define(
    _NAME, f"(str op, {_parameters}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _fake)
_entries = make_entries(torch.ops.triton_ops.pointwise.default, _run, _remember, _backward, _jvp)
