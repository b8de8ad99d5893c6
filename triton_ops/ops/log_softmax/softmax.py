"""What every log-softmax op has: a temperature, a softcap, and for each row a *normaliser*.

That is the whole row's partial, as `kernels/exponentials.py` defines it, which is kept for the backward pass.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.checks import (
    REAL_DTYPES,
    as_int,
    as_number,
    check_dtype,
    check_for_each_row,
    check_index_range,
    check_leading,
)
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


def partial_fields(moments: int) -> int:
    """The floats in a partial or a normaliser: the peak, the total, and the moments."""
    return 2 + moments


def partial_dtype(logits: torch.dtype) -> torch.dtype:
    """The dtype of the partials, which is wide enough to hold the largest logit exactly."""
    return torch.promote_types(logits, torch.float32)


def scaling_operands(function: str, temperature: Any, softcap: Any) -> tuple[Any, Tensor | None, Any]:
    """`temperature`, `temperatures` and `softcap`. The schemas keep a number and a tensor apart."""
    if softcap is not None:
        softcap = _positive(function, "softcap", softcap, "a Python number or None")
    if isinstance(temperature, Tensor):
        return 1.0, temperature, softcap
    return _positive(function, "temperature", temperature, "a Python number or a Tensor"), None, softcap


def as_ignore_index(function: str, value: Any) -> Any:
    return value if value is None else as_int(function, "ignore_index", value)


def _positive(function: str, name: str, value: Any, wanted: str) -> Any:
    number = as_number(function, name, value, wanted)
    if not LEAST <= number <= MOST:
        raise ValueError(f"{function}: {name} must be positive, from 1e-30 to 1e30, not {number}")
    return float(number) if type(number) is int else number  # torch's dispatcher takes no int above 64 bits


def inverse_bits(temperature: float) -> int:
    """It is rounded first, so that a number and a float32 tensor give the same bits."""
    return float32_bits(1 / _FLOAT32.unpack(_FLOAT32.pack(temperature))[0])


def without_ignored(indices: Tensor, ignore_index: int | None) -> Tensor:
    """As int64, with padding in the place of those that are ignored."""
    indices = indices.long()
    return indices if ignore_index is None else indices.masked_fill(indices == ignore_index, -1)


def with_last_axis(indices: TensorSpec, rank: int) -> TensorSpec:
    """Of indices that may be shaped like labels, or of what has their shape."""
    is_labels = len(indices.shape) < rank
    return indices._replace(shape=(*indices.shape, 1), strides=(*indices.strides, 1)) if is_labels else indices


class Softmax(Op):
    """The first operand has the rows."""

    temperatures: TensorSpec | None
    softcap: Any

    @property
    def moments(self) -> int:
        """The number of moments in its normalisers. The entropy needs one, and a temperature's gradient two."""
        return 0

    @property
    def learns_temperature(self) -> bool:
        return bool(self.temperatures and self.temperatures.requires_grad)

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

    def check_classes(self, indices: Tensor, classes: int, ignore_index: int | None) -> None:
        limit = f"there are {classes} classes"
        check_index_range(self.function, "indices", without_ignored(indices, ignore_index), classes, limit)

    def row_outputs(self) -> Sequence[Output]:
        """The normalisers, and with a moment the entropy and logsumexp."""
        stat = contiguous(self.leading, torch.float32) if self.moments else torch.float32
        return contiguous((*self.leading, partial_fields(self.moments)), partial_dtype(self.specs[0].dtype)), stat, stat

    def by_operand(self, **gradients: Tensor | None) -> list[Tensor | None]:
        return [gradients.get(name) for name in self.operand_names]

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
