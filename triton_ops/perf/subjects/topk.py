"""A call of `topk`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from triton_ops import reference, topk
from triton_ops.ops.topk.tuning import TopkCall
from triton_ops.perf import data, verify
from triton_ops.perf.peers import peers_of
from triton_ops.perf.subjects.base import Results, Subject


class Topk(Subject):
    """Its inputs are the tensor, and the lengths if the call has any."""

    family = "topk"
    depends_on_data = True

    def __init__(self, call: TopkCall) -> None:
        self.call, self.elements = call, math.prod(call.input.shape)
        self.results = call.result, call.result._replace(dtype=torch.int64)
        self.differentiated = (0,) if call.input.dtype.is_floating_point else ()
        self._arguments = call.k, call.dim, call.largest, call.sorted

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        input, dim, lengths = self.call.input, self.call.dim, self.call.lengths
        causal = [data.causal_lengths(lengths.shape, input.shape[dim], device)] if lengths else []
        return [data.filled(input, kind, dim, device), *causal]

    def ours(self, *inputs: Any) -> Results:
        return topk(inputs[0], *self._arguments, by=self.call.by, lengths=inputs[1] if self.call.lengths else None)

    def baseline(self, *inputs: Any) -> Results:
        call, input = self.call, inputs[0]
        ranked = input.abs() if call.by == "abs" else input
        if call.lengths:
            lengths = inputs[1].unsqueeze(call.dim)
            positions = torch.arange(input.shape[call.dim], device=input.device)
            outside = positions.view(-1, *[1] * (input.ndim - 1 - call.dim % input.ndim)) >= lengths
            ranked = ranked.masked_fill(outside, reference.unfilled_value(input.dtype, call.largest, "value"))
        values, indices = torch.topk(ranked, *self._arguments)
        if call.by == "abs":
            values = input.gather(call.dim, indices)
        return values, indices.masked_fill(indices >= lengths, -1) if call.lengths else indices

    def peers(self) -> dict[str, Callable[..., Results]]:
        return peers_of(self.call)

    def expected(self, *inputs: Any) -> Results:
        input, *lengths = inputs
        values, indices = verify.expected_topk(input.detach(), *self._arguments, self.call.by, *lengths)
        if input.requires_grad:  # the reference copies bits, which have no gradient
            values = input.gather(self.call.dim, indices.clamp(min=0)).where(indices >= 0, values)
        return values, indices
