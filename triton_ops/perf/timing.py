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
# A capture gives cached memory back to the driver, and kernels that run right after that are up to 15% slower.
_SETTLING_SECONDS = 0.1


def rotating_copies(inputs: Sequence[torch.Tensor]) -> list[Sequence[torch.Tensor]]:
    """`inputs` and enough copies of them that no call finds its data in the cache.

    Copies keep their strides and offsets, and views of one storage stay views of one storage.
    """
    nbytes = sum(tensor.nbytes for tensor in inputs)
    count = clamp(ceil_div(_ROTATION_BYTES, max(nbytes, 1)), 2, 48)
    return [inputs, *(copy.deepcopy(inputs) for _ in range(count - 1))]


def gpu_microseconds(calls: Sequence[Callable[..., object]], copies: Sequence[Sequence[torch.Tensor]]) -> list[float]:
    """For each call, the median over replays of a CUDA graph that runs it on every copy.

    The L2 cache is flushed before each replay. The graphs take turns, so that a disturbance hits all alike.
    """
    flush = torch.zeros(_FLUSH_ELEMENTS, device=copies[0][0].device)
    graphs = [_capture(call, copies) for call in calls]
    torch.cuda.synchronize()
    time.sleep(_SETTLING_SECONDS)
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_REPLAYS):
        for graph, samples in zip(graphs, times, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1000 / len(copies))
    return [statistics.median(samples) for samples in times]


def _capture(call: Callable[..., object], copies: Sequence[Sequence[torch.Tensor]]) -> torch.cuda.CUDAGraph:
    call(*copies[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in copies:
            call(*inputs)
    return graph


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
