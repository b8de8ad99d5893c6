"""The one way into every op, and the one cache of plans.

torch's dispatcher costs more than a small launch, so a call takes it only when something must see the call as one op.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import get_default_dtype

from triton_ops.core import autograd
from triton_ops.core.checks import is_concrete_int
from triton_ops.core.compat import has_only_default_device, ignoring_function_modes, is_transforming, is_watched
from triton_ops.core.memory import check_memory, keys_of, spec_from
from triton_ops.core.op import Op, Operands, Options, Run
from triton_ops.core.tensors import spec_of
from triton_ops.core.variadic import Variadic, has_out

_MOST_PLANS = 8192
_plans: dict[Any, Run] = {}
Interceptor = Callable[[type[Op], Operands, Options], Sequence[Any] | None]
_interceptors: list[Interceptor] = []


def intercept(interceptor: Interceptor) -> Interceptor:
    """Registers a function that may take over a call whose operands are not all plain tensors and numbers.

    It gets the arguments of `call`, unchecked, and returns the results or None. The latest one is asked first.
    """
    _interceptors.insert(0, interceptor)
    return interceptor


def call(op: type[Op], operands: Operands, options: Options, only_if_plain: bool = False) -> Any:
    """The results, as a tuple. `only_if_plain` gives None for a call that has to go through the dispatcher."""
    if not is_watched():
        if (keys := keys_of(operands)) is not None:
            try:
                run = _plans.get(
                    (op, get_default_dtype(), options, op.has_typed_options and (*map(type, options),), *keys)
                )
            except TypeError:  # an option that cannot be hashed, which the checks will name
                run = None
            return _call_with_care(op, operands, options) if run is None else run(*operands)
    elif has_only_default_device():
        # It concerns only factory functions, but would be asked about each of a tensor's attributes.
        with ignoring_function_modes():
            if (results := call(op, operands, options, True)) is not None:
                return results
    return None if only_if_plain else _call_with_care(op, operands, options)


def _call_with_care(op: type[Op], operands: Operands, options: Options) -> Any:
    for interceptor in _interceptors:
        if (results := interceptor(op, operands, options)) is not None:
            return results
    operands, options = op.checked(operands, options)
    if issubclass(op, Variadic) and has_out(op, operands, options):
        return _call_with_out(op, operands, options)
    if not is_watched() and (keys := keys_of(operands)) is not None:
        return prepare(op, keys, options)(*operands)
    operands = for_dispatcher(op, operands, options)
    if not torch.compiler.is_compiling() and is_transforming():
        return autograd.call_transformable(op, operands, options, through_dispatcher)
    return through_dispatcher(op, operands, options)


def _call_with_out(op: type[Variadic], operands: Operands, options: Options) -> Any:
    """A schema has no `out`, so a call that goes through the dispatcher copies its result there."""
    *inputs, out = operands
    if is_watched() or keys_of(operands) is None:
        (result,) = call(op, inputs, options)
        op.fit_out(operands, options, spec_of(result))
        return (out.copy_(result),)
    op.fit_out(operands, options, autograd.describe(op, inputs, options).result)
    return prepare(op, keys_of(operands, may_record=False) or (), options)(*operands)


def for_dispatcher(op: type[Op], operands: Operands, options: Options) -> Operands:
    """Detaches the checked operands that have no gradient, and refuses an int that the dispatcher cannot take."""
    for at, x in enumerate(operands):
        if is_concrete_int(x) and not -(2**63) <= x < 2**64:  # the dispatcher's own error would name nothing
            described = autograd.describe(op, operands, options)
            raise OverflowError(f"{described.function}: {described.operand_names[at]} = {x} does not fit in 64 bits")
    return autograd.detached(operands, op.differentiable_positions(options))


def through_dispatcher(op: type[Op], operands: Operands, options: Options) -> tuple[Any, ...]:
    results = getattr(torch.ops.triton_ops, op.name).default(*op.to_schema(operands, options))
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def run_dispatched(op: type[Op], operands: Operands, options: Options) -> Any:
    """A call that has come through the dispatcher, and so through autograd."""
    with ignoring_function_modes():
        if (keys := keys_of(operands, may_record=False)) is None:
            described = autograd.describe(op, operands, options)
            public = {each.name: each.argument for each in op.operand_parameters}
            check_memory(described.function, [public.get(name, name) for name in described.operand_names], operands)
            raise NotImplementedError(f"{described.function}: a tensor's values do not lie in its memory")
    return prepare(op, keys, options)(*operands)


def _key(op: type[Op], keys: Sequence[Any], options: Options) -> Any:
    """`call` spells this out, which saves it a hundredth of its time."""
    return op, get_default_dtype(), options, op.has_typed_options and (*map(type, options),), *keys


def prepare(op: type[Op], keys: Sequence[Any], options: Options) -> Run:
    """What runs a call whose arguments have been checked, on operands with these keys."""
    if (run := _plans.get(_key(op, keys, options))) is None:
        described = op.describe(list(map(spec_from, keys)), options)
        if recorded := [at for at, each in enumerate(keys) if isinstance(each, tuple) and each[-1]]:
            plain = prepare(op, [(*each[:-1], False) if isinstance(each, tuple) else each for each in keys], options)
            run = autograd.recording(described, plain, recorded, op.differentiable_positions(options))
        else:
            run = described.bind()
        if len(_plans) >= _MOST_PLANS:
            drop_plans()
        _plans[_key(op, keys, options)] = run
    return run


def drop_plans() -> None:
    """The compiled kernels stay."""
    _plans.clear()
