"""The key of a call's line of text, quickly enough for a file of thousands.

Parsing a line in full takes a tenth of a millisecond. But most lines of a large file differ only in their sizes, and
then their families and details agree too. So one line of each pattern is parsed, and the others need only their sizes.

A space's `outline` takes a line's shape, its k and its other words. It gives the key's sizes, and as the family
all else in them that can change the real one. It gives None for a line that must be parsed in full.
"""

import functools
import math
import re
from collections.abc import Hashable
from typing import Any

from triton_ops.core.device import UNNAMED_GPU
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.tuning.calls import calls_of, space_of
from triton_ops.tuning.notation import quoted, split_line
from triton_ops.tuning.space import Key

_SIZE = "[1-9][0-9]{0,11}"
_FLAG = " --[a-z-]+(?: [a-z0-9]+(?:=[a-z0-9:]+)?)?"
_AS_WRITTEN = re.compile(rf"(\w+) --shape ({_SIZE}(?:x{_SIZE})*)(?: --k ({_SIZE}))?((?:{_FLAG})*)")


class KeyReader:
    def __init__(self, op: str) -> None:
        self._op, self._space = op, space_of(op)
        self._by_pattern: dict[Hashable, Key] = {}

    def __call__(self, line: str) -> Key:
        """Raises a ValueError for most bad lines. Only `problem_of` finds them all."""
        if match := _AS_WRITTEN.fullmatch(line):
            name, sizes, k, words = match.groups()
            shape = tuple(map(int, sizes.split("x")))
            if outline := self._space.outline(shape, int(k or 0), words):
                alignments = tuple([size > 1 and math.gcd(size, VECTOR_BYTES) for size in shape])
                pattern = (name, alignments, k is None, outline.family)
                if not (alike := self._by_pattern.get(pattern)):
                    alike = self._by_pattern[pattern] = self._in_full(line)
                return Key(alike.family, outline.sizes, alike.detail)
        return self._in_full(line)

    def _in_full(self, line: str) -> Key:
        return self._space.key_of(problem_of(line, self._op))


@functools.cache
def problem_of(line: str, op: str) -> Any:
    calls = calls_of(*split_line(line), with_plans=False)
    if len(calls) != 1 or calls[0].function != op:
        raise ValueError(f"{quoted(line)} is not one call of {op}")
    return calls[0].problem(UNNAMED_GPU)
