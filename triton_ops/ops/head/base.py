"""What every log-softmax op has: a temperature, a softcap, and for each row a *normaliser*.

That is the whole row's partial, as `device/softmax.py` defines it, which is kept for the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from triton_ops.core import checks
from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Named, Op, Output
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Launch, Scratch, Step, launch
from triton_ops.core.scalars import float32_bits
from triton_ops.core.tensors import Rows, TensorSpec, contiguous, one_for_each_row, positions_grid
from triton_ops.ops.common.matmul import Matmul
from triton_ops.ops.common.softmax import Partials, Scaling, inverse_bits, partial_dtype, partial_fields
from triton_ops.ops.head.configs import partial_bytes
from triton_ops.ops.head.kernels.forward import inverse_temperatures_kernel, log_probs_kernel
from triton_ops.ops.head.reference import Scale, without_ignored
from triton_ops.ops.sparse.configs import Scoring, scoring_of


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


def as_ignore_index(function: str, value: Any) -> Any:
    return value if value is None else checks.as_int(function, "ignore_index", value)


def with_last_axis(indices: TensorSpec, rank: int) -> TensorSpec:
    """Gives indices that are shaped like labels, or a tensor of their shape, a last axis of size 1."""
    is_labels = len(indices.shape) < rank
    return indices._replace(shape=(*indices.shape, 1), strides=(*indices.strides, 1)) if is_labels else indices


class Softmax(Op):
    """An op with a softmax over each row of its first operand, or of that operand's logits."""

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

    def check_temperatures(self) -> None:
        if self.temperatures:
            checks.check_dtype(self.function, "temperature", self.temperatures.dtype, checks.REAL_DTYPES)
            checks.check_for_each_row(
                self.function, "temperature", self.temperatures, self.operand_names[0], self.leading
            )

    def check_indices(self, indices: TensorSpec) -> None:
        first = self.specs[0]
        trailing = int(len(indices.shape) != len(first.shape) - 1)
        checks.check_leading(self.function, "indices", indices, self.operand_names[0], first, trailing)

    def check_classes(self, operands: Named, classes: int) -> None:
        indices = without_ignored(operands.indices, operands.ignore_index)
        checks.check_index_range(self.function, "indices", indices, classes, f"there are {classes} classes")

    def row_outputs(self) -> Sequence[Output]:
        """The normalisers, and with a moment the entropy and logsumexp."""
        stat = contiguous(self.leading, torch.float32) if self.moments else torch.float32
        return contiguous((*self.leading, partial_fields(self.moments)), partial_dtype(self.specs[0].dtype)), stat, stat

    def scaling(self, like: TensorSpec, scratch: Scratch) -> tuple[list[Step], Scaling]:
        """Returns any launch that inverts the temperatures, and the kernels' arguments, for the rows of `like`."""
        softcap = self.number("softcap", float32_bits)
        if not self.temperatures:
            return [], Scaling(self.number("temperature", inverse_bits), softcap)
        rows = one_for_each_row(self.temperatures, like)
        inverses = scratch.take(torch.int32, rows.total, vectors=False)
        given = {"temperatures_ptr": self.buffer("temperatures"), "temperatures": rows, "inverses_ptr": inverses}
        step = launch(
            inverse_temperatures_kernel, ceil_div(rows.total, COPY_BLOCK), COPY_WARPS, given, BLOCK=COPY_BLOCK
        )
        return [step], Scaling(inverses, softcap)

    def take_partials(self, scratch: Scratch, rows: int, parts: int, scaling: Scaling) -> Partials:
        return Partials.take(scratch, self.specs[0].dtype, self.moments, rows, parts, scaling)

    def log_probs_step(self, partials: Partials, dst: Rows, first_row: int = 0, **given: Any) -> Launch:
        """Turns `partials` into the results of the rows from `first_row` on."""
        widths = {"log_probs": dst.length, "normalisers": partial_fields(self.moments), "entropy": 1, "logsumexp": 1}
        for name, width in widths.items():
            result = self.buffer(name) if name in self.result_names else None
            given[f"{name}_ptr"] = result and result.after(first_row * width)
        given["ignore_index"] = self.number("ignore_index", int) if "ignore_index" in self.operand_names else None
        given = {"positions_ptr": None, "count_ptr": None} | given
        dst = dst._replace(length=max(dst.length, 1))  # with no indices, a row still has its entropy
        programs, sizes = positions_grid(dst, also=partials.parts)
        return launch(log_probs_kernel, programs, COPY_WARPS, partials.arguments | sizes, dst=dst, **given)

    def stats_among(self, grads: Named) -> tuple[Any, Any]:
        return (grads.entropy, grads.logsumexp) if self.moments else (None, None)


