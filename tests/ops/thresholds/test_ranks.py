"""`kthvalue` and `median` on every algorithm."""

import pytest
import torch

from tests.ops.support import LAYOUTS, config_of, hard_rows, laid_out, pinned
from tests.ops.thresholds.support import assert_is_kth, records_after, tensor
from tests.ops.topk.support import sampled
from tests.support import DEVICE, REAL_DTYPES, assert_same_bits, random_bits, special_values
from triton_ops import kthvalue, median, quantile, topk
from triton_ops.core import gpu
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.ops.thresholds.kernels.listing import ABOVE, LISTED, RANK
from triton_ops.ops.thresholds.kthvalue import Kthvalue
from triton_ops.ops.topk.configs import Radix
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.data import make_input

BAND = config_of("band", samples=1, sample=1024, run=1, block=2048, warps=1)
SAMPLE = config_of("sample", members=1, sample=256, run=2, block=1024, warps=1)
ALGORITHMS = {
    "planes-of-rows": (config_of("planes", rows=8, warps=1), 120),
    "planes-of-a-row": (config_of("planes", rows=1, warps=2), 4000),
    "sample": (SAMPLE, 2500),
    "band": (BAND, 3000),
    "radix": (config_of("radix", segments=2, warps=4), 2400),
}
each_algorithm = pytest.mark.parametrize(("config", "n"), ALGORITHMS.values(), ids=ALGORITHMS)


