"""A user's function under `fuse`. Its traces are reused for as long as that is sure to give eager's result."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from triton_ops.ops.fuse.survey import Survey
from triton_ops.ops.fuse.traced import TooManyTraces, Traced, is_part_of_another

MAX_OPERATIONS = 256
MAX_TRACES = 16  # for the values that it reads from outside, and for the ways that its numbers send it


class FusedFunction:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._traced = Traced(function, name, MAX_OPERATIONS, MAX_TRACES)
        self._survey: Survey | None = None  # made on the first call, when the function's globals exist
        self._digests: set[str] = set()
        self._obstacle: str | None = None  # to reusing a trace, from now on
        self._has_warned = False

    def survey(self) -> Survey:
        last = self._survey
        if last and last.is_current():
            return last
        survey = self._survey = Survey(self._function)
        if not self._obstacle:
            self._digests.add(survey.digest)
            if last and len(self._digests) > MAX_TRACES:
                self._obstacle = f"reads {', '.join(survey.differences(last))}, which keeps changing"
            self._obstacle = survey.obstacle or self._obstacle
        return survey

    def call(self, arguments: Sequence[Any], keywords: tuple[str, ...] = ()) -> Any:
        digest = None if self._obstacle else self.survey().digest
        if not self._obstacle:
            try:
                return self._traced.call(arguments, keywords, digest)
            except TooManyTraces as steering:
                self._obstacle = f"goes another way for each value of {', '.join(steering.args)}"
        results = self._traced.call_afresh(arguments, keywords)
        if not self._has_warned and not is_part_of_another(arguments):
            self._has_warned = True
            warnings.warn(
                f"fuse: {self._name} is traced again on every call, because it {self._obstacle}. The results are "
                "right, but a call takes the host longer. Work out what changes beforehand, and pass it as an argument",
                stacklevel=3,
            )
        return results