_LOGITS_AT_ONCE = 2**24  # in a reference


class Head(Softmax, Matmul):
    """What the ops that start from hidden states share, forward and backward."""

    input: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    round_logits: bool
    k: int

    table_name = "weight"

    @property
    def logit_dtype(self) -> torch.dtype:
        return self.dtype if self.round_logits else torch.float32

    def takes_config(self) -> bool:
        return self.weight.shape[1] > 0 and self.k > 0

    def problem(self, gpu: Gpu) -> Scoring:
        extra = partial_bytes(self.weight.shape[0], self.moments)
        return scoring_of(
            self.dtype, self.input, self.weight, self.k, gpu, partial_bytes=extra, rounds=self.round_logits
        )

    def row_chunks(self, scale: Scale, *of_rows: Tensor | None) -> list[tuple[Any, ...]]:
        """Cuts a reference's rows into chunks. Each has its scale, and its rows of each tensor as a matrix."""
        rows, height = math.prod(self.leading), max(_LOGITS_AT_ONCE // self.weight.shape[0], 1)
        temperature = scale.temperature
        if torch.is_tensor(temperature):
            temperature = temperature.expand(*self.leading, 1).reshape(rows, 1)
        matrices = [x if x is None else x.reshape(rows, x.numel() // rows) for x in of_rows]

        def cut(x: Any, start: int) -> Any:
            return x[start : start + height] if torch.is_tensor(x) else x

        return [
            (scale._replace(temperature=cut(temperature, start)), *(cut(x, start) for x in matrices))
            for start in range(0, rows, height)
        ]

    def logits_of(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Computes the logits from factors that went through `as_float32`."""
        with torch.autocast(input.device.type, enabled=False):
            return linear(input, weight, bias).to(self.logit_dtype)

    def multiplied_out(self, of_logits: Tensor, input: Tensor, weight: Tensor, sums: Sequence[Tensor | None]) -> None:
        """Rounds a row chunk's gradient of the logits, as a reference does, and adds to the `sums` that are wanted.

        Those are the float32 gradients of the chunk's input, of the weight and of the bias.
        """
        of_logits = of_logits.to(self.dtype).float()
        with torch.autocast(input.device.type, enabled=False):
            terms = (lambda: of_logits @ weight, lambda: of_logits.T @ input, lambda: of_logits.sum(0))
            for total, term in zip(sums, terms, strict=True):
                if total is not None:
                    total += term()

    def joined(
        self, of_row_chunk: Callable[..., Sequence[Any]], row_chunks: Sequence[tuple[Any, ...]], keeps_graph: bool
    ) -> Any:
        """Joins the row chunks' results. One that `keeps_graph` computes its logits again, to save memory."""
        parts = [
            checkpoint(of_row_chunk, *each, use_reentrant=False) if keeps_graph else of_row_chunk(*each)
            for each in row_chunks
        ]
        return tuple(
            torch.cat(each).reshape(spec.shape).clone() if isinstance(spec, TensorSpec) else None
            for spec, each in zip(self.outputs(), zip(*parts, strict=True), strict=True)
        )
