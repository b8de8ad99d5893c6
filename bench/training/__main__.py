"""Trains models with and without triton-ops, and compares step time, peak memory and the loss curves."""

import argparse
import importlib
import json
from pathlib import Path

import torch
import triton
from loop import largest_gap, train

import triton_ops

TASKS = ("moe", "sae", "sae_large", "distill", "policy")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python bench/training", description=__doc__)
    parser.add_argument("--task", choices=TASKS, action="append", help="repeatable; all by default")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tiny", action="store_true", help="small models in float32, which need no GPU")
    parser.add_argument(
        "--graph", action="store_true", help="replay each step from a CUDA graph, without the host's work"
    )
    parser.add_argument("--compiled", action="store_true", help="add torch's lines and ours under torch.compile")
    parser.add_argument("--output", type=Path, default=Path("triton-ops-training.json"))
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU; --tiny runs without one")
    if device.type == "cpu" and arguments.graph:
        parser.error("--graph needs a GPU")

    versions = {module.__name__: str(module.__version__) for module in (triton_ops, torch, triton)}
    gpu = torch.cuda.get_device_name() if device.type == "cuda" else None
    document = {"format_version": 1, "versions": versions, "gpu": gpu, "graph": arguments.graph, "tasks": {}}
    for task in arguments.task or TASKS:
        manner = (arguments.tiny, arguments.graph, arguments.compiled)
        runs = train(importlib.import_module(task), arguments.steps, device, *manner)
        for version, run in runs.items():
            costs = f"{run.step_ms:.2f} ms a step" + (f", {run.peak_mb:.0f} MB" if run.peak_mb else "")
            gap = largest_gap(run, runs["torch"])
            curve = f"loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}, always within {gap:.2%} of torch's"
            print(f"{task}, {version}: {costs}, {curve}", flush=True)
        document["tasks"][task] = {version: vars(run) for version, run in runs.items()}
        arguments.output.write_text(json.dumps(document) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
