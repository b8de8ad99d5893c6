"""What a sweep must know of a call: its candidates, its inputs and its right results."""

import abc
import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from triton_ops import reference
from triton_ops.autotune.candidates import fused_candidates, pointwise_candidates, topk_candidates
from triton_ops.configs.notation import TensorSpec
from triton_ops.configs.space import Call
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.in_top_k import InTopKCall
from triton_ops.ops.fused.log_softmax import GatherLogSoftmaxCall
from triton_ops.ops.fused.mask import TopkMaskCall
from triton_ops.ops.fused.route import RouteCall
from triton_ops.ops.fused.streaming import Pass
from triton_ops.ops.pointwise.tuning import PointwiseCall
from triton_ops.ops.topk.tuning import TopkCall
from triton_ops.ops.tuning import SPACES
from triton_ops.perf.data import DATA_KINDS, borderline_targets, causal_lengths, make_input, random_indices, router_bias
from triton_ops.perf.verify import expected_topk, has_same_bits, in_parts, is_close, is_within_ulps, settled_scores
from triton_ops.runtime.plan import Plan

USUAL_DATA = "randn"
_HARD_DATA = tuple(kind for kind in DATA_KINDS if kind != USUAL_DATA)


class Subject(abc.ABC):
    elements: int
    hard_data: Sequence[str] = ()  # the kinds on which the speed may differ

    def __init__(self, call: Call, multiprocessors: int) -> None:
        self.space, self.problem = SPACES[call.op], call.problem(multiprocessors)

    def plan(self, config: Any) -> Plan:
        return self.space.plan(self.problem, config)

    def candidates(self, *also: Any) -> list[Any]:
        """The heuristic's config, then `also`, then those most like the first. All are legal, and no two alike."""
        default = self.plan(None)
        proposed = [*also, *sorted(self._proposals(), key=lambda config: _difference(config, default.config))]
        by_steps = {default.steps: default.config}
        for config in proposed:
            if not self.space.objection(config, self.problem):
                with contextlib.suppress(RuntimeError):  # it needs more programs than a launch has
                    by_steps.setdefault(self.plan(config).steps, config)
        return list(by_steps.values())

    def is_right(self, result: torch.Tensor, expected: torch.Tensor) -> bool:
        return has_same_bits(result, expected)

    @property
    @abc.abstractmethod
    def results(self) -> list[TensorSpec]: ...

    @abc.abstractmethod
    def make_inputs(self, kind: str, device: torch.device) -> list[Any]: ...

    @abc.abstractmethod
    def expected(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]: ...

    @abc.abstractmethod
    def _proposals(self) -> Iterable[Any]: ...


class _Topk(Subject):
    hard_data = _HARD_DATA

    def __init__(self, call: TopkCall, multiprocessors: int) -> None:
        super().__init__(call, multiprocessors)
        self._call, self.elements = call, math.prod(call.input.shape)

    @property
    def results(self) -> list[TensorSpec]:
        return [self._call.result, self._call.result._replace(dtype=torch.int64)]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        call = self._call
        lengths = [causal_lengths(call.lengths.shape, self.problem.n, device)] if call.lengths else []
        return [_filled(call.input, kind, call.dim, device, seed=0), *lengths]

    def expected(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        call = self._call
        return expected_topk(inputs[0], call.k, call.dim, call.largest, call.sorted, call.by, *inputs[1:])

    def _proposals(self) -> Iterable[Any]:
        return topk_candidates(self.problem)


class _Pointwise(Subject):
    def __init__(self, call: PointwiseCall, multiprocessors: int) -> None:
        super().__init__(call, multiprocessors)
        self._call, self.elements = call, math.prod(call.result.shape)

    def is_right(self, result: torch.Tensor, expected: torch.Tensor) -> bool:
        is_rounded = self._call.op in ("pow", "atan2") and result.is_floating_point()
        return has_same_bits(result, expected) or is_within_ulps(result, expected, 2 if is_rounded else 0)

    @property
    def results(self) -> list[TensorSpec]:
        return [self._call.result]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        inputs = [
            operand(2) if isinstance(operand, type) else _filled(operand, kind, 0, device, seed)
            for seed, operand in enumerate(self._call.operands)
        ]
        if self._call.op == "pow" and isinstance(base := inputs[0], torch.Tensor) and base.is_floating_point():
            _without_repeats(base).abs_()  # or half of the results would be NaN
        return inputs

    def expected(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self._call.name.endswith("_float32"):  # what autocast makes of the op
            inputs = [x.float() if isinstance(x, torch.Tensor) and x.element_size() == 2 else x for x in inputs]
        return [reference.pointwise(self._call.name.removesuffix("_float32"), *inputs).to(self._call.result.dtype)]

    def _proposals(self) -> Iterable[Any]:
        return pointwise_candidates(self.problem)


class _Fused(Subject):
    def __init__(self, call: FusedCall, multiprocessors: int) -> None:
        super().__init__(call, multiprocessors)
        self._call, self._input = call, next(iter(vars(call).values()))
        self.elements = math.prod(self._input.shape)
        self.hard_data = () if isinstance(self.problem.core, Pass) else _HARD_DATA

    def is_right(self, result: torch.Tensor, expected: torch.Tensor) -> bool:
        return has_same_bits(result, expected) if isinstance(self._call, TopkMaskCall) else is_close(result, expected)

    @property
    def results(self) -> list[TensorSpec]:
        return self._call.results()

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        call, numbers = self._call, [1.0] * self._call.numbers
        input = _filled(self._input, kind, getattr(call, "dim", -1), device, seed=0)
        if isinstance(call, InTopKCall):
            return [input, borderline_targets(input, call.k)]
        if isinstance(call, GatherLogSoftmaxCall):
            return [input, random_indices(call.indices.shape, input.shape[-1], device), *numbers]
        if isinstance(call, RouteCall):
            return [input, call.bias and router_bias(input.shape[-1], device), *numbers]
        return [input, *numbers]

    def expected(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        call = self._call
        if isinstance(call, RouteCall):
            return call.results_from(settled_scores(inputs[0], call.score, call.groups), *inputs[1:])
        tensors, numbers = inputs[: call.tensors], inputs[call.tensors :]
        return in_parts(lambda *rows: call.reference(*rows, *numbers), tensors, getattr(call, "dim", -1))

    def _proposals(self) -> Iterable[Any]:
        return fused_candidates(self.problem.core)


def subject_of(call: Call, multiprocessors: int) -> Subject:
    kinds: dict[type, Any] = {TopkCall: _Topk, PointwiseCall: _Pointwise}
    return kinds.get(type(call), _Fused)(call, multiprocessors)


def _difference(config: Any, other: Any) -> float:
    if type(config) is not type(other):
        return 2
    pairs = zip(vars(config).values(), vars(other).values(), strict=True)
    return sum(a != b if isinstance(a, bool) else abs(math.log2(a / b)) for a, b in pairs)


def _filled(spec: TensorSpec, kind: str, dim: int, device: torch.device, seed: int) -> torch.Tensor:
    tensor = torch.zeros(spec.extent, dtype=spec.dtype, device=device).as_strided(spec.shape, spec.strides, spec.offset)
    distinct = _without_repeats(tensor)
    distinct.copy_(make_input(kind, distinct.shape, spec.dtype, dim, device, seed))
    return tensor


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
