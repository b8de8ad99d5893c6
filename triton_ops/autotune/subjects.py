"""What a sweep must know of a call: its candidates, its inputs and its right results."""

import abc
import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from triton_ops import reference
from triton_ops.autotune.candidates import pointwise_candidates, topk_candidates
from triton_ops.configs.notation import TensorSpec, contiguous
from triton_ops.configs.space import Call
from triton_ops.ops.pointwise.tuning import PointwiseCall
from triton_ops.ops.topk.tuning import TopkCall
from triton_ops.ops.tuning import SPACES
from triton_ops.perf.data import DATA_KINDS, make_input
from triton_ops.perf.verify import expected_topk
from triton_ops.runtime.plan import Plan

USUAL_DATA = "randn"


class Subject(abc.ABC):
    elements: int
    hard_data: Sequence[str] = ()  # the kinds on which the speed may differ
    ulps: int | None = None  # how far a result may be off; with None even its NaNs must have the same bits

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
    hard_data = tuple(kind for kind in DATA_KINDS if kind != USUAL_DATA)

    def __init__(self, call: TopkCall, multiprocessors: int) -> None:
        super().__init__(call, multiprocessors)
        self._call, self.elements = call, math.prod(call.input.shape)

    @property
    def results(self) -> list[TensorSpec]:
        shape = list(self._call.input.shape)
        shape[self._call.dim] = self._call.k
        return [contiguous(shape, dtype) for dtype in (self._call.input.dtype, torch.int64)]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [_filled(self._call.input, kind, self._call.dim, device, seed=0)]

    def expected(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        return expected_topk(inputs[0], self._call.k, self._call.dim, self._call.largest, self._call.sorted)

    def _proposals(self) -> Iterable[Any]:
        return topk_candidates(self.problem)


class _Pointwise(Subject):
    def __init__(self, call: PointwiseCall, multiprocessors: int) -> None:
        super().__init__(call, multiprocessors)
        self._call, self.elements = call, math.prod(call.result.shape)
        self.ulps = 2 if call.op in ("pow", "atan2") and call.result.dtype.is_floating_point else 0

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


_SUBJECTS: dict[type, Any] = {TopkCall: _Topk, PointwiseCall: _Pointwise}


def subject_of(call: Call, multiprocessors: int) -> Subject:
    return _SUBJECTS[type(call)](call, multiprocessors)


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
