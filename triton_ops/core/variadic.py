"""Ops whose options say which operands they take, as an elementwise op's name or a fused program does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from typing_extensions import Self

from triton_ops.core.checks import ELEMENTWISE_DTYPES, as_operand, check_dense, check_dtype
from triton_ops.core.op import Op, Operands, Options, Output, Run
from triton_ops.core.out import check_writable, refuse_autograd, resize_out
from triton_ops.core.tensors import OperandSpec, TensorSpec, is_dense


class Signature(Protocol):
    @property
    def function(self) -> str: ...

    @property
    def operands(self) -> Sequence[str]: ...


class Variadic(Op):
    """Its fields are its options and then its `operands`, each of which is a tensor or a Python number.

    If it has the field `out` too, a call may pass one more operand, and the result is written there by torch's rules.
    """

    operands: tuple[OperandSpec, ...]
    out: TensorSpec | None = None

    @classmethod
    def signature(cls, options: Options) -> Signature:
        """Gives the names of the public function and of the operands."""
        raise NotImplementedError

    @classmethod
    def can_cast_to_out(cls, options: Options) -> bool:
        return True

    @property
    def function(self) -> str:
        return self.signature(self.options).function

    @functools.cached_property
    def operand_names(self) -> Sequence[str]:
        return self.signature(self.options).operands

    def spec(self, name: str) -> Any:
        found = (*self.operands, *self.outputs())[self.position(name)]
        return found if isinstance(found, TensorSpec) else None

    def wanting(self, gradients: Sequence[bool]) -> Self:
        return self  # what was saved depends on the operands as they were described

    @classmethod
    def describe(cls, specs: Sequence[Any], options: Options) -> Any:
        count = len(cls.signature(options).operands)
        return cls(*options, tuple(specs[:count]), *specs[count:])  # type: ignore[call-arg]

    @classmethod
    def checked(cls, operands: Operands, options: Options) -> tuple[Operands, Options]:
        function, names = cls.signature(options).function, cls.signature(options).operands
        inputs = [as_operand(function, name, x) for name, x in zip(names, operands, strict=False)]
        for out in operands[len(names) :]:
            if not isinstance(out, Tensor):
                raise TypeError(f"{function}: out must be a Tensor, not {type(out).__name__}")
            check_dense(function, "out", out)
            refuse_autograd(function, [out, *(inputs[at] for at in cls.differentiable_positions(options))])
        return [*inputs, *operands[len(names) :]], options

    @classmethod
    def fit_out(cls, operands: Operands, options: Options, result: TensorSpec) -> None:
        """Checks that the last operand can take the `result`, and resizes it if need be."""
        (*inputs, out), function = operands, cls.signature(options).function
        check_dtype(function, "out", out.dtype, ELEMENTWISE_DTYPES)
        check_writable(function, "out", out, result.device)
        if out.dtype != result.dtype and not (cls.can_cast_to_out(options) and torch.can_cast(result.dtype, out.dtype)):
            raise RuntimeError(
                f"{function}: the result has dtype {result.dtype}, which can't be cast to out's {out.dtype}"
            )
        if out.shape != result.shape and any(each is out for each in inputs):
            shapes = f"its shape {list(out.shape)} doesn't match the broadcast shape {list(result.shape)}"
            raise RuntimeError(f"{function}: out is also an operand, and {shapes}")
        resize_out(function, out, result.shape, result.strides)

    def allocated(self) -> Sequence[Output]:
        return [] if self.out else self.outputs()

    def bind(self) -> Run:
        run = super().bind()
        if not self.out or self.is_vacuous() or self.device.type == "meta":
            return run
        check_aliasing = _aliasing_check(self, self.out)

        def run_into(*operands: Any) -> Operands:
            check_aliasing(operands)
            run(*operands)
            torch.autograd.graph.increment_version(operands[-1])
            return operands[-1:]

        return run_into


def has_out(op: type[Op], operands: Operands, options: Options) -> bool:
    return issubclass(op, Variadic) and len(operands) > len(op.signature(options).operands)


def _aliasing_check(described: Variadic, out: TensorSpec) -> Callable[[Operands], None]:
    """As in torch, `out` may be an operand but not part of one, and tensors with gaps are not examined."""

    def extent(tensor: TensorSpec) -> int:
        """Bytes, for a tensor that can be examined."""
        examined = tensor.device == out.device and is_dense(tensor.shape, tensor.strides)
        return math.prod(tensor.shape) * tensor.dtype.itemsize if examined else 0

    out_bytes = extent(out)
    suspects = [
        (position, nbytes, nbytes == out_bytes and tensor.strides == out.strides)
        for position, tensor in enumerate(described.operands)
        if out_bytes and isinstance(tensor, TensorSpec) and (nbytes := extent(tensor))
    ]

    def check(operands: Operands) -> None:
        start = operands[-1].data_ptr()
        for position, nbytes, alike in suspects:
            distance = start - operands[position].data_ptr()
            if -out_bytes < distance < nbytes and not (alike and distance == 0):
                name = described.operand_names[position]
                raise RuntimeError(
                    f"{described.function}: out and {name} overlap in part; clone {name} before the call"
                )

    return check
