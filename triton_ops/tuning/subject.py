"""What sweeps and the benchmark need to know of a call: inputs for it, its right results, and what it replaces."""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops.core.op import Output
from triton_ops.tuning import verify


class Subject:
    """`ours`, `baseline` and `expected` take the inputs and give the results, of which the first has a gradient."""

    family: ClassVar[str] = "fused"  # as `triton-ops bench --op` names it
    depends_on_data: ClassVar[bool] = False  # in its speed

    def outputs(self) -> Sequence[Output]:
        """All that the kernels write. `ours` may return only the first few."""
        raise NotImplementedError

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        raise NotImplementedError

    def ours(self, *inputs: Any) -> Sequence[Any]:
        raise NotImplementedError

    def baseline(self, *inputs: Any) -> Sequence[Any]:
        """What a user of plain torch would write."""
        raise NotImplementedError

    def expected(self, *inputs: Any) -> Sequence[Any]:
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

    @functools.cached_property
    def compiled(self) -> Callable[..., Sequence[Any]]:
        """The baseline under `torch.compile`."""
        return compiled_apart(self.baseline)


def compiled_apart(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """One code object is compiled only 8 times, so each call of this makes a new one."""

    def entry(*inputs: Any) -> Sequence[Any]:
        return function(*inputs)

    own = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    return torch.compile(own, dynamic=False, fullgraph=True)
