"""The questions that every op answers."""

import abc
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.configs.notation import TensorSpec
from triton_ops.perf.verify import has_same_bits, has_same_values

Results = Sequence[Tensor]  # only the first has a gradient


class Subject(abc.ABC):
    """One call. `ours`, `baseline` and `expected` each take the inputs."""

    family: str  # as `triton-ops bench --op` names it
    elements: int
    results: Sequence[TensorSpec]  # all that the kernels write; `ours` returns the first few
    differentiated: Sequence[int] = ()  # the positions of the inputs that get a gradient
    depends_on_data = False  # in its speed

    @abc.abstractmethod
    def make_inputs(self, kind: str, device: torch.device) -> list[Any]: ...

    @abc.abstractmethod
    def ours(self, *inputs: Any) -> Results: ...

    @abc.abstractmethod
    def baseline(self, *inputs: Any) -> Results:
        """What a user of plain torch would write."""

    @abc.abstractmethod
    def expected(self, *inputs: Any) -> Results:
        """The reference's `results`, which torch can differentiate."""

    def peers(self) -> dict[str, Callable[..., Results]]:
        """Other libraries' versions of it, which have no gradient."""
        return {}

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return has_same_bits(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return has_same_values(result, expected)

    @functools.cached_property
    def compiled(self) -> Callable[..., Results]:
        """The baseline under `torch.compile`."""

        def entry(*inputs: Any) -> Results:
            return self.baseline(*inputs)

        # One code object is compiled only 8 times, so each subject gets a copy.
        own = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
        return torch.compile(own, dynamic=False, fullgraph=True)
