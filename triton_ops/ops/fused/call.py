"""What a training op says about itself. Running it, tracing it and tuning it all read this."""

import abc
import struct
from typing import Any, ClassVar, NamedTuple

from triton_ops.configs.notation import TensorSpec
from triton_ops.runtime.plan import Plan

_pack_float, _unpack_int = struct.Struct("f").pack, struct.Struct("i").unpack


class FusedCall(abc.ABC):
    """A frozen dataclass of what a plan depends on: the tensors, each a `TensorSpec` or None, then the options.

    The registered op takes the tensors, then its `numbers`, then the options. A plan's operands are the tensors, the
    numbers, and then the results.
    """

    op: ClassVar[str]
    tensors: ClassVar[int]
    numbers: ClassVar[int] = 0  # they reach the kernels as arguments, so any values share one plan

    @abc.abstractmethod
    def results(self) -> list[TensorSpec]:
        """Checks the arguments too. Sizes may be symbolic."""

    @abc.abstractmethod
    def reference(self, *operands: Any) -> Any:
        """The results in plain torch."""

    def core(self, multiprocessors: int) -> Any:
        """The problem that a config must suit. A call that takes no config needs to know only the GPU's size."""
        return multiprocessors

    @abc.abstractmethod
    def plan(self, core: Any, config: Any) -> Plan:
        """By `config`, or with None by the heuristic."""

    def is_vacuous(self) -> bool:
        """Whether there is nothing to compute, so that the results are empty or all zeros."""
        return any(0 in each.shape for each in vars(self).values() if isinstance(each, TensorSpec))

    def is_tunable(self) -> bool:
        """Whether this call can take a config, if its op has any."""
        return True

    def problem(self, multiprocessors: int) -> "Problem":
        return Problem(self, self.core(multiprocessors))


class Problem(NamedTuple):
    call: FusedCall
    core: Any


def float32_bits(value: float) -> int:
    return _unpack_int(_pack_float(value))[0]
