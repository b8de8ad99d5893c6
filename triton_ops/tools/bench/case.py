"""One thing to measure, whatever the op."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops.tools.bench.peers import PEERS, peers_of
from triton_ops.tools.bench.results import COMPILED, OURS, TORCH
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import OpCase, Subject
from triton_ops.tuning.data import HARD_DATA, USUAL_DATA, make_input

Results = Sequence[Any]
Data = str | Callable[[torch.device], Sequence[Any]]  # a kind of data, or what makes the inputs
BASELINES = (TORCH, COMPILED, *PEERS)

# Calls so small that only the host's work counts, by title and implementation. A title starts with the op.
TinyCalls = dict[str, dict[str, Callable[[], object]]]


@dataclass(frozen=True)
class Case:
    """With a backward pass, the last input is the first result's gradient, and the gradients follow the results.

    It is sent to a worker, so all of it must pickle.
    """

    subject: Subject
    name: str
    parameters: Mapping[str, Any]  # stored with the result, so plain JSON values
    summary: str  # the parameters, for a table
    data: Data = USUAL_DATA
    baselines: Collection[str] = BASELINES  # those that are wanted, of which some may not have this call
    family: str | None = None  # where it is not the subject's

    @property
    def op(self) -> str:
        return self.family or self.subject.family

    @property
    def about(self) -> tuple[str, str, Mapping[str, Any], str]:
        """The first fields of its result."""
        return self.op, self.name, self.parameters, self.summary

    @property
    def is_backward(self) -> bool:
        return bool(self.parameters.get("backward"))

    def both_passes(self) -> list["Case"]:
        """Itself, and itself with the backward pass. That hardly depends on the values, so hard ones go without."""
        return [self] if not self.subject.differentiated or self.data in HARD_DATA else [self, self.with_backward()]

    def with_backward(self) -> "Case":
        return replace(self, parameters={**self.parameters, "backward": True}, summary=f"{self.summary}, with backward")

    def make_inputs(self, device: torch.device) -> list[Any]:
        inputs = self.subject.make_inputs(self.data, device) if isinstance(self.data, str) else [*self.data(device)]
        if self.is_backward:
            shape, _, dtype, *_ = self.subject.result
            inputs.append(make_input(USUAL_DATA, shape, dtype, -1, device, seed=9))
        return inputs

    def implementations(self) -> dict[str, Callable[..., Results]]:
        """Each takes the inputs."""
        subject = self.subject
        baselines = {
            TORCH: subject.baseline,
            COMPILED: lambda *inputs: subject.compiled(*inputs),  # the compiler takes seconds to import
            **peers_of(subject, self.is_backward),
        }
        functions = {OURS: subject.ours} | {name: each for name, each in baselines.items() if name in self.baselines}
        return {
            name: partial(self._with_gradients, each) if self.is_backward else each for name, each in functions.items()
        }

    def is_right(self, ours: Results, inputs: Sequence[Any]) -> bool:
        subject = self.subject
        if not self.is_backward:
            return all(map(subject.is_right, _given(ours), _given(subject.expected(*inputs))))
        count, expected = len(subject.differentiated), self._with_gradients(subject.expected, *inputs)
        return all(map(subject.is_right, ours[:-count], expected)) and all(
            map(subject.is_right_gradient, ours[-count:], expected[-count:])
        )

    def _with_gradients(self, function: Callable[..., Results], *inputs: Any) -> Results:
        *operands, grad = inputs
        for position in self.subject.differentiated:
            operands[position] = operands[position].detach().requires_grad_()
        results, leaves = function(*operands), [operands[position] for position in self.subject.differentiated]
        return *(each.detach() for each in _given(results)), *torch.autograd.grad(results[0], leaves, grad)


def _given(results: Results) -> list[Tensor]:
    return [each for each in results if each is not None]


def cases_of(call: OpCase, kinds: Sequence[str]) -> list[Case]:
    """Makes the cases of a user's own call, with both passes. The kinds of data apply if its speed depends on them."""
    name, _, options = str(call).partition(" ")
    cases = [
        Case(call, name, {"call": str(call), "data": kind}, options + f", {kind}" * (kind != USUAL_DATA), kind)
        for kind in call.kinds_among(kinds)
    ]
    return [each for case in cases for each in case.both_passes()]


def tiny_calls_of(line: str, device: torch.device) -> dict[str, Callable[[], object]]:
    (subject,) = parse_line(line)
    inputs = subject.make_inputs(USUAL_DATA, device)
    return {OURS: partial(subject.ours, *inputs), TORCH: partial(subject.baseline, *inputs)}
