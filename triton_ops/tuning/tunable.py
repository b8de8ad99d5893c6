"""The part of an op's description that lets it take a config from the store."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Op
from triton_ops.core.plan import Plan
from triton_ops.tuning import overrides
from triton_ops.tuning.calls import case_of
from triton_ops.tuning.lookup import by_heuristic, choose
from triton_ops.tuning.space import Space


class Tunable(Op):
    """An op whose calls take a config. Its flags and inputs are those of its `OpCase`."""

    space: ClassVar[Space]

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        """Maps each name that a line may start with to its public function."""
        return {cls.name: cls.name}

    def takes_config(self) -> bool:
        return True

    def announce(self) -> None:
        for listener in overrides.listeners if self.takes_config() else ():
            listener(case_of(self))

    def with_plan(self, gpu: Gpu, build: Callable[[Plan], Any]) -> Any:
        return choose(self, gpu, build)[0] if self.takes_config() else by_heuristic(self, self.problem(gpu), build)
