"""A call of a function under `fuse`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import fuse
from triton_ops.configs.notation import TensorSpec
from triton_ops.perf import data, verify
from triton_ops.perf.subjects.base import Results, Subject


class Chain(Subject):
    """`function` takes the tensors and then the numbers, and its result is like the first tensor."""

    family = "fuse"

    def __init__(
        self, function: Callable[..., Tensor], tensors: Sequence[TensorSpec], numbers: Sequence[float], is_rounded: bool
    ) -> None:
        self.fused, self.results, self.elements = fuse(function), tensors[:1], math.prod(tensors[0].shape)
        self.differentiated = [at for at, each in enumerate(tensors) if each.dtype.is_floating_point]
        self._function, self._tensors, self._numbers, self._is_rounded = function, tensors, numbers, is_rounded

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [*(data.filled(each, kind, -1, device, seed) for seed, each in enumerate(self._tensors)), *self._numbers]

    def ours(self, *inputs: Any) -> Results:
        return (self.fused(*inputs),)

    def baseline(self, *inputs: Any) -> Results:
        return (self._function(*inputs),)

    expected = baseline

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return (verify.is_close if self._is_rounded else verify.has_same_values)(result, expected)

    is_right_gradient = is_right
