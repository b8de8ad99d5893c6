"""The algorithms that stream a row in a cluster: when they read it again, and with several members on a GPU."""

import math

import pytest
import torch

from tests.ops.support import config_of, hard_rows, laid_out, pinned
from tests.ops.thresholds.support import assert_is_kth, assert_is_nucleus, tensor
from tests.ops.topk.support import check_forced, sampled
from tests.support import DEVICE, assert_same_bits, by_reference, random_bits
from triton_ops import kthvalue, median, nanquantile, quantile, top_p_mask
from triton_ops.core.gpu import INTERPRETED, gpu_of
from triton_ops.ops.thresholds.kernels import cluster_list
from triton_ops.ops.thresholds.kthvalue import Median
from triton_ops.ops.thresholds.quantile import Nanquantile
from triton_ops.ops.thresholds.top_p_mask import TopPMask
from triton_ops.ops.topk.configs import Cluster


def sample(members=1):
    return config_of("sample", members=members, sample=256, run=2, block=1024, warps=1)


def histogram(members=1):
    return config_of("histogram", members=members, block=1024, warps=1)


@pytest.fixture
def items_searched(monkeypatch):
    """For each search, how many items of the row itself it had to read in a round. A miss would cost only time."""
    if not INTERPRETED:
        pytest.skip("only the interpreter can look into a kernel")
    lengths, find_columns = [], cluster_list.find_columns

    def noting(listed, part, length, *others):
        lengths.append((part.last - part.first).handle.data.item() * (length is None or length.handle.data.item() < 0))
        return find_columns(listed, part, length, *others)

    monkeypatch.setattr(cluster_list, "find_columns", noting)
    return lengths


def test_a_sample_holds_on_hard_data(items_searched):
    with pinned("median", sample()):
        median(hard_rows(3000), 1)
    assert items_searched == [0] * 7  # the row with NaNs needs no search


def test_a_histogram_holds_on_hard_data_and_searches_one_block_of_ties(items_searched):
    with pinned("top_p_mask", histogram()):
        top_p_mask(hard_rows(4096), 0.6)
    assert items_searched == [0, 1024, 0, 0, 1024, 0, 0, 0]


def test_a_misled_sample_costs_only_time():
    x, columns = torch.rand(3, 4000, device=DEVICE), sampled(4000, 256, 2)
    x[0, columns], x[1, columns] = -1, 2
    x[2, columns] = torch.linspace(-1000, 1000, 256, device=DEVICE)  # so that the band has all the others
    with pinned("kthvalue", sample()), pinned("quantile", sample()):
        assert_is_kth(kthvalue(x, 2000, keepdim=True), x, 2000)
        torch.testing.assert_close(quantile(x, 0.5, 1), x.quantile(0.5, 1), rtol=0, atol=0)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_a_band_that_is_crowded_by_several_keys_or_by_many(p):
    """An outlier in the sample makes the buckets so wide that one has nearly all of the row."""
    x = torch.stack([torch.randint(3, (3000,)) / 4096, torch.arange(3000) / 2**22]).to(DEVICE)
    x[:, sampled(3000, 128, 1)[0]] = -12
    with pinned("top_p_mask", histogram()):
        assert_is_nucleus(top_p_mask(x, p, fill=math.nan), x, p)


@pytest.mark.parametrize("layout", ["offset", "gaps-between-rows", "transposed", "permuted"])
def test_nothing_beside_a_row_is_read(layout):
    x = laid_out(layout, 1100, torch.bfloat16)
    with pinned("top_p_mask", histogram()):
        assert_same_bits(top_p_mask(x, 0.8), by_reference(TopPMask, (x, 0.8, 1.0, -math.inf, None, None, None), 0)[0])
    if x.stride(-1) == 1:
        with pinned("median", sample()):
            assert_is_kth(median(x, -1, keepdim=True), x, (x.shape[-1] + 1) // 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_the_last_element_of_a_tensor_that_ends_inside_a_word(dtype):
    x = torch.ones(1, 1003, dtype=dtype, device=DEVICE)
    x[0, -3:] = tensor(4, 2, 3)
    with pinned("kthvalue", sample()):
        assert [kthvalue(x, k).indices.item() for k in (1001, 1002, 1003)] == [1001, 1002, 1000]


def several_members(test):
    counts = [each for each in (2, 4, 16) if each <= gpu_of(DEVICE).largest_cluster] or [1]
    cases = zip(counts, (torch.float32, torch.float16, torch.bfloat16), strict=False)
    return pytest.mark.gpu(pytest.mark.parametrize(("members", "dtype"), list(cases), ids=str)(test))


@several_members
@pytest.mark.parametrize("n", [77, 5001])
def test_ranks_of_members_that_may_have_no_items(members, dtype, n):
    x = torch.cat([hard_rows(n, dtype), torch.rand(1, n, device=DEVICE).to(dtype)])
    x[-1, sampled(n, 256 * members, 2)] = 2
    with pinned("kthvalue", sample(members)), pinned("median", sample(members)), pinned("nanquantile", sample(members)):
        for k in (1, n // 3, n):
            assert_is_kth(kthvalue(x, k, keepdim=True), x, k)
        assert_is_kth(kthvalue(bits := random_bits((3, n), torch.int8), 9, keepdim=True), bits, 9)
        assert torch.equal(median(x, 1, True).indices.cpu(), by_reference(Median, (x.cpu(),), 1, False)[1])
        expected = by_reference(Nanquantile, (x.cpu(), (q := tensor(0.3, 1)).cpu()), 0.0, 1, "linear")[0]
        torch.testing.assert_close(nanquantile(x, q, 1).T.cpu(), expected, equal_nan=True)


@several_members
@pytest.mark.parametrize("n", [77, 20001])
def test_members_give_the_cut_that_one_program_does(members, dtype, n):
    x = torch.cat([hard_rows(n, dtype), torch.full((1, n), -math.inf, dtype=dtype, device=DEVICE)])
    for p, k in ((0.6, None), (0.999, None), (tensor(0, 0.5, 1).repeat(3), tensor(n // 2))):
        with pinned("top_p_mask", config_of("search", held=1024, warps=2)):
            expected = top_p_mask(x, p, k=k)
        with pinned("top_p_mask", histogram(members)):
            assert_same_bits(top_p_mask(x, p, k=k), expected)


@several_members
@pytest.mark.parametrize(("n", "k"), [(77, 70), (8192, 3000), (8191, 1)])
def test_the_top_k_of_members(members, dtype, n, k):
    for largest in (True, False):
        check_forced(Cluster(members, 4), hard_rows(n, dtype), k, largest=largest, sorted=False)
