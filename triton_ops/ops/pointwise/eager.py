"""Check, plan and launch for real tensors. All but the launch is cached by what the plan depends on."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_ops import reference
from triton_ops.configs import overrides
from triton_ops.configs.lookup import choose
from triton_ops.ops.checks import ELEMENTWISE_DTYPES, NUMBER_TYPES, check_dtype
from triton_ops.ops.out import check_writable, resize_out
from triton_ops.ops.pointwise.configs import problem_of
from triton_ops.ops.pointwise.inference import Inferred, Layout, Signature, infer
from triton_ops.ops.pointwise.table import OPS, Op
from triton_ops.ops.pointwise.tuning import POINTWISE, call_of
from triton_ops.ops.pointwise.values import Value, cast, linearise
from triton_ops.runtime.device import gpu_of, runs_kernels
from triton_ops.runtime.execution import bind, bind_single
from triton_ops.runtime.plan import Number, Plan
from triton_ops.runtime.strides import is_dense


def run_eager(op: Op, operands: Sequence[Any]) -> torch.Tensor:
    return prepare(op, torch.get_default_dtype(), *keys_of(operands))(operands)


def run_eager_into(op: Op, operands: Sequence[Any], out: torch.Tensor) -> None:
    keys = keys_of(operands)
    result = _infer(op, torch.get_default_dtype(), *keys).result
    prepare_out(op, operands, out, result)
    _prepare_into(op, torch.get_default_dtype(), *keys, *keys_of([out]))(*operands, out)


def prepare_out(op: Op, operands: Sequence[Any], out: torch.Tensor, result: Any) -> None:
    """Checks that `out` can take `result`, which is a tensor or its `Layout`, and resizes it."""
    check_dtype(op.function, "out", out.dtype, ELEMENTWISE_DTYPES)
    check_writable(op.function, "out", out, result.device)
    casts = op.function not in ("where", "select")
    if out.dtype != result.dtype and not (casts and torch.can_cast(result.dtype, out.dtype)):
        raise RuntimeError(
            f"{op.function}: the result has dtype {result.dtype}, which can't be cast to out's {out.dtype}"
        )
    if out.shape != result.shape:
        if any(operand is out for operand in operands):
            shapes = f"its shape {list(out.shape)} doesn't match the broadcast shape {list(result.shape)}"
            raise RuntimeError(f"{op.function}: out is also an operand, and {shapes}")
        resize_out(op.function, out, result.shape, result.strides if isinstance(result, Layout) else result.stride())


def keys_of(operands: Sequence[Any]) -> list[Any]:
    """Signatures as plain tuples, which are much quicker to make than `Layout`s."""
    return [
        type(x) if type(x) in NUMBER_TYPES else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
        for x in operands
    ]


def signatures_of(keys: Sequence[Any]) -> list[Signature]:
    return [key if isinstance(key, type) else Layout(*key) for key in keys]


@functools.lru_cache(maxsize=4096)
def _infer(op: Op, default_dtype: torch.dtype, *keys: Any) -> Inferred:
    return infer(op, signatures_of(keys))


@overrides.plan_cache
def prepare(op: Op, default_dtype: torch.dtype, *keys: Any) -> Callable[[Sequence[Any]], torch.Tensor]:
    """The function that runs `op` on operands with these keys. The default dtype is that of a Python float."""
    value, result = _infer(op, default_dtype, *keys)
    _announce(op, signatures_of(keys), result, is_given=False)
    if 0 in result.shape or result.device.type == "meta":
        return lambda operands: result.empty()
    if not runs_kernels(result.device):
        compute = _by_reference(op, value)
        return lambda operands: with_strides(compute(*operands), result.strides)
    layouts, like = [*signatures_of(keys), result], result.empty("meta")
    return _bind_chosen(op, value, layouts, result.device, lambda plan: bind_single(plan, result.device, like))


def _announce(op: Op, signatures: Sequence[Signature], result: Layout, is_given: bool) -> None:
    for listener in overrides.listeners if op.name in OPS and 0 not in result.shape else ():
        listener(call_of(op, signatures, result, is_given))


def _bind_chosen(
    op: Op, value: Value, layouts: Sequence[Signature], device: torch.device, binder: Callable[[Plan], Any]
) -> Any:
    return choose(POINTWISE, op.function, gpu_of(device).name, problem_of([value], layouts), binder)[0]


def _by_reference(op: Op, value: Value) -> Callable[..., torch.Tensor]:
    check_numbers = number_check([value])

    def compute(*operands: Any) -> torch.Tensor:
        check_numbers(operands)
        return reference.pointwise(op.name, *operands)

    return compute


def number_check(results: Sequence[Value]) -> Callable[[Sequence[Any]], object]:
    """Raises what a launch would for a call's numbers. Unlike the reference's errors, those name the argument."""
    numbers = [each for each in linearise(results)[0] if isinstance(each, Number)]
    return lambda operands: [number.encode(operands[number.operand]) for number in numbers]


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A compiler has been promised these strides, and the reference's several steps can end in others."""
    return (
        tensor if tensor.stride() == tuple(strides) else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    )


@overrides.plan_cache
def _prepare_into(op: Op, default_dtype: torch.dtype, *keys: Any) -> Callable[..., None]:
    layouts, out = signatures_of(keys), Layout(*keys[-1])
    _announce(op, layouts[:-1], out, is_given=True)
    if 0 in out.shape or out.device.type == "meta":
        return lambda *operands: None
    check_overlap = _overlap_check(op, layouts[:-1], out)
    value = cast(_infer(op, default_dtype, *keys[:-1]).value, out.dtype)
    if runs_kernels(out.device):
        write = _bind_chosen(op, value, layouts, out.device, lambda plan: bind(plan, out.device))
    else:
        compute = _by_reference(op, value)

        def write(*operands: Any) -> None:
            operands[-1].copy_(compute(*operands[:-1]))

    def run(*operands: Any) -> None:
        check_overlap(*operands)
        write(*operands)
        torch.autograd.graph.increment_version(operands[-1])

    return run


def _overlap_check(op: Op, signatures: Sequence[Signature], out: Layout) -> Callable[..., None]:
    """As in torch, `out` may be an operand but not part of one, and tensors with gaps are not examined."""

    def extent(tensor: Layout) -> int:
        """Bytes, for a tensor that can be examined."""
        examined = tensor.device == out.device and is_dense(tensor.shape, tensor.strides)
        return math.prod(tensor.shape) * tensor.dtype.itemsize if examined else 0

    out_bytes = extent(out)
    suspects = [
        (position, nbytes, nbytes == out_bytes and tensor.strides == out.strides)
        for position, tensor in enumerate(signatures)
        if out_bytes and isinstance(tensor, Layout) and (nbytes := extent(tensor))
    ]

    def check(*operands: Any) -> None:
        start = operands[-1].data_ptr()
        for position, nbytes, alike in suspects:
            distance = start - operands[position].data_ptr()
            if -out_bytes < distance < nbytes and not (alike and distance == 0):
                name = op.operands[position]
                raise RuntimeError(f"{op.function}: out and {name} overlap in part; clone {name} before the call")

    return check
