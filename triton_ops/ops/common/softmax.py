"""The temperature, the softcap and the partials of a softmax, on the host. See `device/softmax.py`."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.checks import as_number
from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import Buffer, Launch, Number, Scratch, launch
from triton_ops.core.scalars import float32_bits
from triton_ops.core.tensors import VECTOR_BYTES
from triton_ops.device.softmax import FOLDED_WIDTH, LEAST_TEMPERATURE, MOST_TEMPERATURE, PART_WIDTH, partials_kernel
from triton_ops.ops.common.streaming import Pass, Stream

LEAST, MOST = LEAST_TEMPERATURE.value, MOST_TEMPERATURE.value


class Scaling(NamedTuple):
    """The kernels' arguments for the temperature and the softcap."""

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
    """Checks and returns the operands `temperature`, `temperatures` and `softcap`.

    The schemas keep a number and a tensor apart.
    """
    if softcap is not None:
        softcap = _positive(function, "softcap", softcap, "a Python number or None")
    if isinstance(temperature, Tensor):
        return 1.0, temperature, softcap
    return _positive(function, "temperature", temperature, "a Python number or a Tensor"), None, softcap


def _positive(function: str, name: str, value: Any, wanted: str) -> Any:
    number = as_number(function, name, value, wanted)
    if not LEAST <= number <= MOST:
        raise ValueError(f"{function}: {name} must be positive, from 1e-30 to 1e30, not {number}")
    return float(number) if type(number) is int else number  # torch's dispatcher takes no int above 64 bits


def inverse_bits(temperature: float) -> int:
    """The temperature is rounded to float32 first, so that a number and a float32 tensor give the same bits."""
    return float32_bits(1 / ctypes.c_float(temperature).value)


_MOST_A_THREAD = 64
NO_PARTIALS = dict.fromkeys(("partials_ptr", "MOMENTS", *Scaling._fields))


def parts_for(classes: int) -> int:
    return ceil_div(classes, PART_WIDTH.value)


def part_width(classes: int) -> int:
    """The columns that a program must hold at once."""
    return min(ceil_pow2(classes), PART_WIDTH.value)


class Partials(NamedTuple):
    """Scratch memory with `parts` partials for each row."""

    buffer: Buffer
    parts: int
    scaling: Scaling
    moments: int

    @classmethod
    def take(
        cls, scratch: Scratch, dtype: torch.dtype, moments: int, rows: int, parts: int, scaling: Scaling
    ) -> "Partials":
        """Takes scratch memory for them, given the `dtype` of the logits."""
        return cls(scratch.take(partial_dtype(dtype), partial_fields(moments) * rows * parts), parts, scaling, moments)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"partials_ptr": self.buffer, "parts": self.parts, "MOMENTS": self.moments} | self.scaling._asdict()

    def from_logits(self, logits: Buffer, whole: Pass, config: Stream | None = None, first: int = 0) -> Launch:
        """Computes each row's partials, and stores them from its `first` on."""
        config = _in_parts(whole, config or whole.choose_config())
        programs, _, sizes = whole.segments(config)
        given = {
            "logits_ptr": logits,
            "src": whole.rows,
            "partials_ptr": self.buffer.after(partial_fields(self.moments) * first),
        }
        return launch(partials_kernel, programs, config.warps, self.arguments | sizes | given)


def _in_parts(whole: Pass, config: Stream) -> Stream:
    """Adapts a config to a block of one part, with as near as can be the same share for each thread."""
    block, elements = part_width(whole.rows.length), config.rows * config.block
    share = clamp(elements // (config.warps * WARP), 1, _MOST_A_THREAD)
    if whole.rows.lie_across:
        rows, most_warps = min(config.rows, MAX_WARPS * WARP * _MOST_A_THREAD // block), MAX_WARPS
    else:  # with more warps for a row, its terms would be folded through shared memory
        rows = max(elements // block, 1)
        most_warps = min(rows * FOLDED_WIDTH.value * whole.dtype.itemsize // (VECTOR_BYTES * WARP), MAX_WARPS)
    warps = clamp(rows * block // (share * WARP), 1, most_warps)
    return Stream(rows, block, ceil_div(config.blocks * config.block, block), warps)
