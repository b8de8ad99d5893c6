"""`topk_log_softmax` and `gather_log_softmax`: their checks and their plans.

Both end by gathering log-probabilities. Both also return each row's normaliser, for the backward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch

from triton_ops import reference
from triton_ops.configs.notation import TensorSpec, call_line, contiguous
from triton_ops.kernels.fused.log_softmax import log_probs_kernel, partials_kernel
from triton_ops.ops.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_dtype
from triton_ops.ops.fused.call import FusedCall, float32_bits
from triton_ops.ops.fused.checks import check_has_rows, check_leading
from triton_ops.ops.fused.streaming import Pass, Stream
from triton_ops.ops.tensors import buffer_of, rows_of
from triton_ops.ops.topk.checks import result_shape
from triton_ops.ops.topk.configs import Config, Problem
from triton_ops.ops.topk.heuristic import choose_config, with_split_pass
from triton_ops.ops.topk.operands import COPY_WARPS, Operands
from triton_ops.ops.topk.planning import partials_per_row, topk_steps
from triton_ops.ops.topk.tuning import TopkCall
from triton_ops.runtime.plan import Buffer, Launch, Number, Plan, Scratch, launch
from triton_ops.runtime.rows import places_grid


def sharpness_bits(temperature: float) -> int:
    return float32_bits(1 / temperature)


@dataclass(frozen=True)
class TopkLogSoftmaxCall(FusedCall):
    logits: TensorSpec
    k: int
    op = "topk_log_softmax"
    tensors, numbers = 1, 1

    def __str__(self) -> str:
        return call_line(self.op, self.logits, self.k, {})

    def results(self) -> list[TensorSpec]:
        check_has_rows(self.op, "logits", self.logits, FLOAT_DTYPES)
        shape = result_shape(self.logits.shape, self.logits.dtype, self.k, -1, self.op, "logits")
        return [contiguous(shape, torch.float32), contiguous(shape, torch.int64), _normalisers(self.logits)]

    def is_vacuous(self) -> bool:
        return self.k == 0 or super().is_vacuous()

    def reference(self, *operands: Any) -> tuple[torch.Tensor, ...]:
        logits, temperature = operands
        _, indices = reference.topk(logits, self.k, -1, largest=True, sorted=True)
        log_probs, normalisers = reference.gather_log_softmax(logits, indices, temperature)
        return log_probs, indices, normalisers

    def core(self, multiprocessors: int) -> Problem:
        return TopkCall(self.logits, self.k).problem(multiprocessors)

    def plan(self, core: Problem, config: Config | None) -> Plan:
        # With the exponentials, the pass needs too many registers to share a kernel with the selection.
        config, scratch = with_split_pass(core, config or choose_config(core)), Scratch()
        logits, indices = buffer_of(core.dtype, 0, core.src), Buffer(torch.int64, 3)
        sharpness = Number(1, sharpness_bits)
        operands, steps = Operands(logits, scratch.take(core.dtype, core.rows * core.k), indices), []
        if parts := partials_per_row(core, config):
            partials = scratch.take(torch.float32, 2 * core.rows * parts)
            operands = operands._replace(partials=partials, sharpness=sharpness)
        else:
            whole = Pass(core.dtype, core.src, core.multiprocessors)
            step, partials, parts = _partials(whole, whole.choose_config(), sharpness, scratch)
            steps.append(step)
        selecting = topk_steps(core, config, operands, scratch)
        pointers = (indices, partials, Buffer(torch.float32, 2), Buffer(torch.float32, 4), sharpness)
        gathering = _log_probs(self.logits, self.results()[1], pointers, parts)
        return Plan(config, (*steps, *selecting, gathering), scratch.nbytes)


@dataclass(frozen=True)
class GatherLogSoftmaxCall(FusedCall):
    logits: TensorSpec
    indices: TensorSpec
    op = "gather_log_softmax"
    tensors, numbers = 2, 1

    def __str__(self) -> str:
        return call_line(self.op, self.logits, self.indices.shape[-1], {})

    def results(self) -> list[TensorSpec]:
        check_has_rows(self.op, "logits", self.logits, FLOAT_DTYPES)
        check_dtype(self.op, "indices", self.indices.dtype, INTEGER_DTYPES)
        check_leading(self.op, "indices", self.indices, "logits", self.logits, trailing=1)
        torch._check(self.logits.shape[-1] > 0, lambda: f"{self.op}: logits has no classes: its last size is 0")
        return [contiguous(self.indices.shape, torch.float32), _normalisers(self.logits)]

    def reference(self, *operands: Any) -> tuple[torch.Tensor, ...]:
        return reference.gather_log_softmax(*operands)

    def core(self, multiprocessors: int) -> Pass:
        return Pass(self.logits.dtype, rows_of(self.logits), multiprocessors)

    def plan(self, core: Pass, config: Stream | None) -> Plan:
        config, scratch, sharpness = config or core.choose_config(), Scratch(), Number(2, sharpness_bits)
        summing, partials, parts = _partials(core, config, sharpness, scratch)
        results = (Buffer(torch.float32, 3), Buffer(torch.float32, 4))
        pointers = (Buffer(self.indices.dtype, 1), partials, *results, sharpness)
        gathering = _log_probs(self.logits, self.indices, pointers, parts)
        return Plan(config, (summing, gathering), scratch.nbytes)


def _normalisers(logits: TensorSpec) -> TensorSpec:
    return contiguous((*logits.shape[:-1], 2), torch.float32)


def _partials(whole: Pass, config: Stream, sharpness: Number, scratch: Scratch) -> tuple[Launch, Buffer, int]:
    """The launch, the partials, and how many of them a row has."""
    programs, per_row, blocks, sizes = whole.segments(config)
    partials = scratch.take(torch.float32, 2 * whole.rows.total * per_row)
    arguments = (buffer_of(whole.dtype, 0, whole.rows), partials, sharpness, whole.rows, per_row, blocks)
    return launch(partials_kernel, programs, config.warps, *arguments, **sizes), partials, per_row


def _log_probs(logits: TensorSpec, indices: TensorSpec, operands: tuple[Buffer | Number, ...], parts: int) -> Launch:
    """`operands` are those of the kernel that follow the logits."""
    tensors = (logits, indices, contiguous(indices.shape, torch.float32), _normalisers(logits))
    src, chosen, dst, normalisers = (rows_of(each, like=logits, wide=False) for each in tensors)
    programs, sizes = places_grid(dst, also=parts)
    arguments = (Buffer(logits.dtype, 0), *operands, src, chosen, dst, normalisers, parts)
    return launch(log_probs_kernel, programs, COPY_WARPS, *arguments, **sizes)
