"""The launches that take a softmax's partials, and turn them into log-probabilities."""

from typing import Any, NamedTuple

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import Buffer, Launch, Scratch, launch
from triton_ops.core.rows import VECTOR_BYTES, Rows, places_grid
from triton_ops.kernels.exponentials import FOLDED_SPAN, SPAN
from triton_ops.kernels.log_softmax.forward import log_probs_kernel, partials_kernel
from triton_ops.ops.log_softmax.softmax import Scaling, Softmax, partial_dtype, partial_fields
from triton_ops.ops.streaming import Pass, Stream
from triton_ops.ops.topk.operands import COPY_WARPS

_MOST_A_THREAD = 64
NO_PARTIALS = dict.fromkeys(("partials_ptr", "MOMENTS", *Scaling._fields))


def spans_in(classes: int) -> int:
    return ceil_div(classes, SPAN.value)


def span_of(classes: int) -> int:
    """The columns that a program must hold at once."""
    return min(ceil_pow2(classes), SPAN.value)


class Partials(NamedTuple):
    """`parts` of them for each row."""

    buffer: Buffer
    parts: int
    scaling: Scaling
    moments: int

    @classmethod
    def take(cls, scratch: Scratch, op: Softmax, rows: int, parts: int, scaling: Scaling) -> "Partials":
        buffer = scratch.take(partial_dtype(op.specs[0].dtype), partial_fields(op.moments) * rows * parts)
        return cls(buffer, parts, scaling, op.moments)

    @property
    def arguments(self) -> dict[str, Any]:
        return {
            "partials_ptr": self.buffer,
            "parts": self.parts,
            "MOMENTS": self.moments,
        } | self.scaling._asdict()

    def from_logits(self, logits: Buffer, whole: Pass, config: Stream | None = None, first: int = 0) -> Launch:
        """Takes those from each row's `first` on."""
        config = _in_spans(whole, config or whole.choose_config())
        programs, _, sizes = whole.segments(config)
        given = {
            "logits_ptr": logits,
            "src": whole.rows,
            "partials_ptr": self.buffer.after(partial_fields(self.moments) * first),
        }
        return launch(partials_kernel, programs, config.warps, self.arguments | sizes | given)

    def to_log_probs(self, dst: Rows, **given: Any) -> Launch:
        dst = dst._replace(length=max(dst.length, 1))  # with no indices, a row still has its entropy
        programs, sizes = places_grid(dst, also=self.parts)
        return launch(log_probs_kernel, programs, COPY_WARPS, self.arguments | sizes, dst=dst, **given)


def _in_spans(whole: Pass, config: Stream) -> Stream:
    """With a block of one span, and as near as can be the same share for each thread."""
    block, elements = span_of(whole.rows.length), config.rows * config.block
    share = clamp(elements // (config.warps * WARP), 1, _MOST_A_THREAD)
    if whole.rows.lie_across:
        rows, most_warps = min(config.rows, MAX_WARPS * WARP * _MOST_A_THREAD // block), MAX_WARPS
    else:  # with more warps for a row, its terms would be folded through shared memory
        rows = max(elements // block, 1)
        most_warps = min(rows * FOLDED_SPAN.value * whole.dtype.itemsize // (VECTOR_BYTES * WARP), MAX_WARPS)
    warps = clamp(rows * block // (share * WARP), 1, most_warps)
    return Stream(rows, block, ceil_div(config.blocks * config.block, block), warps)
