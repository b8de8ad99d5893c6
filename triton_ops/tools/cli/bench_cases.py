"""From the options of `triton-ops bench` to its cases. Bad options raise ValueError."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from triton_ops.core.checks import check_tensor
from triton_ops.core.gpu import INTERPRETED
from triton_ops.core.tensors import spec_of
from triton_ops.ops.topk.topk import winners_shape
from triton_ops.tools.bench.case import BASELINES, Case, TinyCalls, cases_of, tiny_calls_of
from triton_ops.tools.bench.peers import PEERS, is_installed
from triton_ops.tools.bench.workloads import chains, elementwise, lines, topk
from triton_ops.tools.cli.calls import check_interpretable, chosen_calls
from triton_ops.tuning.data import CHOICE_KINDS, DATA_KINDS, HARD_DATA, IGNORED_LABELS, USUAL_DATA
from triton_ops.tuning.notation import DIM, FlagValues, K, check_flags, quoted


def load_tensor(path: Path, device: torch.device) -> torch.Tensor:
    try:
        saved = torch.load(path, map_location=device, weights_only=True)
    except torch.OutOfMemoryError:
        raise _refusal(path, "does not fit in the GPU's memory") from None
    except Exception as error:  # torch raises a dozen kinds for a file that is not its own
        cause = "is damaged, holds objects other than tensors, or was not written by torch.save"
        raise _refusal(path, f"{cause} ({type(error).__name__})") from None
    if not isinstance(saved, torch.Tensor):
        raise _refusal(path, f"holds a {type(saved).__name__}, not one tensor")
    if saved.is_meta:
        raise _refusal(path, "holds a meta tensor, which has a shape but no values")
    if saved.is_nested:
        raise _refusal(path, "holds a nested tensor, not a dense one")
    if saved.numel() == 0 or saved.ndim == 0:
        raise _refusal(path, f"holds a tensor of shape {list(saved.shape)}, which has nothing to choose from")
    return saved.detach()


def _refusal(path: Path, cause: str) -> ValueError:
    return ValueError(f"--input {path} {cause}. Save the input with torch.save(tensor, FILE).")


FAMILIES = ("topk", *lines.WORKLOADS, "elementwise", "fuse")

# What the interpreter gets through in about a minute.
_MAX_INTERPRETED_ROWS = 128
_MAX_INTERPRETED_ELEMENTS = 2**20


def built_in_cases(
    suites: Sequence[str], ops: Sequence[str], names: Sequence[str], data: Sequence[str], quick: bool, backward: bool
) -> list[Case]:
    if INTERPRETED and not quick:
        raise ValueError("there is no GPU to time on; --quick checks the kernels without one")
    few, timed = quick and not names, not INTERPRETED
    kinds = [each for each in _kinds(data) if each in DATA_KINDS] or [USUAL_DATA]  # attention's workloads have theirs
    wanted_ops = _chosen("--op", ops or ["all"], FAMILIES)
    by_suite = {
        "workloads": [
            *_passes(topk.cases(few, timed, kinds), backward),
            *lines.threshold_cases(few, timed, kinds, backward),
            *lines.training_cases(few, timed, backward),
            *_passes(elementwise.cases(few, timed), backward),
            *chains.cases(few, timed, backward),
        ],
        "hard-data": [*topk.cases(few, timed, HARD_DATA), *lines.threshold_cases(few, timed, HARD_DATA)],
        "grid": [*topk.grid_cases(quick, timed, kinds), *lines.grid_cases(quick, timed, kinds)],
    }
    wanted_suites = _chosen("--suite", suites or ["workloads"], list(by_suite))
    listed = [case for name in wanted_suites for case in by_suite[name] if case.op in wanted_ops]
    cases = list({(case.name, case.summary): case for case in listed}.values())  # --data can repeat the hard data
    if not cases:
        raise ValueError("--op leaves no case: these suites have only topk and thresholds")
    wanted = _chosen("--workload", names or ["all"], list(dict.fromkeys(case.name for case in cases)))
    return [case for case in cases if case.name in wanted]


def tiny_calls(family: str, device: torch.device) -> TinyCalls:
    if family in lines.TINY_LINES:
        return {family: tiny_calls_of(lines.TINY_LINES[family], device)}
    return {"topk": topk, "elementwise": elementwise, "fuse": chains}[family].tiny_calls(device)


def own_cases(
    op: str | None, flags: FlagValues, lists: Sequence[Path], data: Sequence[str], device: torch.device
) -> list[Case]:
    calls = {str(call): call for call in chosen_calls(op, flags, lists)}.values()
    check_interpretable(list(calls), device)
    return [case for call in calls for case in cases_of(call, _kinds(data))]


def saved_cases(path: Path, flags: FlagValues, backward: bool) -> list[Case]:
    """Makes the cases for a saved tensor. Of a flag that is repeated, the last counts."""
    check_flags("--input", flags, (), ("k", "dim", "smallest", "unsorted"))
    k, dim = K.parse(flags)[-1] or 1, DIM.parse(flags)[-1]
    tensor, largest, sorted = load_tensor(path, torch.device("cpu")), "smallest" not in flags, "unsorted" not in flags
    try:
        check_tensor("topk", "input", tensor)
        winners_shape("topk", "input", spec_of(tensor), k, dim)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{path}: {error}") from None
    n = tensor.shape[dim]
    if INTERPRETED and (tensor.numel() > _MAX_INTERPRETED_ELEMENTS or tensor.numel() // n > _MAX_INTERPRETED_ROWS):
        limit = f"{_MAX_INTERPRETED_ROWS} rows and {_MAX_INTERPRETED_ELEMENTS} elements"
        raise ValueError(f"with no GPU the limit is {limit}, and {path} has shape {list(tensor.shape)}")
    k = k if "k" in flags else min(50, n)
    workload = topk.Workload(path.name, tuple(tensor.shape), k, tensor.dtype, sorted, dim, largest)
    return _passes(workload.cases([partial(_saved_inputs, path)]), backward)


def _saved_inputs(path: Path, device: torch.device) -> Sequence[torch.Tensor | None]:
    return load_tensor(path, device), None, None


def with_baselines(cases: Sequence[Case], typed: Sequence[str]) -> list[Case]:
    wanted = _chosen("--baseline", typed or ["all"], BASELINES)
    missing = [name for name in PEERS if name in wanted and not is_installed(name)]
    if missing and wanted is not BASELINES:  # "all" means those that are installed
        raise ValueError(f"--baseline {missing[0]} is not installed")
    return [replace(case, baselines={*case.baselines} & {*wanted}) for case in cases]


def _passes(cases: list[Case], backward: bool) -> list[Case]:
    return [each for case in cases for each in case.both_passes()] if backward else cases


def _kinds(data: Sequence[str]) -> Sequence[str]:
    return _chosen("--data", data or [USUAL_DATA], (*DATA_KINDS, *CHOICE_KINDS, IGNORED_LABELS))


def _chosen(option: str, typed: Sequence[str], known: Sequence[str]) -> Sequence[str]:
    names = [name.strip().lower() for name in typed]
    for name in names:
        if name not in (*known, "all"):
            raise ValueError(f"{option} {quoted(name)} is not one of {', '.join(known)}, or all")
    return known if "all" in names else list(dict.fromkeys(names))
