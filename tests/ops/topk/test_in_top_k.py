"""`in_top_k`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.support import LAYOUTS, config_of, hard_rows, laid_out, pinned
from tests.support import DEVICE, INTEGER_DTYPES, REAL_DTYPES, by_reference, special_values
from triton_ops import in_top_k
from triton_ops.ops.topk.in_top_k import InTopK

TIES = ("index", "include", "exclude")
SPLIT = config_of("stream", rows=2, block=256, blocks=2, warps=1)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def places(predictions, targets, ties="index"):
    """Each target's place in a stable sort, or the first or the last place among its ties."""
    values, order = predictions.cpu().sort(dim=-1, descending=True, stable=True)
    is_target = order == targets.cpu()[..., None]
    own = values.gather(-1, is_target.int().argmax(-1, keepdim=True))
    tied = (values == own) | (values.isnan() & own.isnan())
    first = (is_target if ties == "index" else tied).int().argmax(-1)
    return (first + tied.sum(-1) - 1 if ties == "exclude" else first).to(DEVICE)


def check_exact_place(predictions, targets, ties="index"):
    """On both sides of one row's place, so that its count must be exact."""
    expected = places(predictions, targets, ties)
    for k in expected.flatten()[-1].item() + torch.arange(2):
        assert torch.equal(in_top_k(predictions, targets, k, ties=ties), expected < k)
        assert torch.equal(by_reference(InTopK, (predictions, targets), int(k), ties, False)[0], expected < k)


@pytest.mark.parametrize("target", [3, -1, -100, 2**40])
def test_a_target_out_of_range_is_never_in(target):
    assert in_top_k(tensor([[-1.0, -2, -3]]), tensor([target]), 5).tolist() == [False]


@pytest.mark.parametrize(("ties", "fewest"), [("index", 3), ("include", 1), ("exclude", 4)])
def test_ties(ties, fewest):
    found = [in_top_k(torch.zeros(4, device=DEVICE), tensor(2), k, ties=ties).item() for k in (0, 1, 2, 3, 4, 2**62)]
    assert found == [k >= fewest for k in range(6)]


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("ties", TIES)
def test_every_dtype_on_extreme_values(dtype, ties):
    row = special_values(dtype).repeat(2).to(DEVICE)
    predictions, targets = row.expand(len(row), -1), torch.arange(len(row), device=DEVICE)
    expected = places(predictions, targets, ties)
    for k in expected.unique().tolist():
        assert torch.equal(in_top_k(predictions, targets, k, ties=ties), expected < k)


@pytest.mark.parametrize("n", [768, 771])
@pytest.mark.parametrize("value", [1.0, -torch.inf, torch.nan])
def test_a_tied_target_at_every_kind_of_column(n, value):
    """In an edge, inside a vector and at both ends of a segment. The rows have different skews."""
    predictions = torch.full((3, n), value, dtype=torch.bfloat16, device=DEVICE)
    with pinned("in_top_k", SPLIT):
        for target in (0, 3, 13, 256, 261, n - 1):
            check_exact_place(predictions, tensor([target] * 3))
        check_exact_place(predictions, tensor([7] * 3), "exclude")


@pytest.mark.parametrize("config", [None, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, config):
    predictions = laid_out(layout, 600, torch.float16)
    targets = torch.randint(predictions.shape[-1], (*predictions.shape[:-1], 2), device=DEVICE)[..., 1]
    with pinned("in_top_k", config):
        check_exact_place(predictions, targets)
        assert in_top_k(predictions, targets, 600, finite_only=True).all()


@pytest.mark.parametrize("config", [None, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_finite_only(dtype, config):
    predictions = torch.full((5, 601), torch.finfo(dtype).max, dtype=dtype, device=DEVICE)
    predictions[1, 0], predictions[2, 300], predictions[3, -1] = torch.nan, -torch.inf, torch.inf
    with pinned("in_top_k", config):
        found = in_top_k(predictions, tensor([5] * 5), 1000, ties="include", finite_only=True)
    assert found.tolist() == [True, False, False, False, True]


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_targets_of_any_integer_dtype(dtype):
    check_exact_place(hard_rows(300), torch.arange(100, 108, device=DEVICE).to(dtype))


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5), (3, 0)], ids=str)
def test_empty(shape):
    targets = torch.zeros(shape[:-1], dtype=torch.int64, device=DEVICE)
    assert torch.equal(in_top_k(torch.zeros(shape, device=DEVICE), targets, 2), targets.bool())


@settings(max_examples=25)
@given(rows=st.integers(1, 9), n=st.integers(1, 1500), ties=st.sampled_from(TIES), seed=st.integers(0, 99))
def test_random_problems(rows, n, ties, seed):
    torch.manual_seed(seed)
    predictions = torch.randint(-3, 3, (rows, n), device=DEVICE).float()
    check_exact_place(predictions, torch.randint(n, (rows,), device=DEVICE), ties)
