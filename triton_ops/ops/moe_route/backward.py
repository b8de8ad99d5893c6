"""The gradient of `moe_route`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.device import Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.op import Op, Operands, Options, float32_bits, per_row, rows, runtime
from triton_ops.core.plan import Buffer, Number, Plan, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, one_for_each_row, rows_of
from triton_ops.kernels.moe_route.backward import route_backward_kernel
from triton_ops.kernels.moe_route.forward import Experts
from triton_ops.ops.moe_route import reference
from triton_ops.ops.moe_route.space import Tokens
from triton_ops.ops.topk.configs import Tile


@register
class RouteBackward(Op):
    weights_grad: TensorSpec | None = rows()
    scores_grad: TensorSpec | None = rows()
    logits: TensorSpec = rows()
    experts: TensorSpec = rows()
    scale: Any = runtime()
    score: str
    normalize: bool
    mask: TensorSpec | None = per_row(default=None)
    may_repeat: bool = False  # whether a token may have an expert twice

    name = "route_backward"
    schema = (
        "(Tensor? weights_grad, Tensor? scores_grad, Tensor logits, Tensor experts, Scalar scale, str score,"
        " bool normalize, Tensor? mask=None, bool may_repeat=False) -> Tensor"
    )

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.logits.shape, self.logits.dtype)]

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return 0, 1, 2  # so that a second derivative is refused, and not silently zero

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return (reference.route_backward(*operands, score=self.score, normalize=self.normalize),)  # type: ignore[misc]

    def problem(self, gpu: Gpu) -> Tokens:
        experts, k = Experts(1, self.logits.shape[-1]), self.experts.shape[-1]
        return Tokens(self.logits.dtype, rows_of(self.logits), experts, k, gpu.multiprocessors)

    def plan(self, problem: Tokens, _: None) -> Plan:
        # With no rounds to repeat, more threads cost little, and unaligned rows need them to read whole cache lines.
        src, like = problem.src, self.logits
        config, dst = problem.choose_config(16 if src.is_aligned else 8), rows_of(self.outputs()[0], like=like)
        scores_grads = self.scores_grad and rows_of(self.scores_grad, like=like)
        common = {
            "weights_grad_ptr": self.weights_grad and Buffer(torch.float32, 0),
            "scores_grad_ptr": scores_grads and buffer_of(torch.float32, 1, scores_grads),
            "logits_ptr": buffer_of(problem.dtype, 2, src),
            "experts_ptr": Buffer(torch.int64, 3),
            "scale": Number(4, float32_bits),
            "mask_ptr": self.mask and Buffer(self.mask.dtype, 5),
            "result_ptr": buffer_of(problem.dtype, 6, dst),
            **{"masks": self.mask and one_for_each_row(self.mask, like), "MAY_REPEAT": self.may_repeat},
            "weights_grads": self.weights_grad and rows_of(self.weights_grad, like=like, wide=False),
            **{"scores_grads": scores_grads, "src": src, "chosen": rows_of(self.experts, like=like, wide=False)},
            **constants(self.score, self.normalize, config, problem.k),
        }
        programs, block = ceil_div(src.total, config.rows), problem.experts.slots
        return Plan(config, (launch(route_backward_kernel, programs, config.warps, common, dst=dst, BLOCK=block),), 0)


def constants(score: str, normalize: bool, config: Tile, k: int) -> dict[str, Any]:
    shape = {"ROWS": config.rows, "SPAN": config.span, "PLACES": ceil_pow2(k)}
    return {"SCORE": score, "NORMALIZE": normalize, **shape}
