"""What every log-softmax op has: a temperature, a softcap, and for each row a *normaliser*.

That is the whole row's partial, as `kernels/exponentials.py` defines it, which is kept for the backward pass.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES, as_int, as_number, check_dtype, check_for_each_row, check_leading
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Op, Output, float32_bits
from triton_ops.core.plan import Buffer, Number, Scratch, Step, launch
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row
from triton_ops.kernels.log_softmax.forward import LEAST_TEMPERATURE, MOST_TEMPERATURE, inverse_temperatures_kernel
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS

LEAST, MOST = LEAST_TEMPERATURE.value, MOST_TEMPERATURE.value
_FLOAT32 = struct.Struct("f")


class LogProbs(NamedTuple):
    """What `return_stats=True` gives. All three are float32, and have gradients.

    Attributes:
        log_probs: With the shape of `indices`.
        entropy: Of each row's softmax, in nats.
        logsumexp: Of each row's logits, after the softcap and the temperature.
    """

    log_probs: Tensor
    entropy: Tensor
    logsumexp: Tensor


class Scaling(NamedTuple):
    """Under the names of the kernels' parameters."""

    inverse_temperature: Number | Buffer
    softcap: Number | None

    def after(self, rows: int) -> "Scaling":
        inverse = self.inverse_temperature
        return self._replace(inverse_temperature=inverse.after(rows)) if isinstance(inverse, Buffer) else self


def partial_fields(has_moment: bool) -> int:
    """The floats in a partial or a normaliser: the peak, the total, and any moment."""
    return 2 + has_moment


def scaling_operands(function: str, temperature: Any, softcap: Any) -> tuple[Any, Tensor | None, Any]:
    """`temperature`, `temperatures` and `softcap`. The schemas keep a number and a tensor apart."""
    if softcap is not None:
        softcap = _positive(function, "softcap", softcap, "a Python number or None")
    if isinstance(temperature, Tensor):
        return 1.0, temperature, softcap
    return _positive(function, "temperature", temperature, "a Python number or a Tensor"), None, softcap


def as_ignore_index(function: str, value: Any) -> Any:
    if value is not None and not -(2**63) <= (value := as_int(function, "ignore_index", value)) < 2**63:
        raise ValueError(f"{function}: ignore_index must fit in int64, but it is {value}")
    return value


def _positive(function: str, name: str, value: Any, wanted: str) -> Any:
    number = as_number(function, name, value, wanted)
    if not LEAST <= number <= MOST:
        raise ValueError(f"{function}: {name} must be positive, from 1e-30 to 1e30, not {number}")
    return number


def inverse_bits(temperature: float) -> int:
    """It is rounded first, so that a number and a float32 tensor give the same bits."""
    return float32_bits(1 / _FLOAT32.unpack(_FLOAT32.pack(temperature))[0])


def with_last_axis(indices: TensorSpec, rank: int) -> TensorSpec:
    """Of indices that may be shaped like labels, or of what has their shape."""
    is_labels = len(indices.shape) < rank
    return indices._replace(shape=(*indices.shape, 1), strides=(*indices.strides, 1)) if is_labels else indices


class Softmax(Op):
    """The first operand has the rows."""

    temperatures: TensorSpec | None
    softcap: Any

    @property
    def leading(self) -> tuple[int, ...]:
        return self.specs[0].shape[:-1]

    def position(self, operand: str) -> int:
        return self.operand_names.index(operand)

    def buffer(self, operand: str) -> Any:
        """None for a tensor that is absent."""
        spec = getattr(self, operand)
        return spec and Buffer(spec.dtype, self.position(operand))

    def number(self, operand: str, encode: Any) -> Number | None:
        """For one that is optional."""
        return Number(self.position(operand), encode) if getattr(self, operand, None) else None

    def result_buffers(self) -> list[Any]:
        outputs = enumerate(self.outputs(), len(self.operand_names))
        return [Buffer(each.dtype, at) if isinstance(each, TensorSpec) else None for at, each in outputs]

    def check_temperatures(self) -> None:
        if self.temperatures:
            check_dtype(self.function, "temperature", self.temperatures.dtype, REAL_DTYPES)
            check_for_each_row(self.function, "temperature", self.temperatures, self.operand_names[0], self.leading)

    def check_indices(self, indices: TensorSpec) -> None:
        first = self.specs[0]
        trailing = int(len(indices.shape) != len(first.shape) - 1)
        check_leading(self.function, "indices", indices, self.operand_names[0], first, trailing)

    def row_outputs(self, has_stats: bool) -> Sequence[Output]:
        """The normalisers, the entropy and logsumexp."""
        stat = contiguous(self.leading, torch.float32) if has_stats else torch.float32
        return contiguous((*self.leading, partial_fields(has_stats)), torch.float32), stat, stat

    def scaling(self, like: TensorSpec, scratch: Scratch) -> tuple[list[Step], Scaling]:
        """For rows that are numbered as those of `like` are."""
        softcap = self.number("softcap", float32_bits)
        if not self.temperatures:
            return [], Scaling(Number(self.position("temperature"), inverse_bits), softcap)
        rows = one_for_each_row(self.temperatures, like)
        inverses = scratch.take(torch.int32, rows.total, vectors=False)
        given = {"temperatures_ptr": self.buffer("temperatures"), "temperatures": rows, "inverses_ptr": inverses}
        step = launch(
            inverse_temperatures_kernel, ceil_div(rows.total, COPY_BLOCK), COPY_WARPS, given, BLOCK=COPY_BLOCK
        )
        return [step], Scaling(inverses, softcap)
