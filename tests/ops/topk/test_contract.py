"""The public function: its order, its arguments and its errors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.ops.topk.support import assert_matches_oracle
from tests.support import DEVICE, REAL_DTYPES, assert_same_bits, run_python, special_values
from triton_ops import topk
from triton_ops.ops.topk import reference


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def test_returns_torchs_named_tuple():
    result = topk(tensor([1.0, 5.0, 3.0]), 2)
    assert isinstance(result, torch.return_types.topk)
    assert (result.values.tolist(), result.indices.tolist()) == ([5, 3], [1, 2])


def test_ties_go_to_the_lowest_index_and_k_only_extends_the_result():
    for k in range(7):
        assert topk(tensor([3, 2, 3, 2, 1, 1]), k).indices.tolist() == [0, 2, 1, 3, 4, 5][:k]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("n", [8, 100, 20000])
def test_a_row_of_one_special_value(n, value):
    assert topk(torch.full((n,), value, device=DEVICE), 8).indices.tolist() == list(range(8))


def test_nans_of_both_signs_rank_above_infinity():
    bits = [0x3F800000, 0xFFC00000, 0x7F800000, 0x7FC00000, 0]
    input = torch.from_numpy(np.array(bits, dtype=np.uint32).view(np.float32)).to(DEVICE)
    values, indices = topk(input, 3)
    assert indices.tolist() == [1, 3, 2]
    assert_same_bits(values, input[indices])


def test_negative_zero_ties_with_zero_and_keeps_its_sign():
    values, indices = topk(tensor([-0.0, 0.0, -1.0]), 1)
    assert (indices.item(), values.signbit().item()) == (0, True)


def test_unsorted_is_in_index_order():
    assert topk(tensor([4.0, 1.0, 9.0, 7.0]), 3, sorted=False).indices.tolist() == [0, 2, 3]


def test_scores_in_a_narrow_range():
    input = torch.empty(33 if DEVICE.type == "cuda" else 3, 16385, device=DEVICE).uniform_(1.0, 1.245)
    assert_matches_oracle(topk(input, 2048), input, 2048)


def test_a_long_row_that_is_mostly_masked():
    input = torch.full((1, 255616), -torch.inf, dtype=torch.float16, device=DEVICE)
    input[0, torch.randperm(255616)[:100]] = torch.randn(100, dtype=torch.float16, device=DEVICE)
    assert_matches_oracle(topk(input, 129), input, 129)


def test_checkpointing_recomputes_the_same_indices():
    seen = []

    def route(logits):
        values, indices = topk(logits, 6)
        seen.append(indices)
        return values.exp()

    rows = 4096 if DEVICE.type == "cuda" else 16
    logits = torch.randint(4, (rows, 128), device=DEVICE).bfloat16().requires_grad_()
    checkpoint(route, logits, use_reentrant=False).sum().backward()
    assert len(seen) == 2
    assert torch.equal(*seen)
    assert_matches_oracle((logits.gather(1, seen[0]), seen[0]), logits, 6)


@pytest.mark.parametrize(("shape", "k", "dim"), [((10, 5), 0, 1), ((0, 5), 3, 1), ((3, 0), 0, 1), ((2, 0, 4), 2, 0)])
def test_empty_results(shape, k, dim):
    input = torch.zeros(shape, device=DEVICE)
    assert_matches_oracle(topk(input, k, dim), input, k, dim)


@pytest.mark.parametrize("k", [0, 1])
@pytest.mark.parametrize("dim", [0, -1])
def test_a_0d_input_comes_back_as_in_torch(k, dim):
    values, indices = topk(tensor(2.5), k, dim)
    assert (values.shape, values.item(), indices.shape, indices.item()) == ((), 2.5, (), 0)


@settings(max_examples=25)
@given(data=st.data())
def test_any_rank_and_strides(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    cuts = tuple(slice(data.draw(st.integers(0, 1)), None, data.draw(st.integers(1, 2))) for _ in shape)
    order = data.draw(st.permutations(range(len(shape))))
    input = torch.randint(5, [size + 1 for size in shape], device=DEVICE).float()[cuts].permute(order)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    k = data.draw(st.integers(0, input.shape[dim]))
    result = topk(input, k, dim)
    assert_matches_oracle(result, input, k, dim)
    assert all(part.is_contiguous() for part in result)


def test_a_lazily_negated_view():
    input = torch.randn(3, 9, dtype=torch.complex64, device=DEVICE).conj().imag
    assert input.is_neg()
    assert_matches_oracle(topk(input, 2), input.resolve_neg(), 2)


def test_k_may_be_any_kind_of_integer():
    for k in (np.int64(2), torch.tensor(2)):
        assert topk(tensor([1, 3, 2]), k).indices.tolist() == [1, 2]


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("largest", [True, False])
def test_the_reference_keeps_the_contract(dtype, largest):
    specials = special_values(dtype)
    input = specials[torch.randint(len(specials), (5000, 3))].to(DEVICE)
    for sorted in (True, False):
        assert_matches_oracle(reference.topk(input, 3000, 0, largest, sorted), input, 3000, 0, largest, sorted)


def test_cpu_tensors_need_no_interpreter_and_no_command_line_library():
    script = """
