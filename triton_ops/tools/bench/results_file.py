"""The results files of a benchmark run, and of the training loops."""

import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from triton_ops.tools.bench.results import Result, Run, Training, TrainingRun
from triton_ops.tuning.store import draft_of

FORMAT_VERSION = 1
_START = b'{\n"format_version": 1,\n"gpu": '  # as `save_run` writes it
_MAX_BYTES = 100_000_000
_Results = TypeVar("_Results")


def save_run(run: Run, path: Path) -> None:
    """A case to a line. This runs after each of a thousand cases, and `json` is many times slower when it indents."""
    fields: dict[str, Any] = {"format_version": FORMAT_VERSION, **vars(run)}
    cases = ",\n".join(json.dumps(vars(result)) for result in fields.pop("results"))
    lines = "".join(f'"{name}": {json.dumps(value)},\n' for name, value in fields.items())
    _write(f'{{\n{lines}"results": [\n{cases}\n]\n}}\n', path)


def save_training(training: Training, path: Path) -> None:
    _write(json.dumps({"format_version": FORMAT_VERSION, **vars(training)}, default=vars) + "\n", path)


def _write(text: str, path: Path) -> None:
    # A draft replaces the file in one step, so that a kill loses nothing. A device such as /dev/null must stay.
    draft = draft_of(path) if path.is_file() and os.access(path.resolve().parent, os.W_OK) else path
    draft.write_text(text, encoding="utf-8")
    if draft != path:
        draft.replace(path.resolve())


def check_writable(path: Path) -> None:
    try:
        path.open("a").close()
    except OSError as error:
        raise ValueError(f"--output: cannot write {path}: {error.strerror}") from None


def keep_earlier_results(path: Path, load: Callable[[Path], object]) -> Path | None:
    """Before new results go to `path`, this copies those that are there to a numbered file, which it returns.

    A file that `load` does not take for results is someone else's, and raises a ValueError.
    """
    if not (path.is_file() and path.stat().st_size):
        return None
    try:
        with path.open("rb") as file:
            if file.read(len(_START)) != _START:  # a file of ours may have been cut short
                load(path)
    except OSError as error:
        raise ValueError(f"--output {path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"--output would replace another file: {error}. Name a new file, or delete this one") from None
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    copy = next(itertools.filterfalse(os.path.lexists, numbered))
    try:
        return Path(shutil.copy2(path, copy))
    except OSError as error:
        raise ValueError(
            f"--output {path} has earlier results, which cannot be kept in {copy}: {error.strerror}"
        ) from None


def load_run(path: Path) -> Run:
    return _load(path, _decode_run, "triton-ops bench")


def load_training(path: Path) -> Training:
    return _load(path, _decode_training, "python bench/training")


def _load(path: Path, decode: Callable[[Any], _Results], command: str) -> _Results:
    """Raises a ValueError that names the file."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it has more than {_MAX_BYTES // 10**6} MB")
        _check_version(document := json.loads(path.read_bytes()))
        return decode(document)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be used as results of `{command}`: {error}") from None


_Kind = tuple[str, Callable[[Any], bool]]  # what a field must be, in words and as a test


def _by_name(kind: _Kind) -> _Kind:
    return f"{kind[0]} for each name", lambda value: isinstance(value, dict) and all(map(kind[1], value.values()))


def _is_plan(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), str) for name in ("call", "config", "origin"))


def _are_losses(value: Any) -> bool:
    """Those of a run that diverged are NaN."""
    return (
        isinstance(value, list)
        and value != []
        and all(type(x) is float or (type(x) is int and abs(x) < 2**63) for x in value)
    )


_TEXT: _Kind = ("a string", lambda value: isinstance(value, str))
_AMOUNT: _Kind = ("a number from 0 up", lambda value: type(value) in (int, float) and 0 <= value < 2**63)
_TIME: _Kind = ("a positive number", lambda value: _AMOUNT[1](value) and value > 1e-9)
_TIME_OR_NULL: _Kind = ("a positive number or null", lambda value: value is None or _TIME[1](value))
_RUN_FIELDS: dict[str, _Kind] = {
    "copy_tb_per_s": _TIME_OR_NULL,
    "results": ("a list of cases", lambda value: isinstance(value, list)),
    **dict.fromkeys(("gpu", "unfinished"), ("a string or null", lambda value: value is None or isinstance(value, str))),
    "versions": _by_name(_TEXT),
    "wall_us": _by_name(_by_name(_TIME)),
}
_RESULT_FIELDS: dict[str, _Kind] = {
    **dict.fromkeys(("op", "name", "summary", "status", "error"), _TEXT),
    "parameters": ("an object", lambda value: isinstance(value, dict)),
    "nbytes": _AMOUNT,
    "gpu_us": _by_name(_TIME),
    "noise_us": _by_name(_AMOUNT),
    "peak_bytes": _by_name(_AMOUNT),
    "wall_us": _by_name(_TIME),
    "default_us": _TIME_OR_NULL,
    "baseline_errors": _by_name(_TEXT),
    "plans": ("a list of plans", lambda value: isinstance(value, list) and all(map(_is_plan, value))),
}
_TRAINING_FIELDS: dict[str, _Kind] = {
    "tasks": _by_name(("an object", lambda value: isinstance(value, dict))),
    **{name: _RUN_FIELDS[name] for name in ("gpu", "versions", "unfinished")},
    "graph": ("true or false", lambda value: isinstance(value, bool)),
    "out_of_memory": _by_name(
        ("a list of versions", lambda value: isinstance(value, list) and all(map(_TEXT[1], value)))
    ),
}
_LOOP_FIELDS: dict[str, _Kind] = {
    "losses": ("a list of numbers", _are_losses),
    "step_ms": _TIME,
    "peak_mb": _TIME_OR_NULL,
}
# Earlier releases wrote format 1 without these.
_OPTIONAL = {"peak_bytes", "noise_us", "error", "wall_us", "default_us", "plans", "baseline_errors"}
_OPTIONAL |= {"copy_tb_per_s", "unfinished", "graph", "out_of_memory"}


def _check_version(document: Any) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int:
        raise ValueError("it has no whole number as its format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format {version}, and this triton-ops reads {FORMAT_VERSION}")


def _decode_run(document: Any) -> Run:
    fields = _checked(document, _RUN_FIELDS, "it")
    cases = enumerate(fields.pop("results"), 1)
    return Run(results=[Result(**_checked(each, _RESULT_FIELDS, f"case {at}")) for at, each in cases], **fields)


def _decode_training(document: Any) -> Training:
    fields = _checked(document, _TRAINING_FIELDS, "it")
    tasks = {
        task: {name: TrainingRun(**_checked(run, _LOOP_FIELDS, f"{name!r} of {task!r}")) for name, run in runs.items()}
        for task, runs in fields.pop("tasks").items()
    }
    return Training(tasks=tasks, **fields)


def _checked(fields: Any, kinds: dict[str, _Kind], owner: str) -> dict[str, Any]:
    """Checks the fields, and drops those that a later release may have added."""
    if not isinstance(fields, dict):
        raise ValueError(f"{owner} is not a JSON object")
    for name, (description, holds) in kinds.items():
        if name not in fields and name not in _OPTIONAL:
            raise ValueError(f"{owner} has no {name}")
        if name in fields and not holds(fields[name]):
            raise ValueError(f"{owner} has {json.dumps(fields[name])[:60]} as its {name}, which must be {description}")
    return {name: fields[name] for name in kinds if name in fields}
