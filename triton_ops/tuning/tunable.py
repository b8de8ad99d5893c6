"""The part of an op's description that puts it in `tune`, `explain`, `bench` and `record_shapes`."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from triton_ops.core.device import Gpu
from triton_ops.core.op import Op, Role
from triton_ops.core.plan import Plan
from triton_ops.core.tensors import TensorSpec, dtype_name
from triton_ops.tuning import data, notation, overrides, verify
from triton_ops.tuning.lookup import by_heuristic, choose
from triton_ops.tuning.notation import Flags, Word
from triton_ops.tuning.space import Space
from triton_ops.tuning.subject import Subject


class Tunable(Op, Subject):
    """An op with a public function of its name, in its own module. `str` gives a call's line of text."""

    space: ClassVar[Space]
    words: ClassVar[tuple[Word, ...]]  # those that follow --shape and --dtype

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        """For each name that a line may start with, the public function."""
        return {cls.name: cls.name}

    @classmethod
    def from_flags(cls, name: str, flags: Flags) -> list[Any]:
        """A call for each combination of repeated flags."""
        tensors = notation.parse_tensors(flags)
        if not all(each.shape for each in tensors):
            raise ValueError("--shape 0d leaves nothing to choose")
        combinations = itertools.product(tensors, *(each.parse(flags) for each in cls.words))
        fields = [each.field for each in cls.words]
        return [cls.from_words(first, **dict(zip(fields, values, strict=True))) for first, *values in combinations]

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> Any:
        """An op with further tensors says here what they are like."""
        return cls(first, **fields)  # type: ignore[call-arg]

    def __getstate__(self) -> dict[str, Any]:
        """Without what has been cached, so that a call can be sent to a sweep's workers."""
        return {each.name: getattr(self, each.name) for each in self.parameters if each.is_described}

    def __str__(self) -> str:
        first, (k, *others) = self.shown, map(self.spelled, self.words)
        return (
            f"{self.function} --shape {notation.layout_of(first)}{k} --dtype {dtype_name(first.dtype)}{''.join(others)}"
        )

    @property
    def shown(self) -> TensorSpec:
        """What --shape and --dtype describe."""
        return self.specs[0]

    def spelled(self, word: Word) -> str:
        value = getattr(self, word.field)
        if word.field == "dim":
            rank = len(self.specs[0].shape)
            value = -1 if value % rank == rank - 1 else value % rank
        return word.spelled(value)

    def takes_config(self) -> bool:
        return True

    def announce(self) -> None:
        for listener in overrides.listeners if self.takes_config() else ():
            listener(self)

    def with_plan(self, gpu: Gpu, build: Callable[[Plan], Any]) -> Any:
        return choose(self, gpu, build)[0] if self.takes_config() else by_heuristic(self, self.problem(gpu), build)

    @property
    def elements(self) -> int:
        return math.prod(self.specs[0].shape)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        first = data.filled(self.specs[0], kind, getattr(self, "dim", -1), device)
        return [first, *self.other_inputs(first)]

    def other_inputs(self, first: torch.Tensor) -> Sequence[Any]:
        """Typical values for the other operands."""
        return [1.0] * (len(self.operand_names) - 1)

    def ours(self, *inputs: Any) -> Sequence[Any]:
        results = self._public_function(**dict(zip(self.operand_names, inputs, strict=True)))
        return (results,) if isinstance(results, torch.Tensor) else results

    @functools.cached_property
    def _public_function(self) -> Callable[..., Any]:
        options = {each.name: getattr(self, each.name) for each in self.option_parameters}
        return functools.partial(getattr(sys.modules[type(self).__module__], self.name), **options)

    def expected(self, *inputs: Any) -> Sequence[Any]:
        """The reference's results, a few rows at a time, because it may need many times their memory."""
        dim, roles = getattr(self, "dim", -1), [each.role for each in self.operand_parameters]
        cut = {at: x for at, x in enumerate(inputs) if roles[at] in (Role.ROWS, Role.PER_ROW) and x is not None}
        one_a_row = [at for at in cut if roles[at] is Role.PER_ROW]
        cut |= {at: cut[at].expand(inputs[0].movedim(dim, 0).shape[1:]).unsqueeze(dim) for at in one_a_row}

        def of_part(*parts: torch.Tensor) -> Sequence[Any]:
            given = {at: x.squeeze(dim) if at in one_a_row else x for at, x in zip(cut, parts, strict=True)}
            return self.reference(*(given.get(at, x) for at, x in enumerate(inputs)))

        return verify.in_parts(of_part, list(cut.values()), dim)