import sys, torch, triton_ops
print(triton_ops.topk(torch.tensor([3, 2, 3, 9]), 3).indices.tolist(), {"typer", "rich"} & set(sys.modules))
"""
    result = run_python("-c", script)
    assert result.stdout == "[3, 0, 2] set()\n", result.stderr


class TestOut:
    @pytest.fixture
    def input(self):
        return torch.randn(4, 10, device=DEVICE)

    @staticmethod
    def pair(*shape):
        return torch.empty(shape, device=DEVICE), torch.empty(shape, dtype=torch.int64, device=DEVICE)

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("shape", [(4, 3), (0,)])
    def test_is_filled_and_returned(self, input, shape):
        out = self.pair(*shape)
        result = topk(input, 3, out=out)
        assert result.values is out[0]
        assert result.indices is out[1]
        assert_matches_oracle(out, input, 3)

    def test_keeps_its_strides(self, input):
        out = [part.T for part in self.pair(3, 4)]
        topk(input, 3, out=out)
        assert out[0].stride() == (1, 4)
        assert_matches_oracle(out, input, 3)

    def test_warns_when_resized(self, input):
        with pytest.warns(UserWarning, match=r"resized from \[2\] to \[4, 3\]"):
            assert_matches_oracle(topk(input, 3, out=self.pair(2)), input, 3)

    def test_may_overlap_the_input(self, input):
        before = input.clone()
        assert_matches_oracle(topk(input, 10, out=(input, self.pair(4, 10)[1])), before, 10)

    @pytest.mark.parametrize(
        ("spoil", "error", "message"),
        [
            (lambda values, indices: values, TypeError, "tuple of two tensors"),
            (lambda values, indices: (values, None), TypeError, "tuple of two tensors"),
            (lambda values, indices: (values.half(), indices), RuntimeError, r"out\[0\].*float32.*float16"),
            (lambda values, indices: (values, indices.int()), RuntimeError, r"out\[1\].*int64.*int32"),
            (lambda values, indices: (values, indices.to("meta")), RuntimeError, r"out\[1\].*on meta"),
            (lambda values, indices: (values, indices[:1].expand(4, 3)), RuntimeError, r"out\[1\].*expanded"),
            (lambda values, indices: (values.requires_grad_(), indices), RuntimeError, "requires grad"),
        ],
    )
    def test_a_bad_one_is_refused_untouched(self, input, spoil, error, message):
        values, indices = (part.fill_(7) for part in self.pair(4, 3))
        with pytest.raises(error, match=message):
            topk(input, 3, out=spoil(values, indices))
        assert (values == 7).all()
        assert (indices == 7).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x: (x, 16), RuntimeError, "k = 16 .* n = 8"),
        (lambda x: (x, -1), RuntimeError, "k = -1 .* n = 8"),
        (lambda x: (x[0], 2), RuntimeError, "k = 2 .* n = 1"),
        (lambda x: (x, 1, 1), IndexError, "dim = 1 .* -1 to 0"),
        (lambda x: (x, 1, -2), IndexError, "dim = -2"),
        (lambda x: (x, 2.0), TypeError, "k must be an int, not float"),
        (lambda x: (x, True), TypeError, "k must be an int, not bool"),
        (lambda x: (x, 1, None), TypeError, "dim must be an int"),
        (lambda x: (x, 1, 0, 1), TypeError, "largest must be a bool"),
        (lambda x: (x, 1, 0, True, "no"), TypeError, "sorted must be a bool"),
        (lambda x: (x.tolist(), 1), TypeError, "input must be a Tensor, not list"),
        (lambda x: (x.bool(), 1), RuntimeError, "dtype torch.bool"),
        (lambda x: (x.cfloat(), 1), RuntimeError, "dtype torch.complex64"),
        (lambda x: (x.to(torch.float8_e5m2), 1), RuntimeError, "dtype torch.float8_e5m2"),
        (lambda x: (x.to_sparse(), 1), RuntimeError, "dense tensor"),
    ],
)
def test_bad_arguments(arguments, error, message):
    input = torch.arange(8.0, device=DEVICE)
    topk(input, 1), topk(input, 2)  # a cached plan must not let its look-alikes through
    with pytest.raises(error, match=message):
        topk(*arguments(input))
