"""The calls behind a fingerprint: the built-in suites, and more that reach the kernels' other branches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, logsigmoid, silu, softplus

import triton_ops
from triton_ops.core.op import Role
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.tools.bench.suites import suite
from triton_ops.tools.bench.workloads import chains
from triton_ops.tuning.calls import parse_line

_LINES = """
topk --shape 4096x64 --shape 4096x1001 --shape 2x70001 --k 4 --dtype int8 --dtype int32 --dtype fp16 --by abs
topk --shape 4096x64 --shape 4096x1001 --k 4 --dtype uint8 --dtype int16 --dtype fp64 --by abs --smallest
topk --shape 4096x64 --shape 4096x9001 --shape 2x4000000 --shape 512x40000 --k 8 --k 64 --lengths
topk --shape 2x4000000 --shape 512x70001 --shape 1x40000000 --k 2048 --k 20000 --lengths
topk --shape 20000x64 --shape 4000000x2 --shape 60x3 --k 40 --dim 0 --lengths
topk --shape 64x4096/8192x2 --shape 64x40000/80000x2 --shape 3x5x4096/4096x12288x1 --k 8 --k 2048
topk --shape 1x4294967296 --k 8 --dtype int8
topk --shape 4096x64 --shape 64x9001 --k 8 --k 10000 --starts --lengths --int32
median --shape 4096x100 --shape 64x70001 --shape 70001x64/1x70001 --dtype fp64 --dtype bf16 --dtype int8
kthvalue --shape 100x4096 --k 3 --dim 0 --per-row
quantile --shape 64x100 --quantiles 3 --interpolation midpoint --interpolation higher --interpolation nearest
top_p_mask --shape 64x1000 --shape 64x50257 --per-row
topk_mask_per_row --shape 64x5001 --by abs --keep-ties
topk_log_softmax --shape 4096x64 --shape 4096x1001 --shape 64x50257 --shape 64x50000/1x64 --k 4 --k 40
gather_log_softmax --shape 64x50257 --k 4 --k 600 --dtype fp16
topk_mask --shape 64x5001 --k 4 --keep-ties --by abs --by value --dtype fp32 --dtype int32
topk_mask --shape 64x5001 --shape 64x4096/1x64 --k 4 --dtype fp32 --dtype int32
in_top_k --shape 64x50257 --shape 4096x96 --k 4 --ties include --ties exclude --finite-only --dtype fp64 --dtype bf16
in_top_k --shape 64x4096 --k 4 --dtype int32
moe_route --shape 4096x96 --k 4 --k 40 --groups 2 --score softmax --score sigmoid --unnormalized --return-counts
moe_route --shape 4096x96 --k 4 --score softmax --score sigmoid --return-scores
moe_route --shape 4096x96 --k 4 --groups 2 --dtype fp64
moe_route --shape 4096x96 --k 4 --groups 2 --dtype fp64 --bias
sparse_matmul --shape 2x100 --n 4096 --k 512 --transposed
gather_linear --shape 2x8192 --n 4096 --k 3 --bias
linear_topk --shape 4096x100 --n 50257 --k 8 --dtype fp16 --dtype fp32 --bias --smallest
linear_gather_log_softmax --shape 40x100 --n 50257 --k 8 --dtype fp16 --dtype fp32 --bias
linear_cross_entropy --shape 400x100 --n 50257 --dtype fp16 --dtype fp32 --bias --unrounded
linear_topk_log_softmax --shape 40x100 --n 50257 --k 8 --dtype fp32 --bias
moe_route --shape 4096x2304 --k 4 --score sqrt_softplus --score none
moe_experts --shape 40x100 --k 2 --experts 4 --inner 20 --dtype fp16 --dtype fp32 --activation gelu --activation relu
moe_experts --shape 40x64 --k 2 --experts 4 --inner 64 --dtype bf16 --float32-table --activation gelu_tanh
grouped_linear --shape 40x64 --experts 4 --n 64 --bias --transposed
add --shape 4294967296 --dtype int8
add --shape 65536x65536 --dtype int8 --operand b=65536x65536/1x65536 --operand a=65536x1
add --shape 64x64x64 --operand a=64x64x64/8192x128x2 --operand b=0d
where --shape 8x64x64 --operand condition=0d --operand input=8x64x64/4096x1x64 --operand other=pyfloat
select_gt --shape 8x64x64 --operand a=0d --operand b=8x64x64/4096x1x64 --operand input=8x64x64 --operand other=pyint
pow --shape 4096 --dtype fp16 --dtype fp32 --dtype fp64 --dtype int32 --operand b=pyint
floor_divide --shape 4096 --dtype bf16 --dtype fp64 --operand b=pyfloat
div_trunc --shape 4096 --dtype bf16 --operand b=pyfloat
"""


class Workload(NamedTuple):
    name: str
    function: Callable[..., Any]
    operands: list[Any]


def workloads() -> Iterator[Workload]:
    calls = [
        call
        for name in ("workloads", "thresholds", "products", "head", "experts", "attention", "common", "grid")
        for call in suite(name)
    ]
    # The forward calls lead to these.
    calls = [call for call in calls if not call.name.endswith(("_backward", "grouped_gradient"))]
    for call in (*calls, *(call for line in _LINES.strip().splitlines() for call in parse_line(line))):
        yield Workload(str(call), *_function_and_operands(call))
    for each in chains.WORKLOADS:
        for dtype in (torch.bfloat16, torch.float32):
            subject = chains.ChainSubject(each, (8192, 8192), dtype)
            yield Workload(f"{each.name} {dtype}", subject.fused, [*map(_meta, subject.tensors), *each.numbers])
    for dtype in (torch.float16, torch.float32, torch.float64, torch.int32, torch.uint8):
        operands = [_meta(contiguous((4096,), dtype)) for _ in range(2)]
        yield Workload(f"every step {dtype}", triton_ops.fuse(_every_step), operands)
    yield Workload("activations", triton_ops.fuse(_activations), [_meta(contiguous((4096,), torch.bfloat16))])
    logits, indices = _meta(contiguous((64, 999), torch.float32)), _meta(contiguous((64, 2), torch.int64))
    yield Workload("the gradient of part of a row", _gradient_of_part, [logits.detach(), indices])
    hidden, weight = (_meta(contiguous((rows, 64), torch.bfloat16)) for rows in (64, 9999))
    yield Workload("every option of a softmax", _every_option, [logits, hidden, weight, indices])
    temperature, doubles = logits.detach()[:, 0].requires_grad_(), logits.detach().double().requires_grad_()
    yield Workload("a learnable temperature", _with_temperature, [doubles, hidden, weight, indices, temperature])
    yield Workload("a tensor for each token", _for_each_token, [logits, indices])


def _every_step(a: Tensor, b: Tensor) -> list[Tensor]:
    results = [a + b, a - b, a * b, a / b, a // b, a % b, a.fmod(b), a**b, a.add(b, alpha=2), a.atan2(b), -a, a.abs()]
    results += [a.div(b, rounding_mode="trunc"), a.minimum(b), a.maximum(b), a.fmin(b), a.fmax(b), a.relu()]
    results += [a == b, a != b, a > b, a >= b, a < b, a <= b, a.logical_and(b), a.logical_or(b), a.logical_xor(b)]
    results += [a.exp(), a.log(), a.sqrt(), a.rsqrt(), a.sigmoid(), a.tanh(), a.bool(), a.byte(), a.half()]
    results += [silu(a)] if a.dtype.is_floating_point else [a & b, a | b, a ^ b, a << b, a >> b]
    return [each.detach() for each in results]


def _activations(x: Tensor) -> list[Tensor]:
    return [x.expm1(), x.log1p(), x.lerp(-x, 0.3), softplus(x), logsigmoid(x), gelu(x), gelu(x, approximate="tanh")]


def _gradient_of_part(logits: Tensor, indices: Tensor) -> Tensor:
    two_a_row = indices.float()
    return torch.ops.triton_ops.log_softmax_backward(two_a_row, logits, indices, two_a_row, 1.0, False, True)


def _every_option(logits: Tensor, hidden: Tensor, weight: Tensor, indices: Tensor) -> list[Any]:
    scale = {"temperature": indices[:, 0], "softcap": 30}
    others = {"indices": indices, "ignore_index": -100, "return_stats": True, **scale}
    return [
        triton_ops.topk_log_softmax(logits, 4, **scale),
        triton_ops.gather_log_softmax(logits, **others),
        triton_ops.linear_topk_log_softmax(hidden, weight, 4, **scale),
        triton_ops.linear_gather_log_softmax(hidden, weight, **others),
        triton_ops.linear_cross_entropy(hidden, weight, indices[:, 0], label_smoothing=0.1, z_loss=1e-4, **scale),
    ]


def _with_temperature(logits: Tensor, hidden: Tensor, weight: Tensor, indices: Tensor, temperature: Tensor) -> Any:
    of_logits = triton_ops.gather_log_softmax(logits, indices, temperature=temperature, softcap=30)
    return of_logits, triton_ops.linear_gather_log_softmax(hidden, weight, indices, temperature=temperature)


def _for_each_token(logits: Tensor, indices: Tensor) -> list[Any]:
    options = {"mask": indices[:, 0], "return_scores": True, "return_counts": True}
    routings = [triton_ops.moe_route(logits, 2, experts=each, **options) for each in (None, indices)]
    return [*routings, triton_ops.top_p_mask(logits, logits[:, 0].detach())]


def _meta(spec: Any) -> Any:
    if not isinstance(spec, TensorSpec):
        return spec(2) if isinstance(spec, type) else spec
    return spec.empty(torch.device("meta")).requires_grad_(spec.dtype.is_floating_point)


def _function_and_operands(call: Any) -> tuple[Callable[..., Any], list[Any]]:
    operands = getattr(call, "operands", None) or [
        float if each.role is Role.RUNTIME and not each.is_optional else getattr(call, each.name)
        for each in call.operand_parameters
    ]
    if call.name == "top_p_mask":
        operands[1] = 0.9  # the usual number is no probability
    return lambda *given: [each for each in call.ours(*given) if each is not None], list(map(_meta, operands))
