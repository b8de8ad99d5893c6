"""`by="abs"` and `lengths`, on every algorithm."""

import pytest
import torch

from tests.ops.support import pinned
from tests.ops.topk.support import ALGORITHMS, oracle_indices
from tests.support import DEVICE, INTEGER_DTYPES, REAL_DTYPES, as_bits, assert_same_bits, random_bits, special_values
from triton_ops import topk
from triton_ops.ops.topk import reference
from triton_ops.ops.topk.configs import Block

each_algorithm = pytest.mark.parametrize("case", ALGORITHMS.values(), ids=ALGORITHMS)
both_directions = pytest.mark.parametrize("largest", [True, False], ids=["largest", "smallest"])


def check(input, k, largest=True, sorted=True, by="value", lengths=None):
    """Each row of a matrix against the oracle for what is left of it."""
    result = topk(input, k, -1, largest, sorted, by=by, lengths=lengths)
    for actual, expected in zip(result, reference.topk(input, k, -1, largest, sorted, by, lengths), strict=True):
        assert_same_bits(actual, expected)
    for number, row in enumerate(input.cpu()):
        row = row if lengths is None else row[: max(lengths[number], 0)]
        indices = oracle_indices(row, min(k, len(row)), 0, largest, sorted, by)
        assert result.indices[number].tolist() == indices.tolist() + [-1] * (k - len(indices))
        assert_same_bits(result.values[number, : len(indices)], as_bits(row)[indices].view(row.dtype))


def test_abs_keeps_the_signs_and_ties_opposites():
    values, indices = topk(torch.tensor([1, -3, 3, -128, 127], dtype=torch.int8, device=DEVICE), 4, by="abs")
    assert (values.tolist(), indices.tolist()) == ([-128, 127, -3, 3], [3, 4, 1, 2])


@both_directions
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_abs_in_every_dtype(dtype, largest):
    row = special_values(dtype).repeat(2)[None].to(DEVICE)
    check(row, row.shape[1], largest, by="abs")


@each_algorithm
@both_directions
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16], ids=str)
def test_abs_on_every_algorithm(case, dtype, largest):
    shape, specials = (1, case.n - 3), special_values(dtype)
    rows = [
        random_bits(shape, dtype),
        specials[torch.randint(len(specials), shape)],
        (torch.randn(shape) * 9).to(dtype),
    ]
    with pinned("topk", case.config):
        check(torch.cat([row.to(DEVICE) for row in rows]), case.k, largest, by="abs")


@each_algorithm
@pytest.mark.parametrize(
    ("dtype", "largest", "sorted", "layout"),
    [
        (torch.float32, True, True, "aligned"),
        (torch.bfloat16, True, False, "unaligned"),
        (torch.float16, False, True, "strided"),
    ],
)
def test_lengths_on_every_algorithm(case, dtype, largest, sorted, layout):
    """What lies past a row's length would win, and before it stands the worst value, which must still beat padding."""
    n, k = case.n - 3 * (layout == "unaligned"), case.k
    lengths = torch.tensor([0, 1, k - 1, k, -5, n // 2 + 1, n + 9], device=DEVICE)
    best, worst = (torch.nan, -torch.inf) if largest else (-torch.inf, torch.nan)
    input = torch.randn(len(lengths), n, device=DEVICE).to(dtype)
    input[:, ::3] = worst
    input.masked_fill_(torch.arange(n, device=DEVICE) >= lengths[:, None], best)
    with pinned("topk", case.config):
        check(input.T.contiguous().T if layout == "strided" else input, k, largest, sorted, lengths=lengths)


def test_lengths_with_more_winners_than_the_threads_can_sort():
    with pinned("topk", Block(warps=4)):
        check(torch.randn(2, 2500, device=DEVICE), 2100, by="abs", lengths=torch.tensor([700, 2400], device=DEVICE))


@pytest.mark.parametrize(
    ("dtype", "largest", "by", "worst"),
    [
        (torch.bfloat16, True, "value", -torch.inf),
        (torch.float64, False, "value", torch.inf),
        (torch.float32, True, "abs", 0),
        (torch.int64, True, "value", -(2**63)),
        (torch.uint8, False, "value", 255),
        (torch.int8, False, "abs", -128),
    ],
)
def test_unfilled_places_hold_the_worst_value(dtype, largest, by, worst):
    input = torch.ones(3, dtype=dtype, device=DEVICE)
    values, indices = topk(input, 2, largest=largest, by=by, lengths=torch.tensor(1, device=DEVICE))
    assert (values.tolist(), indices.tolist()) == ([1, worst], [0, -1])


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_lengths_broadcast_along_any_dim(dtype):
    input, lengths = torch.randn(2, 300, 3, device=DEVICE), torch.tensor([2, 0, 100], dtype=dtype, device=DEVICE)
    indices = topk(input, 4, dim=1, lengths=lengths).indices
    for column, length in enumerate(lengths.tolist()):
        expected = input[:, :length, column].topk(min(length, 4)).indices
        assert torch.equal(indices[:, :, column], torch.nn.functional.pad(expected, (0, 4 - min(length, 4)), value=-1))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only the interpreter's loads can be watched")
@each_algorithm
def test_nothing_past_a_length_is_read(case, monkeypatch):
    from triton.runtime import interpreter

    input, lengths, addresses = torch.randn(3, case.n - 3), torch.tensor([0, 3, case.n // 2 + 1]), set()
    load = interpreter.InterpreterBuilder.create_masked_load

    def watching(self, pointers, mask, *rest):
        addresses.update(pointers.data[mask.data].tolist())
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", watching)
    with pinned("topk", case.config):
        topk(input, case.k, lengths=lengths)
    was_read = torch.tensor([input.data_ptr() + 4 * at in addresses for at in range(input.numel())])
    assert torch.equal(was_read.view(input.shape), torch.arange(case.n - 3) < lengths[:, None])


@pytest.mark.parametrize("sorted", [True, False])
def test_unfilled_places_have_no_gradient(sorted):
    input = torch.randn(3, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)
    lengths = torch.tensor([0, 2, 5], device=DEVICE)

    def squared(x):
        return topk(x, 3, sorted=sorted, by="abs", lengths=lengths).values.add(1).square()

    assert torch.autograd.gradcheck(squared, input, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(squared, input, fast_mode=True)


def test_opcheck_and_vmap():
    input, lengths = torch.randn(2, 3, 9, device=DEVICE), torch.tensor([2, 7], device=DEVICE)
    arguments = (input.clone().requires_grad_(), 4, -1, True, True, "abs", lengths[:, None])
    torch.library.opcheck(torch.ops.triton_ops.topk.default, arguments)
    batched = torch.vmap(lambda x, length: topk(x, 4, lengths=length).indices)(input, lengths)
    assert torch.equal(batched, topk(input, 4, lengths=lengths[:, None]).indices)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": "magnitude"}, ValueError, "by must be one of 'value', 'abs', not 'magnitude'"),
        ({"lengths": [1, 2]}, TypeError, "lengths must be a Tensor, not list"),
        ({"lengths": torch.ones(2, device=DEVICE)}, NotImplementedError, "lengths has dtype torch.float32"),
        ({"lengths": torch.ones(3, dtype=torch.int32, device=DEVICE)}, RuntimeError, r"lengths has shape \[3\].*\[2\]"),
        ({"lengths": torch.ones(2, dtype=torch.int32, device="meta")}, RuntimeError, "lengths is on meta"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        topk(torch.zeros(2, 5, device=DEVICE), 2, **options)