@each_algorithm
def test_hard_data(config, n):
    x = hard_rows(n - 3)
    with pinned("kthvalue", config):
        assert_is_kth(kthvalue(x, n // 3, keepdim=True), x, n // 3)


@each_algorithm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32], ids=str)
def test_a_k_for_each_row_is_clamped_to_the_row(config, n, dtype):
    specials = special_values(dtype)
    x = torch.cat([random_bits((1, n), dtype), specials[torch.randint(len(specials), (2, n))].to(DEVICE)])
    with pinned("kthvalue", config):
        values, indices = kthvalue(x, tensor(-4, n // 2, n + 9), keepdim=True)
    for row, k in enumerate([1, n // 2, n]):
        assert_is_kth((values[row], indices[row]), x[row], k)


@each_algorithm
def test_the_median_is_the_lower_of_two_or_the_first_nan(config, n):
    x = torch.randn(2, n, device=DEVICE)
    x[1, [n - 1, n - 70]] = torch.nan
    x[1, n - 70].copysign_(tensor(-1.0)[0])
    with pinned("median", config):
        values, indices = median(x, 1)
    assert_same_bits(values, torch.stack([x[0].sort().values[n // 2 - 1], x[1, n - 70]]))
    assert indices.tolist() == [x[0].argsort(stable=True)[n // 2 - 1].item(), n - 70]


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_every_rank_of_the_special_values(dtype):
    row = special_values(dtype).repeat(2).to(DEVICE)
    ranks = torch.arange(1, len(row) + 1, device=DEVICE)
    for ours, expected in zip(
        kthvalue(row.expand(len(row), -1), ranks), topk(row, len(row), largest=False), strict=True
    ):
        assert_same_bits(ours, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8], ids=str)
def test_the_widest_and_the_narrowest_keys_by_radix(dtype):
    x = make_input("relu", (1, 2100), dtype, -1, DEVICE)
    with pinned("kthvalue", config_of("radix", segments=2, warps=4)):
        for k in (2000, 2090):
            assert_is_kth(kthvalue(x, k, keepdim=True), x, k)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    x = laid_out(layout, 72, torch.float16)
    for config in (None, config_of("radix", segments=1, warps=4)) if layout in ("offset", "transposed") else (None,):
        with pinned("median", config):
            assert_is_kth(median(x, -1, keepdim=True), x, (x.shape[-1] + 1) // 2)


def test_a_band_reads_nothing_beside_an_unaligned_row():
    x = laid_out("gaps-between-rows", 2100)
    with pinned("median", BAND):
        assert_is_kth(median(x, -1, keepdim=True), x, (x.shape[-1] + 1) // 2)


def holds(records, capacity):
    rank, listed = records[:, RANK.value] - records[:, ABOVE.value], records[:, LISTED.value]
    return ((rank > 0) & (rank <= listed) & (listed <= capacity)).tolist()


def test_a_band_holds_on_hard_data():
    """A miss would give the same result, slowly."""
    _, *found = records_after(Kthvalue, (hard_rows(4000), None), (2900, -1), BAND)
    assert holds(*found) == [True] * 8


def test_a_misled_sample_costs_only_time():
    x, columns = torch.rand(3, 4000, device=DEVICE), sampled(4000, 1024, 1)
    x[0, columns], x[1, columns] = -1, 2
    x[2, columns] = torch.linspace(-1000, 1000, 1024, device=DEVICE)  # so that the band has all the others
    results, *found = records_after(Kthvalue, (x, None), (2000, -1), BAND)
    assert holds(*found) == [False] * 3
    assert_is_kth(results, x, 2000)
    with pinned("quantile", BAND):
        torch.testing.assert_close(quantile(x[:1], 0.5, 1), x[:1].quantile(0.5, 1), rtol=0, atol=0)


def test_a_list_that_is_too_long_for_one_program_is_narrowed_again():
    x, config = (
        torch.randn(1, 90000, device=DEVICE).round(decimals=2),
        config_of("band", samples=1, sample=1024, run=1, block=4096, warps=1),
    )
    results, records, capacity = records_after(Kthvalue, (x, None), (45000, -1), config)
    assert (holds(records, capacity), capacity < 4096) == ([True], True)
    assert_is_kth(results, x, 45000)


@pytest.mark.parametrize("dtype", ["int8", "bf16", "fp32", "fp64"])
def test_scratch_memory_stays_under_half_of_long_rows_but_for_a_copy_of_strided_ones(dtype, monkeypatch):
    monkeypatch.setattr(gpu, "HAS_INLINE_SMEM", True)
    calls = ["median", "kthvalue --k 99", "topk_mask_per_row", *["nanquantile --quantiles 3"] * (dtype != "int8")]
    for shape in ("1x65536", "300x131073", "4x1000000", "1x16777216", "1x4294967296", "8x100000/1x8"):
        for (call,) in (parse_line(f"{each} --shape {shape} --dtype {dtype}") for each in calls):
            for model in (UNNAMED_GPU, gpu.model_named("A100")):
                scratch = call.plan(call.problem(model), None).scratch_bytes
                assert scratch < (0.5 + ("/" in shape)) * call.elements * call.input.dtype.itemsize, call


@pytest.mark.parametrize(
    ("line", "takes_radix"),
    [
        ("median --shape 1x5000000 --dtype bf16", True),
        ("quantile --q 0.9 --shape 1x3000000 --dtype fp16", True),
        ("median --shape 1x5000001 --dtype bf16", False),
        ("median --shape 1x40000000 --dtype bf16", False),
        ("quantile --q 0.9 --shape 2x3000000 --dtype fp16", False),
        ("median --shape 1x5000000 --dtype fp32", False),
        ("median --shape 3x2000001 --dtype uint8", True),
        ("median --shape 800x152000 --dtype int8", True),
        ("median --shape 800x152001 --dtype int8", False),
        ("median --shape 4x110000 --dtype int8", False),
    ],
)
def test_narrow_keys_take_radix_only_where_it_is_faster(line, takes_radix):
    (call,) = parse_line(line)
    assert isinstance(call.plan(call.problem(UNNAMED_GPU), None).config, Radix) == takes_radix


def test_long_strided_rows_are_copied_first(plans_run):
    x = torch.randn(2**15 + 8, 8, device=DEVICE).half()[:, : 1 + 7 * (DEVICE.type == "cuda")]
    assert_is_kth(median(x, 0, keepdim=True), x, 2**14 + 4, 0)
    assert plans_run[0].launches[0].kernel.__name__ == "pack_kernel"


def test_the_median_of_all_shares_its_gradient_among_the_ties():
    for values in ([[1.0, 2, 2], [2, 0, 5]], [[1, torch.nan], [2, torch.nan]]):
        x = torch.tensor(values, device=DEVICE, requires_grad=True)
        results = [(y, torch.autograd.grad(y, x)) for y in (median(x.T), torch.median(x))]
        torch.testing.assert_close(*results, equal_nan=True)
    assert median(x, keepdim=True).shape == (1, 1)
    assert median(x[:0]).isnan()


def test_out_and_empty_batches():
    x, out = torch.randn(5, 3, device=DEVICE), (tensor(), tensor(dtype=torch.int64))
    assert kthvalue(x, 2, 0, out=out).values is out[0]
    assert torch.equal(out[1], x.kthvalue(2, 0).indices)
    assert kthvalue(x[:0], 2).values.shape == median(x[:0], 1).indices.shape == quantile(x[:0], 0.5, 1).shape == (0,)
    assert quantile(x, tensor(), 0).shape == (0, 3)
