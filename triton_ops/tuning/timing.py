"""GPU time and wall time of one call."""

import copy
import statistics
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.core.compat import spin_gpu
from triton_ops.core.integers import ceil_div, clamp

_ROTATION_BYTES = 200_000_000  # several times an L2 cache
_FLUSH_ELEMENTS = 40_000_000
_REPLAYS = 7
_REPLAYS_IF_LONG, _LONG_REPLAY_US = 3, 200_000  # some baselines take a second a call, and hardly vary
_CYCLES_TO_ENQUEUE = 400_000  # about 0.2 ms, for one replay
# Kernels that run right after cached memory has gone back to the driver are up to 15% slower.
_SETTLING_SECONDS = 0.1
LEAST_NOISE = 0.01  # replays of one graph agree more closely than separate runs do


class Timing(NamedTuple):
    us: float
    noise_us: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        """The median, and the median distance from it."""
        median = statistics.median(samples)
        return cls(median, max(statistics.median(abs(each - median) for each in samples), LEAST_NOISE * median))

    def beats(self, other: "Timing") -> bool:
        return self.us + self.noise_us < other.us - other.noise_us


def rotating_copies(inputs: Sequence[Any]) -> list[Sequence[Any]]:
    """`inputs` and enough copies of them that no call finds its data in the cache.

    Copies keep their strides and offsets, and views of one storage stay views of one storage.
    """
    nbytes = sum(each.nbytes for each in inputs if isinstance(each, torch.Tensor))
    count = clamp(ceil_div(_ROTATION_BYTES, max(nbytes, 1)), 2, 48)
    return [inputs, *(copy.deepcopy(inputs) for _ in range(count - 1))]


def gpu_microseconds(calls: Sequence[Callable[..., object]], copies: Sequence[Sequence[torch.Tensor]]) -> list[float]:
    return [each.us for each in gpu_timings(calls, copies)]


class Eager(NamedTuple):
    """Wraps a call that waits for the GPU. No graph can hold it, so it is run anew each time, with its waits."""

    call: Callable[..., object]

    def __call__(self, *inputs: Any) -> object:
        return self.call(*inputs)


def gpu_timings(calls: Sequence[Callable[..., object]], copies: Sequence[Sequence[torch.Tensor]]) -> list[Timing]:
    """Times each call over replays of a CUDA graph that runs it on every copy."""
    graphs, has_released = [], False
    for call in calls:
        call(*copies[0])
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0] // 8:
            torch.cuda.empty_cache()  # a graph cannot use memory that is cached outside it
            has_released = True
        graphs.append(_eager_replay(call, copies) if isinstance(call, Eager) else capture(call, copies))
    torch.cuda.synchronize()
    time.sleep(_SETTLING_SECONDS * has_released)
    samples = replay_microseconds(graphs, len(copies), _REPLAYS_IF_LONG)
    short = [at for at, each in enumerate(samples) if min(each) * len(copies) < _LONG_REPLAY_US]
    more = replay_microseconds([graphs[at] for at in short], len(copies), _REPLAYS - _REPLAYS_IF_LONG)
    for at, each in zip(short, more, strict=True):
        samples[at] += each
    return [Timing.of(each) for each in samples]


def _eager_replay(call: Eager, copies: Sequence[Sequence[Any]]) -> Any:
    def replay() -> None:
        for inputs in copies:
            call(*inputs)

    return types.SimpleNamespace(replay=replay)


def capture(call: Callable[..., object], copies: Sequence[Sequence[Any]]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for inputs in copies:
                call(*inputs)
        finally:
            graph.capture_end()
    return graph


def replay_microseconds(graphs: Sequence[torch.cuda.CUDAGraph], calls: int, replays: int) -> list[list[float]]:
    """Gives the time of one call in each replay, for each graph of so many `calls`.

    The L2 cache is flushed before each replay. The graphs take turns, so that a disturbance hits all alike.
    """
    flush = torch.zeros(_FLUSH_ELEMENTS, device="cuda")
    spans = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in graphs] for _ in range(replays)]
    # The host gets a head start, or the GPU would wait for it in the middle of a short replay's span.
    spin_gpu(_CYCLES_TO_ENQUEUE * len(graphs) * replays)
    for turns in spans:
        for graph, (start, end) in zip(graphs, turns, strict=True):
            flush.sum()
            start.record()
            graph.replay()
            end.record()
    torch.cuda.synchronize()
    return [[start.elapsed_time(end) * 1000 / calls for start, end in each] for each in zip(*spans, strict=True)]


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


def copy_tb_per_s(device: torch.device) -> float:
    """What the memory allows, counting the bytes read and those written.

    A kernel that negates stands in for the copy, because in a CUDA graph `copy_` does not run as one.
    """
    source = torch.zeros(min(2**30, torch.cuda.mem_get_info(device)[0] // 4) // 4, device=device)
    target = torch.empty_like(source)
    (us,) = gpu_microseconds([lambda each: torch.neg(each, out=target)], [[source]] * 2)
    return 2 * source.nbytes / us / 1e6
