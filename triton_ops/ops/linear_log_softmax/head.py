"""What the two linear log-softmax ops and their backward pass share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from triton_ops.core.device import Gpu
from triton_ops.core.integers import ceil_pow2
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.linear_log_softmax.space import partial_bytes
from triton_ops.ops.linear_topk.space import Scoring, scoring_of
from triton_ops.ops.log_softmax.reference import Scale
from triton_ops.ops.log_softmax.softmax import Softmax
from triton_ops.ops.products import TABLE_WORDS, Product, table_from
from triton_ops.tuning import data, verify
from triton_ops.tuning.notation import BIAS

_LOGITS_AT_ONCE = 2**24  # in a reference


class Head(Softmax, Product):
    """Its operands start with the input, the weight and the bias."""

    input: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    k: int

    table_name, family, words = "weight", "head", (*TABLE_WORDS, BIAS)

    def takes_config(self) -> bool:
        return self.weight.shape[1] > 0 and self.k > 0

    def problem(self, gpu: Gpu) -> Scoring:
        extra = partial_bytes(self.weight.shape[0], self.moments)
        return scoring_of(self.dtype, self.input, self.weight, self.k, gpu, partial_bytes=extra)

    def bands(self, scale: Scale, *of_rows: Tensor | None) -> list[tuple[Any, ...]]:
        """For a reference, a few rows at a time: their scale, and their rows of each tensor, as a matrix."""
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
        """From the factors `as_float32`."""
        with torch.autocast(input.device.type, enabled=False):
            return linear(input, weight, bias).to(self.dtype)

    def joined(self, of_band: Callable[..., Sequence[Any]], bands: Sequence[tuple[Any, ...]], keeps_graph: bool) -> Any:
        """The results of all bands. One that `keeps_graph` computes its logits again, so that they never add up."""
        parts = [checkpoint(of_band, *each, use_reentrant=False) if keeps_graph else of_band(*each) for each in bands]
        return tuple(
            torch.cat(each).reshape(spec.shape).clone() if isinstance(spec, TensorSpec) else None
            for spec, each in zip(self.outputs(), zip(*parts, strict=True), strict=True)
        )

    # For the command line, sweeps and the benchmark.

    @staticmethod
    def factors_from(first: TensorSpec, n: int, float32_table: bool, bias: bool) -> tuple[tuple[Any, ...], Any]:
        """The three factors that the words describe, and the option `autocast`."""
        weight, autocast = table_from(first, n, float32_table)
        return (first, weight, contiguous((n,), weight.dtype) if bias else None), autocast

    @property
    def elements(self) -> int:
        return max(super().elements, math.prod(self.leading) * self.weight.shape[0])

    def make_factors(self, device: torch.device) -> list[Any]:
        """The logits are exact sums, so that only one rounding of them is right. Their spread is about 2."""
        width, specs = self.weight.shape[1], (self.input, self.weight, self.bias)
        factors: list[Any] = [x and data.filled(x, data.USUAL_DATA, 0, device, seed) for seed, x in enumerate(specs)]
        scales = (1, *[2 / ceil_pow2(math.isqrt(width))] * 2)
        return [
            x if x is None else data.for_exact_products(x, width).mul_(by)
            for x, by in zip(factors, scales, strict=True)
        ]

    def baseline_log_probs(self, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return linear(input, weight.to(self.dtype), bias.to(self.dtype) if self.bias else None).float().log_softmax(-1)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close_in_norm(result, expected, self.dtype)
