"""`topk_mask`."""

import pytest
import torch

from tests.ops.support import LAYOUTS, hard_rows, laid_out, pinned, with_gradient
from tests.ops.topk.support import ALGORITHMS, oracle_indices
from tests.support import DEVICE, REAL_DTYPES, as_bits, assert_same_bits, by_reference, random_bits, special_values
from triton_ops import topk_mask
from triton_ops.ops.thresholds.topk_mask import TopkMask

with_and_without_ties = pytest.mark.parametrize("keep_ties", [False, True], ids=["exactly-k", "keep-ties"])


def oracle_mask(input, k, dim, by, keep_ties):
    input = input.cpu()
    indices = oracle_indices(input, k, dim, by=by)
    mask = torch.zeros(input.shape, dtype=torch.bool).scatter_(dim, indices, True)
    if keep_ties and k:
        last = input.gather(dim, indices.narrow(dim, k - 1, 1))
        mask |= (input == last) | (input.isnan() & last.isnan())
        if by == "abs" and input.is_signed():
            mask |= input == -last
    return mask.to(DEVICE)


def check(input, k, dim=-1, fill=0.0, by="value", keep_ties=False):
    def masked(x):
        return topk_mask(x, k, dim, fill=fill, by=by, keep_ties=keep_ties)

    def kept(source, fill):
        filled = torch.full_like(source, fill)
        return torch.where(oracle_mask(input, k, dim, by, keep_ties), as_bits(source), as_bits(filled)).view(
            input.dtype
        )

    if input.is_floating_point():
        grad = random_bits(input.shape, input.dtype)
        result, gradient = with_gradient(masked, input, [grad])
        assert_same_bits(gradient, kept(grad, 0))
    else:
        result = masked(input)
    assert_same_bits(result, kept(input, fill))
    assert_same_bits(by_reference(TopkMask, (input, fill), k, dim, by, keep_ties)[0], result)


def test_exactly_k_or_all_ties():
    input = torch.tensor([1.0, -3, 2, 3, 2], device=DEVICE)
    assert topk_mask(input, 2).tolist() == [0, 0, 2, 3, 0]
    assert topk_mask(input, 2, fill=-1, keep_ties=True).tolist() == [-1, -1, 2, 3, 2]
    assert topk_mask(input, 1, by="abs").tolist() == [0, -3, 0, 0, 0]


@with_and_without_ties
@pytest.mark.parametrize("by", ["value", "abs"])
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_every_dtype_on_extreme_values(dtype, by, keep_ties):
    specials = special_values(dtype)
    input = specials[torch.randint(len(specials), (3, 16))].to(DEVICE)
    check(input, 7, fill=-torch.inf if dtype.is_floating_point else 100, by=by, keep_ties=keep_ties)


@with_and_without_ties
@pytest.mark.parametrize("algorithm", ["prune-fused", "nested", "radix"])
def test_hard_data(algorithm, keep_ties):
    with pinned("topk_mask", ALGORITHMS[algorithm].config):
        check(hard_rows(1197, torch.bfloat16), 13, keep_ties=keep_ties)


@with_and_without_ties
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, keep_ties):
    check(laid_out(layout, 300, torch.float16), 9, keep_ties=keep_ties)


@with_and_without_ties
@pytest.mark.parametrize(("shape", "dim"), [((40, 3), 0), ((2, 20, 5), 1), ((2, 20, 5), -3)], ids=str)
def test_other_dims(shape, dim, keep_ties):
    check(torch.randn(shape, device=DEVICE).round(), 2, dim, keep_ties=keep_ties)


@pytest.mark.parametrize("n", [2048, 2049, 2051, 3001])
@pytest.mark.parametrize("where", ["start", "end", "anywhere"])
def test_winners_in_each_segment_and_edge(n, where):
    input = torch.randn(3, n, device=DEVICE)
    input[:, {"start": slice(40), "end": slice(-40, None), "anywhere": slice(1020, 1030)}[where]] += 10
    check(input, 40)


@with_and_without_ties
@pytest.mark.parametrize(("shape", "k"), [((2, 5), 0), ((2, 5), 5), ((0, 5), 2), ((3, 0), 0), ((1, 3000), 0)], ids=str)
def test_extremes_of_size(shape, k, keep_ties):
    check(torch.randn(shape, device=DEVICE), k, fill=7, keep_ties=keep_ties)


def test_0d():
    assert [topk_mask(torch.tensor(3.0, device=DEVICE), k, fill=1).tolist() for k in (0, 1)] == [1, 3]


def test_each_call_has_its_own_fill():
    for fill in (0.0, -0.0, 1, torch.finfo(torch.float64).min, 0.1):
        check(torch.randn(4, dtype=torch.float64, device=DEVICE), 1, fill=fill)
    check(torch.arange(4, device=DEVICE), 1, fill=-(2**63))


@with_and_without_ties
def test_first_and_second_derivatives(keep_ties):
    input = torch.randn(2, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)

    def cubed(x):
        return topk_mask(x, 2, fill=3, keep_ties=keep_ties) ** 3

    assert torch.autograd.gradcheck(cubed, input, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(cubed, input, fast_mode=True)
