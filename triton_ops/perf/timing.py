"""GPU time and wall time of one call."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from triton_ops.runtime.integers import ceil_div, clamp

_ROTATION_BYTES = 200_000_000  # several times an L2 cache
_FLUSH_ELEMENTS = 40_000_000
_REPLAYS = 7


def rotating_copies(inputs: Sequence[torch.Tensor]) -> list[Sequence[torch.Tensor]]:
    """`inputs` and enough copies of them that no call finds its data in the cache.

    Copies keep their strides and offsets, and views of one storage stay views of one storage.
    """
    nbytes = sum(tensor.nbytes for tensor in inputs)
    count = clamp(ceil_div(_ROTATION_BYTES, max(nbytes, 1)), 2, 48)
    return [inputs, *(copy.deepcopy(inputs) for _ in range(count - 1))]


def gpu_microseconds(call: Callable[..., object], copies: Sequence[Sequence[torch.Tensor]]) -> float:
    """The median over replays of a CUDA graph with a call for each copy. The L2 cache is flushed before a replay."""
    flush = torch.zeros(_FLUSH_ELEMENTS, device=copies[0][0].device)
    call(*copies[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in copies:
            call(*inputs)
    times = []
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(copies))
    return statistics.median(times)


def wall_microseconds(calls: Sequence[Callable[[], object]], rounds: int = 15, repeats: int = 500) -> list[float]:
    """The median eager time of each call. The calls take turns, so that a change in the host's speed hits all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, samples in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1e6 / repeats)
    return [statistics.median(samples) for samples in times]
