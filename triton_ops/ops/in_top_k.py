"""`in_top_k`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES, check_has_rows, check_leading
from triton_ops.core.compat import require
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options, one_of, per_row, rows
from triton_ops.core.plan import Buffer, Plan, Scratch, launch
from triton_ops.core.registration import register
from triton_ops.core.rows import places_grid
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, one_for_each_row, rows_of
from triton_ops.kernels.in_top_k import rivals_kernel, verdict_kernel
from triton_ops.ops.streaming import STREAMS, Pass, Stream
from triton_ops.ops.topk.operands import COPY_WARPS
from triton_ops.ops.topk.reference import reaches
from triton_ops.tuning import data
from triton_ops.tuning.notation import K, Word, switch
from triton_ops.tuning.tunable import Tunable

TIES = ("index", "include", "exclude")


def in_top_k(predictions: Tensor, targets: Tensor, k: int, *, ties: str = "index", finite_only: bool = False) -> Tensor:
    """Whether each target is among its row's `k` best classes, as a bool tensor with the shape of `targets`.

    Args:
        predictions: Floats or integers of shape (..., classes).
        targets: Integers of shape (...). One that is out of range, such as -100, gives False.
        k: From 0 up; it may exceed the number of classes.
        ties: Which classes that tie with the target count against it: those before it ("index", as in `topk`),
            none ("include") or all ("exclude").
        finite_only: Gives False for a row that holds a NaN or an infinity.
    """
    return call(InTopK, (predictions, targets), (k, ties, finite_only))[0]


@register
class InTopK(Tunable):
    predictions: TensorSpec = rows()
    targets: TensorSpec = per_row()
    k: int
    ties: str = one_of(*TIES)
    finite_only: bool = False

    name = "in_top_k"
    schema = "(Tensor predictions, Tensor targets, SymInt k, str ties, bool finite_only) -> Tensor"
    space = STREAMS
    words = (K, Word("ties", "index, include or exclude.", TIES), switch("finite-only", "finite_only=True."))

    def outputs(self) -> list[TensorSpec]:
        check_has_rows(self.name, "predictions", self.predictions, REAL_DTYPES)
        check_leading(self.name, "targets", self.targets, "predictions", self.predictions, trailing=0)
        require(self.k >= 0, lambda: f"{self.name}: k = {self.k} is negative")
        return [contiguous(self.targets.shape, torch.bool)]

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return ()

    def reference(self, *operands: Tensor) -> Sequence[Tensor]:
        predictions, targets = operands[0], operands[1].long()[..., None]
        classes = torch.arange(predictions.shape[-1], device=predictions.device)
        exists = (targets >= 0) & (targets < len(classes))
        own = predictions.gather(-1, targets * exists)
        rivals = ~reaches(own, predictions)
        if self.ties != "include":
            rivals |= reaches(predictions, own) & (classes < targets if self.ties == "index" else classes != targets)
        hits = exists[..., 0] & (rivals.sum(-1) < min(self.k, len(classes)))
        return ((hits & predictions.isfinite().all(-1) if self.finite_only else hits).contiguous(),)

    def problem(self, gpu: Gpu) -> Pass:
        return Pass(self.predictions.dtype, rows_of(self.predictions), gpu.multiprocessors)

    def plan(self, problem: Pass, config: Stream | None) -> Plan:
        config, scratch, src = config or problem.choose_config(), Scratch(), problem.rows
        programs, per_row, common = problem.segments(config)
        targets, dst = (one_for_each_row(each, self.predictions) for each in (self.targets, self.result))
        counts = scratch.take(torch.int64, src.total * per_row) if per_row > 1 else None
        common |= {
            "result_ptr": Buffer(torch.bool, 2),
            "counts_ptr": counts,
            "src": src,
            "targets": targets,
            "dst": dst,
        }
        common["most"] = min(self.k, src.length) - (self.ties != "exclude")  # "exclude" counts the target itself
        pointers = {"predictions_ptr": buffer_of(problem.dtype, 0, src), "targets_ptr": Buffer(self.targets.dtype, 1)}
        finite_only = self.finite_only and problem.dtype.is_floating_point
        steps = [
            launch(rivals_kernel, programs, config.warps, common | pointers, TIES=self.ties, FINITE_ONLY=finite_only)
        ]
        if counts:
            programs, sizes = places_grid(dst, also=per_row)
            steps.append(launch(verdict_kernel, programs, COPY_WARPS, common | sizes))
        return Plan(config, tuple(steps), scratch.nbytes)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "InTopK":
        return cls(first, contiguous(first.shape[:-1], torch.int64), **fields)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [data.borderline_targets(first, self.k)]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        predictions, targets = inputs[0], inputs[1][..., None]
        if self.ties == "index":
            hits = (predictions.topk(min(self.k, predictions.shape[-1])).indices == targets).any(-1)
        elif self.ties == "include":
            hits = (predictions > predictions.gather(-1, targets)).sum(-1) < self.k
        else:
            hits = (predictions >= predictions.gather(-1, targets)).sum(-1) <= self.k
        return (hits & predictions.isfinite().all(-1) if self.finite_only else hits,)
