"""`in_top_k`: its checks and its plan."""

from dataclasses import dataclass

import torch

from triton_ops import reference
from triton_ops.configs.notation import TensorSpec, call_line, contiguous
from triton_ops.kernels.fused.in_top_k import rivals_kernel, verdict_kernel
from triton_ops.ops.checks import INTEGER_DTYPES, REAL_DTYPES, check_dtype
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.checks import check_has_rows, check_leading
from triton_ops.ops.fused.streaming import Pass, Stream
from triton_ops.ops.tensors import buffer_of, one_for_each_row, rows_of
from triton_ops.ops.topk.operands import COPY_WARPS
from triton_ops.runtime.plan import Buffer, Plan, Scratch, launch
from triton_ops.runtime.rows import places_grid

TIES = ("index", "include", "exclude")


@dataclass(frozen=True)
class InTopKCall(FusedCall):
    predictions: TensorSpec
    targets: TensorSpec
    k: int
    ties: str = "index"
    finite_only: bool = False
    op = "in_top_k"
    tensors = 2

    def __str__(self) -> str:
        return call_line(
            self.op,
            self.predictions,
            self.k,
            {f"--ties {self.ties}": self.ties != "index", "--finite-only": self.finite_only},
        )

    def results(self) -> list[TensorSpec]:
        check_has_rows(self.op, "predictions", self.predictions, REAL_DTYPES)
        check_dtype(self.op, "targets", self.targets.dtype, INTEGER_DTYPES)
        check_leading(self.op, "targets", self.targets, "predictions", self.predictions, trailing=0)
        torch._check(self.k >= 0, lambda: f"{self.op}: k = {self.k} is negative")
        return [contiguous(self.targets.shape, torch.bool)]

    def reference(self, *operands: torch.Tensor) -> tuple[torch.Tensor]:
        predictions, targets = operands
        return (reference.in_top_k(predictions, targets, self.k, self.ties, self.finite_only).contiguous(),)

    def core(self, multiprocessors: int) -> Pass:
        return Pass(self.predictions.dtype, rows_of(self.predictions), multiprocessors)

    def plan(self, core: Pass, config: Stream | None) -> Plan:
        config, scratch, src = config or core.choose_config(), Scratch(), core.rows
        segments, result = core.segments(config), Buffer(torch.bool, 2)
        targets, dst = (one_for_each_row(each, self.predictions) for each in (self.targets, *self.results()))
        counts = scratch.take(torch.int64, src.total * segments.per_row) if segments.per_row > 1 else None
        most = min(self.k, src.length) - (self.ties != "exclude")  # "exclude" counts the target itself
        steps = [
            launch(
                rivals_kernel,
                segments.programs,
                config.warps,
                *(buffer_of(core.dtype, 0, src), Buffer(self.targets.dtype, 1), result, counts),
                *(src, targets, dst, most, segments.per_row, segments.blocks),
                TIES=self.ties,
                FINITE_ONLY=self.finite_only and core.dtype.is_floating_point,
                **segments.sizes,
            )
        ]
        if counts:
            programs, sizes = places_grid(dst, also=segments.per_row)
            arguments = (counts, result, dst, most, segments.per_row)
            steps.append(launch(verdict_kernel, programs, COPY_WARPS, *arguments, **sizes))
        return Plan(config, tuple(steps), scratch.nbytes)
