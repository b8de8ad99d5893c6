"""Trains models with and without triton-ops, and compares step time, peak memory and the loss curves."""

import argparse
import importlib
from pathlib import Path

import torch
from architectures import ARCHITECTURES
from loop import largest_gap, train
from sae import AUTOENCODERS

from triton_ops.tools.bench.peers import imported_versions
from triton_ops.tools.bench.results import Training
from triton_ops.tools.bench.results_file import check_writable, keep_earlier_results, load_training, save_training
from triton_ops.tools.bench.resuming import identity_of, interrupted

USUAL_TASKS = (*ARCHITECTURES, "moe", *AUTOENCODERS)
HEAD_TASKS = ("distill", "policy")  # they check the head's ops in a loop, and their times say little of a real model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python bench/training", description=__doc__)
    parser.add_argument(
        "--task", choices=USUAL_TASKS + HEAD_TASKS, action="append", help="repeatable; all but the last two by default"
    )
    parser.add_argument("--steps", type=int, help="200 by default, and 6 to 40 for the real architectures")
    parser.add_argument("--version", action="append", help="only this one, such as 'triton_ops'; repeatable")
    parser.add_argument("--tiny", action="store_true", help="small models in float32, which need no GPU")
    parser.add_argument(
        "--graph", action="store_true", help="replay each step from a CUDA graph, without the host's work"
    )
    parser.add_argument("--compiled", action="store_true", help="add torch's lines and ours under torch.compile")
    parser.add_argument("--output", type=Path, default=Path("triton-ops-training.json"))
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU; --tiny runs without one")
    if device.type == "cpu" and arguments.graph:
        parser.error("--graph needs a GPU")

    tasks = list(dict.fromkeys(arguments.task or USUAL_TASKS))
    try:
        check_writable(arguments.output)
        training = _begun(tasks, arguments, device)
    except ValueError as error:
        parser.error(str(error))
    for task in tasks[len(training.tasks) :]:
        manner = (arguments.tiny, arguments.graph, arguments.compiled, arguments.version or ())
        module = (ARCHITECTURES | AUTOENCODERS).get(task) or importlib.import_module(task)
        outcomes = train(module, arguments.steps or getattr(module, "STEPS", 200), device, *manner)
        if not outcomes:
            parser.error(f"{task} has none of the versions that --version names")
        training.tasks[task] = {version: run for version, run in outcomes.items() if run}
        if failed := [version for version, run in outcomes.items() if not run]:
            training.out_of_memory[task] = failed
        training.versions |= imported_versions()
        if task == tasks[-1]:
            training.unfinished = None
        _print_task(training, task)
        save_training(training, arguments.output)


def _begun(tasks: list[str], arguments: argparse.Namespace, device: torch.device) -> Training:
    """Returns the results so far, which are none unless the same command was interrupted."""
    versions = {
        name: importlib.import_module(name).__version__ for name in ("triton_ops", "torch", "triton", "transformers")
    }
    training = Training(torch.cuda.get_device_name() if device.type == "cuda" else None, versions, {}, arguments.graph)
    scripts = [each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py"))]
    training.unfinished = identity_of(training, vars(arguments) | {"output": None}, scripts)
    if earlier := interrupted(arguments.output, training, load_training):
        print(f"Resuming after {len(earlier.tasks)} of {len(tasks)} tasks. To start again, delete {arguments.output}")
        return earlier
    if copy := keep_earlier_results(arguments.output, load_training):
        print(f"The earlier results of {arguments.output} are kept in {copy}")
    return training


def _print_task(training: Training, task: str) -> None:
    if failed := training.out_of_memory.get(task):
        print(f"{task}, {', '.join(failed)}: out of memory", flush=True)
    runs = training.tasks[task]
    for version, run in runs.items():
        costs = f"{run.step_ms:.2f} ms a step" + (f", {run.peak_mb:.0f} MB" if run.peak_mb else "")
        curve = f"loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}"
        if "torch" in runs:
            curve += f", always within {largest_gap(run, runs['torch']):.2%} of torch's"
        print(f"{task}, {version}: {costs}, {curve}", flush=True)


if __name__ == "__main__":
    main()
