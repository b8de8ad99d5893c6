"""What the interpreter cannot show: full sizes, races, graphs and streams."""

import math
import random

import pytest
import torch

from tests.ops.topk.support import assert_matches_oracle, check_forced, is_exact
from tests.support import DEVICE
from triton_ops import pin_config, topk
from triton_ops.ops.topk.configs import Sample
from triton_ops.tools.bench.workloads.topk import WORKLOADS
from triton_ops.tuning.data import DATA_KINDS, make_input

pytestmark = pytest.mark.gpu

# A shape and k for each algorithm, for the merge sort, and for the sort in torch.
REGIMES = [
    ((500, 64), 4),
    ((4000, 256), 7),
    ((300, 3000), 40),
    ((5, 70001), 50),
    ((1100, 9000), 50),
    ((1, 2**22), 500),
    ((140, 40000), 2000),
    ((3, 200000), 2000),
    ((1, 2**22), 30000),
    ((2, 40000), 20000),
    ((2, 280000), 140000),
]
each_regime = pytest.mark.parametrize(("shape", "k"), REGIMES, ids=str)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_workloads_on_every_kind_of_data(workload):
    shape = list(workload.shape)
    if len(shape) == 2 and workload.dim == -1 and shape[1] > 16384:
        shape[0] = min(shape[0], 1100, max(2**27 // shape[1], 1))  # leaves memory for the other test processes
    for kind in DATA_KINDS:
        input = make_input(kind, shape, workload.dtype, workload.dim, DEVICE)
        assert is_exact(topk(input, *workload.arguments), input, *workload.arguments), kind


@pytest.mark.parametrize("seed", range(32))
def test_shapes_that_borrow_a_shipped_config_on_every_kind_of_data(seed):
    generator = random.Random(seed)
    rows, n = (round(2 ** generator.uniform(low, high)) for low, high in ((0, 14), (3, 18)))
    shape = min(rows, 2**24 // n), n if seed % 3 == 0 else n // 8 * 8
    k = round(2 ** generator.uniform(0, min(math.log2(shape[1]), 10)))
    dtype, largest = generator.choice([torch.float16, torch.float32]), generator.random() < 0.5
    for kind in DATA_KINDS:
        input = make_input(kind, shape, dtype, -1, DEVICE)
        assert is_exact(topk(input, k, largest=largest), input, k, -1, largest, True), kind


@pytest.mark.parametrize(("n", "k"), [(3001, 40), (30000, 2000), (30000, 20000)])
def test_strided_rows_that_are_packed_first(n, k):
    input = make_input("relu", (3, n, 135), torch.float16, 1, DEVICE)
    assert is_exact(topk(input, k, dim=1), input, k, 1, True, True)


def test_a_kernel_whose_room_takes_it_past_48_kb_of_shared_memory():
    check_forced(Sample(4096, 4096, 16, split=True), make_input("randn", (2, 32768), torch.int8, -1, DEVICE), 2967)


@each_regime
def test_never_synchronises_and_replays_in_a_graph(shape, k):
    input = torch.randn(shape, device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        topk(input, k)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = topk(input, k)
    for kind in ("relu", "randn"):
        input.copy_(make_input(kind, shape, input.dtype, -1, DEVICE))
        graph.replay()
        assert_matches_oracle(result, input, k)


def test_the_first_call_may_be_inside_a_capture():
    input = torch.randint(1000, (7, 33333), dtype=torch.int16, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = topk(input, 3, largest=False)
    graph.replay()
    assert_matches_oracle(result, input, 3, largest=False)


@each_regime
def test_two_streams_at_once(shape, k):
    inputs = [torch.randn(shape, device=DEVICE) for _ in range(2)]
    expected = [topk(input, k).indices for input in inputs]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, input in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(topk(input, k).indices)
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[turn % 2]) for turn, result in enumerate(results))


def test_compiled_with_cuda_graphs():
    compiled = torch.compile(lambda x: topk(x + 1, 20), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        input = torch.randn(4, 30000, device=DEVICE)
        assert_matches_oracle(compiled(input), input + 1, 20)


@pytest.mark.parametrize("shape", [(64, 16384), (8, 50257), (2048, 32768)], ids=str)
def test_peak_memory(shape):
    input = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    result = topk(input, 128)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 0.15 * input.nbytes
    assert is_exact(result, input, 128, -1, True, True)


def test_more_than_2_to_the_31_elements():
    """One test, so that only one process holds this much memory."""
    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("needs 8 GB of GPU memory")
    memory = torch.zeros(2**31 + 2**16, dtype=torch.float16, device=DEVICE)
    row = memory[: 2**31 + 2]
    row[-1] = 1
    assert topk(row, 3).indices.tolist() == [2**31 + 1, 0, 1]
    many = topk(row, 2**26, sorted=False).indices
    assert many[-2:].tolist() == [2**26 - 2, 2**31 + 1]
    del many

    memory[-1] = 2
    for n in (64, 4096, 65536):
        assert topk(memory.view(-1, n), 1).indices[-1].item() == n - 1
        assert topk(memory.view(n, -1), 1, dim=0).indices[0, -1].item() == n - 1
    # A tile that prunes, and a block that lists only its winners.
    with pin_config("topk", {"algorithm": "tile", "rows": 4, "span": 64, "warps": 1}):
        assert topk(memory.view(-1, 512), 4).indices[-1].tolist() == [511, 0, 1, 2]
    with pin_config("topk", {"algorithm": "block", "warps": 2}):
        last = topk(memory.view(-1, 4096), 512, sorted=False, index_dtype=torch.int32).indices[-1].tolist()
        assert last == [*range(511), 4095]

    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 35e9:
        del memory, row
        torch.cuda.empty_cache()
        pytest.skip("the inputs passed, but results of that size need 40 GB of GPU memory")
    # Drop, and the merge sort, with results past that offset too.
    for n, k, sorted in ((2**16, 2**16 - 1, False), (2**13, 2**13, True)):
        values, indices = topk(memory.view(-1, n), k, sorted=sorted, index_dtype=torch.int32)
        place = 0 if sorted else -1
        assert (values[-1, place].item(), indices[-1, place].item()) == (2, n - 1)
        del values, indices
    # Counting the programs must not overflow either.
    whole = topk(memory[: 2**31 - 1], 2**31 - 1, sorted=False, index_dtype=torch.int32).indices
    assert whole[-2:].tolist() == [2**31 - 3, 2**31 - 2]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_own_device():
    input = torch.randn(4, 30000, device="cuda:1")
    result = topk(input, 5)
    assert (result.values.device, torch.cuda.current_device()) == (input.device, 0)
    assert_matches_oracle(result, input, 5)
