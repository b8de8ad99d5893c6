"""Lets a benchmark, or the training loops, go on from where an interrupted run stopped."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from triton_ops.core.compat import source_digest
from triton_ops.tools.bench.results import Run, Training
from triton_ops.tuning.folders import stored_files

_Results = TypeVar("_Results", Run, Training)


def identity_of(results: Run | Training, *work: object) -> str:
    """Sums up what two parts of one run must share: the `work`, the code, the configs and the GPU."""
    # By their content, so that a run can go on in a fresh clone after its machine was lost.
    readable = [each for each in stored_files() if each.is_file() and os.access(each, os.R_OK)]
    configs = [(each.parts[-2:], each.read_bytes()) for each in readable]
    return hashlib.sha256(repr((results.gpu, results.versions, source_digest(), configs, *work)).encode()).hexdigest()


def interrupted(output: Path, fresh: _Results, load: Callable[[Path], _Results]) -> _Results | None:
    """Returns what `output` holds, if that is an earlier part of the `fresh` run."""
    with contextlib.suppress(ValueError):
        if output.is_file() and (earlier := load(output)).unfinished == fresh.unfinished:
            return earlier
    return None
