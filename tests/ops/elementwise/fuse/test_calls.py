"""What a fused function takes, returns and refuses, and what a call costs."""

import collections
import math
import types
from math import log

import numpy as np
import pytest
import torch

import triton_ops
from tests.ops.elementwise.fuse.support import check_fused, clipped_loss, gradients_of, loss_arguments, noise
from tests.ops.elementwise.support import assert_like_torch
from tests.support import DEVICE, run_python
from triton_ops import fuse
from triton_ops.core import entry, execution
from triton_ops.core.compilation import variant_of

Pair = collections.namedtuple("Pair", "first second")
SETTINGS = types.SimpleNamespace(scale=None)


@pytest.fixture
def launches(monkeypatch):
    """The binary of each launch that a chain makes."""

    def spying(bind):
        def bind_and_count(plan, *rest):
            run = bind(plan, *rest)
            return lambda *operands: (made.extend(map(variant_of, plan.launches)), run(*operands))[1]

        return bind_and_count

    made = []
    monkeypatch.setattr(execution, "bind", spying(execution.bind))
    entry.drop_plans()
    yield made
    entry.drop_plans()


def test_one_launch_each_way_and_no_new_binary_for_new_sizes_or_numbers(launches):
    fused = fuse(clipped_loss)
    for shape, eps in [((4, 16), 0.2), ((1, 1), 0.0), ((7, 333), 1), ((16,), 0.35)]:
        arguments = (*loss_arguments(*shape)[:4], eps)
        ours, theirs = fused(*arguments), clipped_loss(*arguments)
        torch.testing.assert_close((ours, gradients_of(ours, arguments)), (theirs, gradients_of(theirs, arguments)))
    assert (len(launches), len(set(launches))) == (8, 2)


def test_keywords_defaults_and_numpy_numbers_share_a_binary(launches):
    def function(x, scale=0.5, *, shift=1.0):
        return np.float32(2) * x * scale + shift

    fused, x = fuse(function), noise(5).detach()
    for arguments, keywords in [((x,), {}), ((x, 3.0), {}), ((), {"shift": 2.0, "x": x}), ((x, np.float64(0.1)), {})]:
        assert_like_torch(fused(*arguments, **keywords), function(*arguments, **keywords))
    assert len(set(launches)) == 1
    assert (fused.__name__, fused.__wrapped__) == ("function", function)


def test_python_computes_with_the_numbers_and_may_branch_on_them():
    traces = 0

    def function(x, beta, n, mask=None, dtype=torch.float32):
        nonlocal traces
        traces += 1
        for _ in range(n):
            x = x * ((-2) ** n / math.sqrt(beta + 1))
        if beta > 0:
            x = x + log(max(beta, 0.25))
        return (x if mask is None else x * mask).to(dtype)

    fused, x = fuse(function), noise(9)
    calls = [(0.5, 1), (0.0, 1), (0.7, 1), (0.1, 1), (0.0, 1), (0.5, 2), (0.5, 1, x > 0, torch.float16), (0.6, 2)]
    results = [fused(x, *call) for call in calls]
    assert traces == 5
    for result, call in zip(results, calls, strict=True):
        assert_like_torch(result, function(x, *call))


def test_the_function_can_ask_what_its_arguments_are():
    def function(x, weight):
        if isinstance(weight, int):
            return x + weight
        return x * weight if torch.is_tensor(weight) and isinstance(x, torch.Tensor) else x - weight

    for weight in (2, 2.0, noise(5)):
        check_fused(function, noise(5), weight)
    assert "isinstance" not in globals()


def test_a_number_whose_type_depends_on_its_value():
    fused, x = fuse(lambda x, n: x * 2**n), noise(5, dtype=torch.int32)
    for n in (1, -1, 2):
        assert_like_torch(fused(x, n), x * 2**n)


