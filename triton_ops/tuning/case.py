"""What the tools need to know of a call: its flags, inputs for it, its right results, and its baseline."""

import functools
import itertools
import math
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops.core.op import Output, Role
from triton_ops.core.registration import REGISTRY
from triton_ops.core.tensors import TensorSpec, dtype_name
from triton_ops.tuning import data, notation, verify
from triton_ops.tuning.notation import Flag, FlagValues
from triton_ops.tuning.tunable import Tunable


class Subject:
    """`ours`, `baseline` and `expected` take the inputs and give the results, of which the first has a gradient."""

    family: ClassVar[str] = "fused"  # as `triton-ops bench --op` names it
    hard_data: ClassVar[tuple[str, ...]] = ()  # the further kinds of data on which its speed depends

    def outputs(self) -> Sequence[Output]:
        """All that the kernels write. `ours` may return only the first few."""
        raise NotImplementedError

    def kinds_among(self, kinds: Sequence[str]) -> Sequence[str]:
        """Picks the kinds of data that apply, or else the usual one."""
        return [each for each in kinds if each in (data.USUAL_DATA, *self.hard_data)] or [data.USUAL_DATA]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        raise NotImplementedError

    def ours(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        raise NotImplementedError

    def baseline(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        """What a user of plain torch would write."""
        raise NotImplementedError

    def expected(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        """All the `outputs`, in a way that torch can differentiate."""
        raise NotImplementedError

    @property
    def result(self) -> Any:
        return self.outputs()[0]

    @property
    def elements(self) -> int:
        return math.prod(self.result.shape)

    @property
    def differentiated(self) -> Sequence[int]:
        """The positions of the inputs whose gradients are checked."""
        return (0,) if self.result.dtype.is_floating_point else ()

    @property
    def is_rounded(self) -> bool:
        """Whether a sum in another order, or a transcendental function, may change the last bits."""
        return False

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return (verify.is_close if self.is_rounded else verify.has_same_bits)(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return (verify.is_close if self.is_rounded else verify.has_same_values)(result, expected)

    @property
    def compiled(self) -> Callable[..., Sequence[Any]]:
        """The baseline under `torch.compile`."""
        return _compiled_baseline(self)


@functools.cache
def _compiled_baseline(subject: Subject) -> Callable[..., Sequence[Any]]:
    """Equal calls share it, so that the cases of one call on several kinds of data are traced once."""
    return compiled_apart(subject.baseline)


def compiled_apart(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """One code object is compiled only 8 times, so each call of this makes a new one."""

    def entry(*inputs: Any) -> Sequence[Any]:
        return function(*inputs)

    own = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    return torch.compile(own, dynamic=False, fullgraph=True)


class OpCase(Tunable, Subject):
    """An op's call as the tools see it: as a line of flags, with inputs for it and the torch lines that it replaces.

    For the op `Topk`, the subclass `TopkCase(OpCase, Topk)` is in the `cases.py` beside it. `str` gives the line.
    """

    flags: ClassVar[tuple[Flag, ...]]  # those that follow --shape and --dtype

    @classmethod
    def from_flags(cls, name: str, given: FlagValues) -> list[Any]:
        """A call for each combination of repeated flags."""
        tensors = notation.parse_tensors(given)
        if not all(each.shape for each in tensors):
            raise ValueError("--shape 0d leaves nothing to choose")
        combinations = itertools.product(tensors, *(each.parse(given) for each in cls.flags))
        fields = [each.field for each in cls.flags]
        return [cls.from_fields(first, **dict(zip(fields, values, strict=True))) for first, *values in combinations]

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Any:
        """An op with further tensors says here what they are like."""
        return cls(first, **fields)  # type: ignore[call-arg]

    def __getstate__(self) -> dict[str, Any]:
        """Without what has been cached, so that a call can be sent to a sweep's workers."""
        return {each.name: getattr(self, each.name) for each in self.parameters if each.is_described}

    def __str__(self) -> str:
        first, (k, *others) = self.shown, map(self.spelled, self.flags)
        return (
            f"{self.function} --shape {notation.layout_of(first)}{k} --dtype {dtype_name(first.dtype)}{''.join(others)}"
        )

    @property
    def shown(self) -> TensorSpec:
        """What --shape and --dtype describe."""
        return self.specs[0]

    def spelled(self, flag: Flag) -> str:
        value = getattr(self, flag.field)
        if flag.field == "dim":
            rank = len(self.specs[0].shape)
            value = -1 if value % rank == rank - 1 else value % rank
        return flag.spelled(value)

    @property
    def elements(self) -> int:
        return math.prod(self.specs[0].shape)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        first = data.filled(self.specs[0], kind, getattr(self, "dim", -1), device)
        return [first, *self.other_inputs(first)]

    def other_inputs(self, first: torch.Tensor) -> Sequence[Any]:
        """Typical values for the other operands."""
        return [1.0] * (len(self.operand_names) - 1)

    def ours(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        results = self._public_function(**dict(zip(self.operand_names, inputs, strict=True)))
        return (results,) if isinstance(results, torch.Tensor) else results

    @functools.cached_property
    def _public_function(self) -> Callable[..., Any]:
        options = {each.name: getattr(self, each.name) for each in self.option_parameters}
        return functools.partial(getattr(sys.modules[REGISTRY[self.name].__module__], self.name), **options)

    def expected(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        """The reference's results, a few rows at a time, because it may need many times their memory."""
        dim, roles = getattr(self, "dim", -1), [each.role for each in self.operand_parameters]
        cut = {at: x for at, x in enumerate(inputs) if roles[at] in (Role.ROWS, Role.PER_ROW) and x is not None}
        one_a_row = [at for at in cut if roles[at] is Role.PER_ROW]
        cut |= {at: cut[at].expand(inputs[0].movedim(dim, 0).shape[1:]).unsqueeze(dim) for at in one_a_row}

        def of_part(*parts: torch.Tensor) -> Sequence[Any]:
            given = {at: x.squeeze(dim) if at in one_a_row else x for at, x in zip(cut, parts, strict=True)}
            return self.reference(*(given.get(at, x) for at, x in enumerate(inputs)))

        return verify.in_parts(of_part, list(cut.values()), dim)
