"""Trains models with and without triton-ops, and compares step time, peak memory and the loss curves."""

import argparse
import importlib
import json
from pathlib import Path

import torch
from architectures import ARCHITECTURES
from loop import largest_gap, train
from sae import AUTOENCODERS

from triton_ops.tools.bench.results_file import keep_earlier_results, load_training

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
    try:
        if copy := keep_earlier_results(arguments.output, load_training):
            print(f"The earlier results of {arguments.output} are kept in {copy}")
    except ValueError as error:
        parser.error(str(error))

    versions = {
        name: importlib.import_module(name).__version__ for name in ("triton_ops", "torch", "triton", "transformers")
    }
    gpu = torch.cuda.get_device_name() if device.type == "cuda" else None
    document = {"format_version": 1, "versions": versions, "gpu": gpu, "graph": arguments.graph}
    document |= {"tasks": {}, "out_of_memory": {}}
    for task in arguments.task or USUAL_TASKS:
        manner = (arguments.tiny, arguments.graph, arguments.compiled, arguments.version or ())
        module = (ARCHITECTURES | AUTOENCODERS).get(task) or importlib.import_module(task)
        outcomes = train(module, arguments.steps or getattr(module, "STEPS", 200), device, *manner)
        if not outcomes:
            parser.error(f"{task} has none of the versions that --version names")
        runs = {version: run for version, run in outcomes.items() if run}
        if failed := [version for version in outcomes if version not in runs]:
            document["out_of_memory"][task] = failed
            print(f"{task}, {', '.join(failed)}: out of memory", flush=True)
        for version, run in runs.items():
            costs = f"{run.step_ms:.2f} ms a step" + (f", {run.peak_mb:.0f} MB" if run.peak_mb else "")
            curve = f"loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}"
            if "torch" in runs:
                curve += f", always within {largest_gap(run, runs['torch']):.2%} of torch's"
            print(f"{task}, {version}: {costs}, {curve}", flush=True)
        document["tasks"][task] = {version: vars(run) for version, run in runs.items()}
        arguments.output.write_text(json.dumps(document) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
