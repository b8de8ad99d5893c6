"""One training run, with its losses, step time and peak memory."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import triton_ops

# Plain torch; the same code under `triton_ops.enable()`; and that with a few lines changed to the training ops.
VERSIONS = ("torch", "enabled", "triton_ops")


class Task(NamedTuple):
    model: torch.nn.Module
    next_batch: Callable[[], Tensor]
    loss_of: Callable[[Tensor], Tensor]
    learning_rate: float


class Run(NamedTuple):
    losses: list[float]
    step_ms: float  # the median after the first tenth of the steps, without making the batch
    peak_mb: float | None


def train(build: Callable[..., Task], version: str, steps: int, device: torch.device, tiny: bool = False) -> Run:
    """Every version starts from the same weights and sees the same batches."""
    on_gpu, losses, seconds = device.type == "cuda", [], []
    torch.manual_seed(0)
    with device:
        task = build(uses_ops=version == "triton_ops", tiny=tiny)
    rate = task.learning_rate * (20 if tiny else 1)  # so that a wrong gradient would show within a few steps
    optimizer = torch.optim.AdamW(task.model.parameters(), rate, fused=on_gpu)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=steps // 10)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with contextlib.nullcontext() if version == "torch" else triton_ops.enable():
        for _ in range(steps):
            batch = task.next_batch()
            if on_gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            with torch.autocast(device.type, torch.bfloat16, enabled=not tiny):
                loss = task.loss_of(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())  # which waits for the GPU
            seconds.append(time.perf_counter() - start)
            warm_up.step()
    peak = torch.cuda.max_memory_allocated() / 1e6 if on_gpu else None
    return Run(losses, statistics.median(seconds[steps // 10 :]) * 1000, peak)


def largest_gap(run: Run, baseline: Run) -> float:
    """Between the losses of any one step, relative to the baseline's."""
    return max(abs(ours / theirs - 1) for ours, theirs in zip(run.losses, baseline.losses, strict=True))
