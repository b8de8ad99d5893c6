"""`in_top_k`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES, check_has_rows, check_leading
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import one_of, per_row, rows
from triton_ops.core.plan import COPY_WARPS, Plan, Scratch, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, positions_grid, rows_of
from triton_ops.ops.common.streaming import STREAMS, Pass, Stream
from triton_ops.ops.topk.kernels.in_top_k import count_better_kernel, sum_counts_kernel
from triton_ops.ops.topk.reference import reaches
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
    space, differentiable = STREAMS, ()

    def outputs(self) -> list[TensorSpec]:
        check_has_rows(self.name, "predictions", self.predictions, REAL_DTYPES)
        check_leading(self.name, "targets", self.targets, "predictions", self.predictions, trailing=0)
        require(self.k >= 0, lambda: f"{self.name}: k = {self.k} is negative")
        return [contiguous(self.targets.shape, torch.bool)]

    def reference(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        targets = targets.long()[..., None]
        classes = torch.arange(predictions.shape[-1], device=predictions.device)
        exists = (targets >= 0) & (targets < len(classes))
        own = predictions.gather(-1, targets * exists)
        better = ~reaches(own, predictions)
        if self.ties != "include":
            better |= reaches(predictions, own) & (classes < targets if self.ties == "index" else classes != targets)
        hits = exists[..., 0] & (better.sum(-1) < min(self.k, len(classes)))
        return ((hits & predictions.isfinite().all(-1) if self.finite_only else hits).contiguous(),)

    def problem(self, gpu: Gpu) -> Pass:
        return Pass(self.predictions.dtype, rows_of(self.predictions), gpu.multiprocessors)

    def plan(self, problem: Pass, config: Stream | None) -> Plan:
        config, scratch, src = config or problem.choose_config(), Scratch(), problem.rows
        programs, per_row, common = problem.segments(config)
        targets, dst = (one_for_each_row(each, self.predictions) for each in (self.targets, self.result))
        counts = scratch.take(torch.int64, src.total * per_row) if per_row > 1 else None
        common |= {"counts_ptr": counts, "src": src, "targets": targets, "dst": dst}
        common |= {"predictions_ptr": self.buffer("predictions", src), **self.pointers("targets", "result")}
        common["most"] = min(self.k, src.length) - (self.ties != "exclude")  # "exclude" counts the target itself
        finite_only = self.finite_only and problem.dtype.is_floating_point
        steps = [launch(count_better_kernel, programs, config.warps, common, TIES=self.ties, FINITE_ONLY=finite_only)]
        if counts:
            programs, sizes = positions_grid(dst, also=per_row)
            steps.append(launch(sum_counts_kernel, programs, COPY_WARPS, common | sizes))
        return Plan(config, tuple(steps), scratch.nbytes)
