"""`top_p_mask`, and `topk_mask` with a k for each row."""

import math

import pytest
import torch

from tests.ops.support import LAYOUTS, config_of, hard_rows, laid_out, pinned
from tests.ops.thresholds.support import assert_is_nucleus, records_after, tensor
from tests.ops.topk.support import sampled
from tests.support import DEVICE, assert_same_bits, by_reference, special_values
from triton_ops import top_p_mask, topk_mask
from triton_ops.ops.thresholds.kernels.listing import ABOVE, LISTED, LOW, TOTAL
from triton_ops.ops.thresholds.top_p_mask import TopPMask

NAN = math.nan
BANDED = config_of("banded", sample=1024, run=1, block=2048, warps=1, held=512, search_warps=1)
CONFIGS = {
    "held": config_of("search", held=2048, warps=2),
    "read-again": config_of("search", held=1024, warps=2),
    "banded": BANDED,
    "histogram": config_of("histogram", members=1, block=1024, warps=1),
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def kept(masked):
    return (masked > -math.inf).sum(-1).tolist()


def test_the_shortest_prefix_that_reaches_p():
    logits = tensor(0.125, 0.5, 0.125, 0.25).log()
    assert [kept(top_p_mask(logits, p)) for p in (0, 0.7, 0.8, 1)] == [1, 2, 3, 4]
    assert top_p_mask(logits, 0.8).isfinite().tolist() == [True, True, False, True]
    assert kept(top_p_mask(logits.expand(5, -1), tensor(-1, NAN, 0.7, 1, 7))) == [1, 1, 2, 4, 4]
    assert kept(top_p_mask(logits.bfloat16(), 1e-8)) == 1
    assert kept(top_p_mask(torch.zeros(8, device=DEVICE), 0.5)) == 4


@each_config
def test_flat_and_peaked_rows(config):
    logits = torch.cat([hard_rows(2001)[[0, 1, 2, 4, 5]], 9 * torch.randn(1, 2001, device=DEVICE)])
    with pinned("top_p_mask", config):
        assert_is_nucleus(top_p_mask(logits, 0.9, fill=NAN), logits, 0.9)


@each_config
def test_p_k_and_temperature_for_each_row(config):
    logits, p, k, temperature = torch.randn(3, 2000, device=DEVICE).half(), [0.5, 1, 0.99], [900, 7, 9999], [0.5, 1, 3]
    with pinned("top_p_mask", config):
        masked = top_p_mask(logits, tensor(*p), k=tensor(*k), temperature=tensor(*temperature), fill=NAN)
    assert_is_nucleus(masked, logits, p, k, temperature)


@pytest.mark.parametrize(("n", "k"), [(300, 1), (300, 20), (300, 300), (300, 301), (4200, 4100)])
def test_one_k_for_all_rows_gives_the_bits_of_one_for_each(n, k):
    logits, p = torch.randn(2, n, device=DEVICE).bfloat16(), [0.8, 1]
    masked = top_p_mask(logits, tensor(*p), k=k, temperature=0.7, fill=NAN)
    assert_is_nucleus(masked, logits, p, k, 0.7)
    assert_same_bits(masked, top_p_mask(logits, tensor(*p), k=tensor(k), temperature=tensor(0.7), fill=NAN))


def test_the_same_bits_at_a_borderline_p_in_any_batch_and_config():
    logits = torch.randn(2, 2000, device=DEVICE)
    p = logits[1].double().softmax(0).sort(descending=True).values[:700].sum().item()
    alone = top_p_mask(logits[1], p)
    for config in CONFIGS.values():
        with pinned("top_p_mask", config):
            assert_same_bits(top_p_mask(logits, p)[1], alone)


@pytest.mark.parametrize("config", [None, BANDED], ids=["search", "banded"])
def test_rows_with_no_softmax(config):
    logits = torch.zeros(3, 40, device=DEVICE)
    logits[0], logits[1, [3, 5, 9, 30]], logits[2, [7, 8]], logits[2, 2] = -math.inf, math.inf, NAN, math.inf
    with pinned("top_p_mask", config):
        masked = top_p_mask(logits, 0.6, fill=1)
    assert [(row != 1).nonzero()[:, 0].tolist() for row in masked] == [[0], [3, 5, 9], [7, 8]]
    assert_same_bits(masked, by_reference(TopPMask, (logits, 0.6, 1.0, 1, None, None, None), 0)[0])


def test_a_temperature_of_0_in_a_tensor_keeps_the_best():
    assert kept(top_p_mask(torch.randn(3, 50, device=DEVICE), 0.99, temperature=tensor(0, -1, NAN))) == [1] * 3


def holds_the_cut(logits, p):
    (masked, cuts), records, capacity = records_after(TopPMask, (logits, p, 1.0, NAN, None, None, None), (0,), BANDED)
    assert_is_nucleus(masked, logits, p)
    wanted = records[:, TOTAL.value].double() * p
    last = logits.gather(-1, cuts).cpu()[:, 0].view(torch.int32) + 0x7F800000  # the key of a positive float32
    is_enclosed = ((records[:, LOW.value] >> 32) & 0xFFFFFFFF) <= (last.long() & 0xFFFFFFFF)
    return (is_enclosed & (records[:, ABOVE.value] < wanted) & (records[:, LISTED.value] <= capacity)).tolist()


def test_a_band_holds_the_cut_and_a_misled_one_costs_only_time():
    logits, columns = torch.randn(4, 4000, device=DEVICE) * tensor(0, 3, 1, 1)[:, None] + 20, sampled(4000, 1024, 1)
    logits[2, columns], logits[3, columns] = 1, 22
    assert holds_the_cut(logits, 0.9) == [True, True, False, False]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_gradients(layout):
    logits = laid_out(layout, 304, torch.bfloat16).requires_grad_()
    masked = top_p_mask(logits, 0.8, fill=NAN)
    assert_is_nucleus(*(each.detach().reshape(-1, each.shape[-1]) for each in (masked, logits)), 0.8)
    grad = laid_out(layout, 304, torch.bfloat16)
    assert torch.equal(*torch.autograd.grad(masked, logits, grad), grad.where(~masked.isnan(), 0))


@pytest.mark.filterwarnings("ignore")
def test_it_keeps_what_the_warpers_of_transformers_keep():
    warpers = pytest.importorskip("transformers.generation.logits_process")
    logits = 3 * torch.randn(4, 500, device=DEVICE)
    steps = warpers.TemperatureLogitsWarper(0.7), warpers.TopKLogitsWarper(40), warpers.TopPLogitsWarper(0.9)
    expected = warpers.LogitsProcessorList(steps)(None, logits)
    assert torch.equal(top_p_mask(logits, 0.9, k=40, temperature=0.7) / 0.7, expected)


@pytest.mark.parametrize(
    ("dtype", "dim", "options"),
    [
        (torch.float32, -1, {}),
        (torch.bfloat16, 0, {"by": "abs", "fill": 3}),
        (torch.float64, -1, {"keep_ties": True}),
        (torch.int8, -1, {"by": "abs", "keep_ties": True, "fill": -1}),
        (torch.int64, 0, {}),
    ],
    ids=str,
)
def test_a_k_for_each_row_keeps_what_that_k_alone_does(dtype, dim, options):
    row = special_values(dtype).repeat(2).to(DEVICE)
    ks = [-1, 0, 1, 5, len(row) - 1, len(row) + 1]
    x = row.repeat(len(ks), 1).movedim(-1, dim).contiguous()
    expected = torch.stack([topk_mask(row, min(max(k, 0), len(row)), **options) for k in ks])
    assert_same_bits(topk_mask(x, tensor(*ks), dim, **options), expected.movedim(-1, dim))


def test_derivatives_of_every_order_keep_the_same_places():
    x = torch.randn(2, 6, device=DEVICE, requires_grad=True)
    for mask in (lambda x: topk_mask(x, tensor(1, 4)), lambda x: top_p_mask(x, 0.6, fill=0)):
        is_kept = mask(x) != 0
        (first,) = torch.autograd.grad(mask(x).pow(3).sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * x * is_kept)
        assert torch.equal(torch.func.jvp(mask, (x,), (x.cos(),))[1], x.cos() * is_kept)


def test_empty_tensors():
    assert top_p_mask(torch.empty(0, 5, device=DEVICE), 0.5).shape == (0, 5)
    assert topk_mask(torch.empty(2, 0, device=DEVICE), tensor(1, 2)).shape == (2, 0)
    assert topk_mask(tensor(5.0)[0], tensor(0)[0], fill=2).item() == 2


@pytest.mark.parametrize("n", [300, 9000, 40000])
@pytest.mark.parametrize("p", [1.0, 0.9])
def test_a_limit_of_0_or_minus_1_is_none(n, p, path):
    logits = torch.randn(3, n, device=DEVICE)
    unlimited, limited = top_p_mask(logits, p), top_p_mask(logits, p, k=50)
    masked = top_p_mask(logits, p, k=torch.tensor([0, -1, 50], device=DEVICE))
    assert torch.equal(masked, torch.cat([unlimited[:2], limited[2:]]))
    assert p < 1 or masked.isfinite().sum(-1).tolist() == [n, n, 50]
    assert all(torch.equal(top_p_mask(logits, p, k=k), unlimited) for k in (0, -1))