def test_a_captured_number_that_changes_is_noticed(monkeypatch):
    class Layer:
        slope = 1

        def activate(self, x):
            return x * self.slope + helper(x)

    def helper(x):
        return x * (SETTINGS.scale or 9) + shift

    layer, x, shift = Layer(), noise(5).detach(), 0
    fused = fuse(layer.activate)
    for layer.slope, scale, shift in [(1, None, np.int64(0)), (3, None, 0), (3, 5.0, 0), (3, 5.0, 7)]:  # noqa: B007
        monkeypatch.setattr(SETTINGS, "scale", scale)
        assert_like_torch(fused(x), layer.activate(x))


def test_a_fused_function_inside_another_joins_its_kernel(launches):
    inner = fuse(lambda x, *, scale: x * scale)
    fused, x = fuse(lambda x, n: inner(x, scale=n) - inner(x + 1, scale=3)), noise(5)
    assert_like_torch(fused(x, 2), x * 2 - (x + 1) * 3)
    assert len(launches) == 1


def test_results_keep_their_structure(launches):
    x = noise(5)
    result = fuse(lambda x, n: {"pair": Pair(y := x * 2, y), "rest": [x, None, n + 1, 0.0, torch.ones_like(x)]})(x, 1)
    assert result["pair"].first is result["pair"].second
    assert result["rest"][0] is x
    assert (result["rest"][1:4], result["rest"][4].tolist(), len(launches)) == ([None, 2, 0.0], [1] * 5, 1)
    assert fuse(lambda x: x.float())(x) is x
    assert fuse(lambda x: (-x,))(x)[0].tolist() == (-x).tolist()
    check_fused(lambda x: torch.full_like(x, 3), x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_0d_and_empty_tensors(shape):
    check_fused(lambda a, b: torch.where(a > b, a * b, a - b), noise(*shape), noise(*shape))


def test_views_meta_tensors_and_inference_mode():
    def function(a, b):
        return torch.where(a > b, a * b, a - b)

    base = noise(40, 41).detach()
    check_fused(function, base[:, 1:].requires_grad_(), base[:, :40].T.requires_grad_())
    check_fused(function, torch._neg_view(base), base[0].expand(40, 41))
    assert fuse(function)(base.to("meta"), base[0].to("meta")).shape == (40, 41)
    with torch.inference_mode():
        check_fused(function, base * 2, base)


def test_a_tile_with_results_that_are_computed_from_each_other():
    def function(a, b):
        wide = (a + 1).float()
        difference = wide - b
        return difference - wide, difference, difference / wide

    check_fused(function, noise(70, 72, dtype=torch.bfloat16), noise(72, 70, dtype=torch.bfloat16).detach().T)


def test_a_0d_cpu_tensor_is_computed_with_on_the_cpu_as_in_eager_torch():
    def function(x, temperature):
        return x / (temperature * temperature + 1), temperature * 3

    check_fused(function, noise(99, dtype=torch.bfloat16).detach(), torch.tensor(0.7))
    check_fused(function, noise(99, dtype=torch.float64), torch.tensor(0.7, requires_grad=True), tolerance=1e-6)


def test_cpu_tensors_need_no_interpreter():
    script = """if True:
        import torch
        from tests.ops.elementwise.fuse.support import DEVICE, check_fused, noise, random_function
        for seed in range(40):
            tensors = [noise(9, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.int32, torch.bool)]
            function, oracle = random_function(seed, (*tensors, 0.3), length=12)
            check_fused(function, *tensors, 0.3, oracle=oracle)
    """
    result = run_python("-c", script, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr


def assign(x):
    x[x > 0] = 0


def add_to_argument(x):
    x += 1


def never_ends(x):
    while True:
        x = x + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(), r"Tensor\.mean\. Do it outside"),
        (lambda x: torch.sum(x, 0), r"sum\. Do it outside"),
        (lambda x: torch.max(x), "max as a reduction"),
        (lambda x: x.min(dim=0), "min as a reduction"),
        (lambda x: torch.nn.functional.softmax(x, 0), "softmax"),
        (lambda x: torch.sin(x), "sin"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x[0], "indexing"),
        (lambda x: x / x.shape[0], r"Tensor\.shape"),
        (lambda x: x / len(x), r"len\(\) of a tensor"),
        (lambda x: torch.where(x > 0), "where with these arguments"),
        (lambda x: x if x > 0 else -x, r"a Python `if`.* Use torch\.where"),
        (lambda x: math.exp(x), r"math\.exp of a tensor\. Use torch"),
        (lambda x: x.to("cpu"), "a cast to 'cpu'"),
        (lambda x: x + torch.ones(3), "a tensor that is no argument.* Pass it in"),
        (lambda x: torch.ones(3) * x, "a tensor that is no argument"),
        (lambda x: torch.add(x, x, out=x), "add with these arguments.*out"),
        (lambda x: triton_ops.add(x, x, out=x), "out= in add"),
        (lambda x: triton_ops.topk(x, 1), "topk"),
        (lambda x: x.float().mul_(2), "a change in place to an argument"),
        (lambda x: (x * 2).detach().mul_(2), "a change in place"),
        (add_to_argument, "a change in place to an argument"),
        (assign, "assignment to an index. Use masked_fill"),
        (never_ends, "more than 256"),
    ],
)
def test_what_is_not_supported_is_named_with_what_to_do(function, message):
    x = noise(3).detach()
    before = x.clone()
    with pytest.raises(NotImplementedError, match=f"fuse does not support {message}"):
        fuse(function)(x)
    assert torch.equal(x, before)


