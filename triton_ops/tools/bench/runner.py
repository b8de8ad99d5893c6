"""Runs the steps of a benchmark where a hang or a crash costs only that step."""

from collections.abc import Callable
from typing import Any

from triton_ops.tools.bench.peers import BUILD_SECONDS
from triton_ops.tuning.sweeps.worker import Failure, Worker

_SECONDS_TO_EXIT = 2  # a killed worker would leave the compiler's semaphore behind, and Python would warn of it


class StepError(Exception):
    """The message starts with the kind of error."""


class Runner:
    """Runs steps in a worker, which is replaced after any error. With a `timeout` of 0 there is none, and no limit."""

    def __init__(self, timeout: float = 0) -> None:
        self._timeout, self._worker, self._unbuilt = timeout, Worker() if timeout else None, dict(BUILD_SECONDS)

    def run(self, step: Callable[..., Any], *arguments: Any, baseline: str = "") -> Any:
        """A `baseline` that builds its code at its first call gets the time for that."""
        if self._worker is None:
            value, error = _attempt(step, *arguments)
        else:
            try:
                timeout = max(self._timeout, self._unbuilt.pop(baseline, 0))
                value, error = self._worker.call(timeout, _attempt, step, *arguments)
            except Failure as failure:
                value, error = None, f"ProcessError: it {failure}"
            if error:
                self._worker.stop(_SECONDS_TO_EXIT)
        if error:
            raise StepError(error)
        return value

    def close(self) -> None:
        if self._worker:
            self._worker.stop(_SECONDS_TO_EXIT)


def _attempt(step: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    try:
        return step(*arguments), ""
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return None, f"{type(error).__name__}: {first_line}"
