"""What the interpreter cannot show: full sizes, races, graphs and offsets past 2**31."""

import random

import pytest
import torch

from tests.ops.thresholds.support import assert_is_kth, tensor
from tests.support import DEVICE, random_bits
from triton_ops import kthvalue, median, nanmedian, nanquantile, quantile, top_p_mask, topk, topk_mask
from triton_ops.ops.topk.configs import Radix
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.data import DATA_KINDS, make_input
from triton_ops.tuning.verify import has_same_bits

pytestmark = pytest.mark.gpu

# Each algorithm, with the heuristic's own sizes.
LINES = [
    "kthvalue --shape 500x64 --k 9 --dtype int64",
    "median --shape 300x32768",
    "median --shape 70x16384 --dtype fp64",
    "quantile --shape 3001x135 --dim 0 --q 0.3 --dtype fp16",
    "quantile --shape 200x70001 --q 0.999 --dtype bf16",
    "median --shape 140x200001",
    "nanmedian --shape 9x1000001 --dtype bf16",
    "nanquantile --shape 1x16777217 --q 0.3",
    "nanquantile --shape 3x100000 --q 0.9 --dtype fp64",
    "topk --shape 32x131072 --k 2048 --unsorted",
    "top_p_mask --shape 2x151936 --dtype bf16",
    "median --shape 50000x40 --dim 0",
    "kthvalue --shape 3x3000001 --k 9 --per-row --dtype int32",
    "median --shape 2x3000000 --dtype bf16",
    "nanquantile --shape 1x3000000 --q 0.9 --dtype fp16",
    "topk_mask_per_row --shape 1x5000000 --dtype bf16",
    "median --shape 3x2000001 --dtype uint8",
    "kthvalue --shape 400x48016 --k 9 --per-row --dtype int8",
    "quantile --shape 1x16777217 --q 0.5",
    "quantile --shape 1x16777216 --quantiles 4",
    "quantile --shape 3x100000 --quantiles 8 --dtype fp64",
    "topk_mask_per_row --shape 9x500001 --by abs --keep-ties",
    "top_p_mask --shape 300x4099",
    "top_p_mask --shape 1x2097152",
    "top_p_mask --shape 200x50257 --dtype fp16",
    "top_p_mask --shape 33x151936 --dtype bf16 --per-row --k 3000",
    "top_p_mask --shape 33x151936/1x33 --k 5000",
    "top_p_mask --shape 150x50257 --k 50",
    "topk --shape 300x70001 --k 2048 --starts --lengths --int32 --unsorted",
    "topk --shape 4x4000000 --k 20000 --starts",
]


def is_right(call, results, inputs):
    return all(map(call.is_right, results, call.expected(*inputs)))


@pytest.mark.parametrize("line", LINES)
def test_replays_in_a_graph_are_exact_on_every_kind_of_data(line):
    (call,) = parse_line(line)
    inputs, graph = call.make_inputs("randn", DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.ours(*inputs)
    for kind in DATA_KINDS:
        inputs[0].copy_(call.make_inputs(kind, DEVICE)[0])
        graph.replay()
        assert is_right(call, results, inputs), kind
        first = results[0].clone()
        for _ in range(10):
            graph.replay()
            assert has_same_bits(results[0], first)


@pytest.mark.parametrize("seed", range(16))
def test_shapes_that_borrow_a_shipped_config(seed):
    generator = random.Random(seed)
    rows, n = (round(2 ** generator.uniform(low, high)) for low, high in ((0, 14), (1, 21)))
    op = generator.choice(["median", f"kthvalue --k {n // 3 + 1}", f"quantile --q {generator.random()}", "top_p_mask"])
    (call,) = parse_line(f"{op} --shape {min(rows, 2**24 // n)}x{n} --dtype {generator.choice(['bf16', 'fp32'])}")
    for kind in DATA_KINDS:
        inputs = call.make_inputs(kind, DEVICE)
        assert is_right(call, call.ours(*inputs), inputs), (call, kind)


def test_rows_whose_neighbours_are_alike_mislead_the_sample_and_stay_exact():
    x = make_input("randn", (300, 2048), torch.float32, -1, DEVICE).repeat_interleave(64, 1)
    for line in ("quantile --shape 300x131072 --q 0.9", "top_p_mask --shape 300x131072"):
        (call,) = parse_line(line)
        inputs = [x, *call.make_inputs("randn", DEVICE)[1:]]
        assert is_right(call, call.ours(*inputs), inputs)


def test_the_cut_of_a_row_does_not_depend_on_its_batch():
    logits = 3 * torch.randn(1000, 50257, device=DEVICE)
    p = logits.double().softmax(-1).sort(descending=True).values[:, :3000].sum(-1)
    together = top_p_mask(logits, p)
    for row in range(0, 1000, 37):
        assert torch.equal(top_p_mask(logits[row].clone(), p[row].item()), together[row])


def test_a_row_of_more_than_2_to_the_31():
    x = torch.ones(2**31 + 9, dtype=torch.float16, device=DEVICE)
    x[-1], x[-3] = 2, 0
    assert [kthvalue(x, k).indices.item() for k in (1, 2**31 + 5, len(x))] == [len(x) - 3, 2**31 + 3, len(x) - 1]
    assert (quantile(x, 1).item(), median(x).item()) == (2, 1)
    assert topk(x, 2, starts=tensor(2**31 + 6)[0]).indices.tolist() == [len(x) - 1, len(x) - 2]
    assert topk_mask(x, tensor(2)[0])[[0, 1, -1]].tolist() == [1, 0, 2]
    x[-2] = torch.nan
    assert median(x, 0).indices.item() == len(x) - 2
    assert (nanquantile(x, 1).item(), nanmedian(x).item()) == (2, 1)


@pytest.mark.parametrize("n", [1024, 2**17])
def test_rows_that_lie_past_2_to_the_31(n):
    last = torch.randn(4, n, device=DEVICE).half()
    x = last.repeat(2**31 // (4 * n) + 1, 1)
    assert torch.equal(quantile(x, 0.999, 1)[-4:], quantile(last, 0.999, 1))
    assert torch.equal(median(x, 1).indices[-4:], median(last, 1).indices)
    assert torch.equal(top_p_mask(x, 0.9)[-4:], top_p_mask(last, 0.9))
    assert torch.equal(nanquantile(x, 0.999, 1)[-4:], nanquantile(last, 0.999, 1))
    far_apart = x[:: len(x) - 1]  # so few rows take a cluster each
    assert torch.equal(*(topk(rows, 256, sorted=False).indices for rows in (far_apart, far_apart.contiguous())))


def test_8_bit_rows_that_lie_past_2_to_the_31_by_radix(configs_run):
    x = torch.zeros(2**14 + 4, 2**17, dtype=torch.int8, device=DEVICE)
    x[-4:] = random_bits((4, 2**17), torch.int8)
    values, indices = median(x, 1, keepdim=True)
    assert isinstance(configs_run[0], Radix)
    assert_is_kth((values[-4:], indices[-4:]), x[-4:], 2**16)