def test_bad_arguments_are_named():
    @fuse
    def blend(x, weight):
        return x * weight

    x = noise(3)
    for weight, kind, message in [
        ([1], TypeError, "blend: weight must be a Tensor or a number, not list"),
        ("2", TypeError, "mul: b must be a Tensor or a number, not str"),
        (1j, NotImplementedError, "weight is complex"),
        (x.to(torch.complex64), NotImplementedError, "weight has dtype torch.complex64"),
        (x.detach().to_sparse(), NotImplementedError, "weight must be a dense tensor"),
        (x.to("meta"), RuntimeError, "weight is on meta"),
        (noise(4), RuntimeError, r"blend: mul: .* do not broadcast.* x of shape \[3\], weight of shape \[4\]"),
    ]:
        with pytest.raises(kind, match=message):
            blend(x, weight)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'weight'"):
        blend(x)
    with pytest.raises(TypeError, match="fuse: fn must be a function, not int"):
        fuse(3)
    with pytest.raises(TypeError, match="must return tensors"):
        fuse(lambda x: types.SimpleNamespace(y=x))(x)


def test_steps_refuse_what_torch_refuses():
    half = noise(3, dtype=torch.float16)
    for function, message in [
        (lambda x, n: x.masked_fill(x > 0, n), "masked_fill: value = .* without overflow"),
        (lambda x, n: x.masked_fill(x, 0), "masked_fill: mask must be a bool tensor"),
        (lambda x, n: x.masked_fill(x > 0, x), "masked_fill: value must be a number or a 0-d tensor"),
        (lambda x, n: -(x > 0), "neg: the operand is bool"),
        (lambda x, n: ~x, "~: the operand is a float"),
        (lambda x, n: x.sub(x, alpha=x), "sub: alpha must be a number"),
        (lambda x, n: x.int().div_(2), "can't be cast to torch.int32"),
        (lambda x, n: x.clamp(), "clamp: at least one"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            fuse(function)(half, -1e9)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**31 + 256, dtype=torch.int8, device=DEVICE)
    x[-1] = -3
    result = fuse(lambda x: torch.where(x < 0, -x, x - 1))(x)
    assert (result[-1].item(), result[:-1].any().item()) == (3, False)
