"""Strides, broadcasting, `out=`, and the plans behind them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import triton_ops
from tests.ops.elementwise.plans import plan_for
from tests.ops.elementwise.support import ON_GPU, assert_like_torch, check_op
from tests.support import DEVICE, assert_same_bits
from triton_ops.core.compilation import variant_of
from triton_ops.core.execution import bind
from triton_ops.core.memory import keys_of, spec_from
from triton_ops.ops.elementwise.configs import Flat, Tiled, traversal_of
from triton_ops.ops.elementwise.ir.values import Operand, Tier, apply
from triton_ops.ops.elementwise.kernels import functions
from triton_ops.ops.elementwise.plan import plan_elementwise


def randn(*shape, dtype=torch.float32, device=DEVICE):
    return torch.randn(shape, device=device).to(dtype)


LAYOUTS = {
    "dense": lambda new, m, n: (new(m, n), new(m, n)),
    "both-transposed": lambda new, m, n: (new(n, m).T, new(n, m).T),
    "row": lambda new, m, n: (new(m, n), new(n)),
    "column": lambda new, m, n: (new(m, 1), new(m, n)),
    "outer": lambda new, m, n: (new(m, 1), new(n)),
    "transposed": lambda new, m, n: (new(m, n), new(n, m).T),
    "batch-transposed": lambda new, m, n: (new(2, m, n), new(2, n, m).mT),
    "stepped-transposed": lambda new, m, n: (new(m, n), new(n, 2 * m)[:, ::2].T),
    "halves": lambda new, m, n: new(m, 2 * n).chunk(2, dim=1),
    "padded-rows": lambda new, m, n: (new(m, n + 1)[:, :n], new(m, n)),
    "shifted": lambda new, m, n: (new(m * n + 1)[1:], new(m * n)),
    "stepped": lambda new, m, n: (new(m * n, 3)[:, 0], new(m * n)),
    "channels-last-bias": lambda new, m, n: (new(2, m, 3, n).permute(0, 3, 1, 2), new(n, 1, 1)),
    "mixed-formats": lambda new, m, n: (new(2, m, 3, n).permute(0, 3, 1, 2), new(2, n, m, 3)),
    "expanded": lambda new, m, n: (new().expand(m, n), new(n).expand(m, n)),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_layouts(layout, dtype):
    for m, n in [(80, 96), (67, 71), *([(1024, 2048), (1001, 2051)] if ON_GPU else [])]:
        check_op("sub", *LAYOUTS[layout](lambda *shape: randn(*shape).mul(40).to(dtype), m, n))


@each_layout
def test_one_launch_that_no_new_size_compiles_again(layout):
    variants = set()
    for m, n in [(2, 8), (33, 40), (64, 64), (1000, 8184), (8192, 8192), (8191, 8191), (5, 3)]:
        if layout != "halves" or n % 8 == 0:  # otherwise the second half starts off a 16-byte boundary
            plan = plan_for("add", *LAYOUTS[layout](lambda *shape: torch.empty(shape, device="meta"), m, n))
            assert (len(plan.steps), plan.scratch_bytes) == (1, 0)
            variants.add(variant_of(plan.steps[0]))
    assert len(variants) == 1


def test_operands_that_disagree_are_tiled_unless_an_axis_is_tiny():
    wide, narrow = (torch.empty(n, 2**16, device="meta") for n in (512, 3))
    assert isinstance(plan_for("add", wide, wide.T.contiguous().T).config, Tiled)
    assert isinstance(plan_for("add", narrow, narrow.T.contiguous().T).config, Flat)


@st.composite
def strided_operand(draw, shape):
    shape = [size if draw(st.integers(0, 3)) else 1 for size in shape][draw(st.integers(0, 1)) :]
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in shape]
    stored = randn(*(shape[axis] * steps[axis] for axis in order)).permute(
        [order.index(at) for at in range(len(shape))]
    )
    return stored[tuple(slice(None, None, step) for step in steps)]


@settings(max_examples=60)
@given(data=st.data(), shape=st.lists(st.integers(0, 5), max_size=5))
def test_any_rank_and_strides(data, shape):
    a, b, c = (data.draw(strided_operand(shape)) for _ in range(3))
    check_op("sub", a, b)
    check_op("where", a > 0, b, c)


@pytest.mark.parametrize("shape", [(2, 1, 3, 3), (2, 3, 1, 1), (1, 4, 2, 2)])
def test_channels_last_with_axes_of_size_one(shape):
    a = torch.empty(shape, device=DEVICE, memory_format=torch.channels_last).normal_()
    check_op("mul", a, a)
    check_op("mul", a, 2)


@pytest.mark.parametrize("config", [Flat(block=256, warps=1), Tiled(width=16, height=32, warps=2)], ids=str)
def test_the_engine_takes_any_number_of_operands_and_results(config):
    inputs = [randn(40, 24), randn(24, 40).T, randn(24), randn(40, 1), randn()]
    memory = torch.full((2, 42, 32), torch.nan, device=DEVICE)
    results = [memory[0, 1:41, 4:28], memory[1].view(32, 42).T[1:41, 4:28]]
    a, b, c, d, e = (Operand(torch.float32, Tier.TENSOR, position, "", False) for position in range(5))
    shared = apply(functions.mul, a, b)
    values = [apply(functions.add, shared, c), apply(functions.sub, apply(functions.maximum, shared, d), e)]

    traversal = traversal_of(dict(enumerate(values, 5)), list(map(spec_from, keys_of(inputs + results))))
    bind(plan_elementwise(traversal, config), DEVICE)(*inputs, *results)

    a, b, c, d, e = inputs
    assert_same_bits(results[0], a * b + c)
    assert_same_bits(results[1], torch.maximum(a * b, d) - e)
    assert memory.isnan().sum() == memory.numel() - 2 * 40 * 24


def test_a_lazily_negated_view():
    negated = torch.randn(5, dtype=torch.complex64, device=DEVICE).conj().imag
    check_op("add", negated, 1)


class TestOut:
    def test_in_place_bumps_the_version(self):
        a, b = randn(50, 70), randn(70, 50).T
        expected, version = a + b, a._version
        assert triton_ops.add(a, b, out=a) is a
        assert_same_bits(a, expected)
        assert a._version > version

    def test_one_half_into_the_other(self):
        both = randn(30, 100)
        expected = torch.cat([both[:, :50] * both[:, 50:], both[:, 50:]], dim=1)
        triton_ops.mul(both[:, :50], both[:, 50:], out=both[:, :50])
        assert_same_bits(both, expected)

    @pytest.mark.parametrize(
        ("name", "dtype", "out_dtype"),
        [
            ("mul", torch.bfloat16, torch.float32),
            ("mul", torch.int32, torch.int8),
            ("gt", torch.float32, torch.float16),
        ],
        ids=str,
    )
    def test_casts_after_rounding(self, name, dtype, out_dtype):
        a, b = randn(2, 100).mul(30).to(dtype)
        ours, theirs = torch.empty(2, 100, dtype=out_dtype, device=DEVICE)
        assert_like_torch(triton_ops.binary(name, a, b, out=ours), getattr(torch, name)(a, b, out=theirs))

    def test_is_resized_to_the_operands_layout(self):
        a = randn(3, 4).T
        assert_like_torch(triton_ops.add(a, 1, out=randn(0)), torch.add(a, 1, out=randn(0)))
        with pytest.warns(UserWarning, match=r"resized from \[2\] to \[4, 3\]"):
            assert_like_torch(triton_ops.add(a, 1, out=randn(2)), a + 1)

    def test_where_and_select(self):
        a = randn(20)
        assert_like_torch(triton_ops.where(a > 0, a, 0.0, out=randn(20)), a.relu())
        assert_like_torch(triton_ops.select("gt", a, 0, a, 0, out=a.clone()), a.relu())

    @pytest.mark.parametrize(
        ("call", "error", "message"),
        [
            (lambda x: triton_ops.add(x[1:], 1, out=x[:-1]), RuntimeError, "out and a overlap in part"),
            (lambda x: triton_ops.add(x, x.T, out=x), RuntimeError, "out and b overlap in part"),
            (lambda x: triton_ops.add(x, x[0], out=x), RuntimeError, "out and b overlap in part"),
            (lambda x: triton_ops.add(x, 1, out=x[0].expand(3, 3)), RuntimeError, "out is expanded"),
            (lambda x: triton_ops.add(x, randn(2, 3, 3), out=x), RuntimeError, "doesn't match the broadcast shape"),
            (lambda x: triton_ops.add(x, 1, out=x.view(torch.int32)), RuntimeError, "can't be cast"),
            (lambda x: triton_ops.where(x > 0, x.half(), 1, out=x), RuntimeError, "can't be cast"),
            (lambda x: triton_ops.add(x.to("meta"), 1, out=x), RuntimeError, "out must be on meta"),
            (lambda x: triton_ops.add(randn(3, 3).requires_grad_(), 1, out=x), RuntimeError, "requires grad"),
            (lambda x: triton_ops.add(x, 1, out=[x]), TypeError, "out must be a Tensor"),
        ],
    )
    def test_a_bad_one_is_refused_untouched(self, call, error, message):
        x = randn(3, 3)
        before = x.clone()
        with pytest.raises(error, match=message):
            call(x)
        assert_same_bits(x, before)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    a = torch.randint(-128, 128, (2**31 + 256,), dtype=torch.int8, device=DEVICE)
    rows = a.view(-1, 256)
    for operands in ((a, 3), (rows, rows[0]), (rows, a.view(256, -1).T)):
        assert torch.equal(triton_ops.add(*operands), torch.add(*operands))
