"""The smooth activations, `lerp`, and the functions for NaNs and infinities."""

import pytest
import torch
from torch.nn.functional import gelu, logsigmoid, softplus

from tests.ops.elementwise.fuse.support import check_fused, gradients_of, noise
from tests.ops.elementwise.support import ON_GPU
from tests.support import DEVICE, FLOAT_DTYPES, special_values
from triton_ops import fuse

pytestmark = pytest.mark.filterwarnings("error:fuse")
each_float = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)

SMOOTH = {
    "expm1": lambda x, y: torch.expm1(x),
    "log1p": lambda x, y: x.abs().log1p(),
    "erf": lambda x, y: x.erf(),
    "softplus": lambda x, y: softplus(x),
    "softplus with options": lambda x, y, beta=3.0: softplus(x, beta, threshold=2),
    "logsigmoid": lambda x, y: logsigmoid(x),
    "gelu": lambda x, y: gelu(x),
    "gelu by tanh": lambda x, y: gelu(x, approximate="tanh"),
    "lerp by numbers": lambda x, y, weight=0.3: x.lerp(y, weight).lerp(y, 0.8),
    "lerp": lambda x, y: torch.lerp(x.detach(), y, x),
}
each_smooth = pytest.mark.parametrize("function", SMOOTH.values(), ids=SMOOTH)


@each_float
@pytest.mark.parametrize("name", SMOOTH)
def test_values_and_gradients_are_torchs(name, dtype):
    """On a GPU to 2 ulp. The tails of gelu cancel, so there the ulp is the input's; on the CPU, so do others'."""
    x, y = ((noise(5000 if ON_GPU else 300, dtype=dtype) * 3).detach().requires_grad_() for _ in range(2))
    ours, theirs, grad = fuse(SMOOTH[name])(x, y), SMOOTH[name](x, y), torch.ones_like(x)
    eps, wide_eps = (torch.finfo(each).eps for each in (dtype, torch.promote_types(dtype, torch.float32)))
    slack = wide_eps * x.detach().double().abs().clamp(min=1) * (2 * name.startswith("gelu") if ON_GPU else 8)
    results = [(each, *torch.autograd.grad(each, (x, y), grad, materialize_grads=True)) for each in (ours, theirs)]
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        error = (actual.double() - expected.double()).abs().masked_fill(actual == expected, 0)  # as infinities may be
        assert (error <= 2 * eps * expected.double().abs().clamp(min=torch.finfo(dtype).tiny) + slack).all()


@each_smooth
def test_tiny_huge_and_special_values(function):
    x = torch.tensor([1e-20, -1e-20, 0, 30, -30, 100, -100, torch.nan], device=DEVICE)
    torch.testing.assert_close(fuse(function)(x, -x), function(x, -x), rtol=1e-6, atol=1e-37, equal_nan=True)


@each_smooth
def test_second_derivatives_and_forward_mode(function):
    arguments = noise(2, dtype=torch.float64), noise(2, dtype=torch.float64)

    def derivatives(function):
        first = [each for each in gradients_of(function(*arguments), arguments, create_graph=True) if each is not None]
        second = gradients_of([each * arguments[0] for each in first], arguments)
        return second, torch.func.jvp(function, arguments, arguments)

    torch.testing.assert_close(derivatives(fuse(function)), derivatives(function))


@each_float
def test_nans_and_infinities(dtype):
    def function(x, low):
        return x.nan_to_num(), torch.nan_to_num(x, 2, neginf=low), x.isfinite(), torch.isinf(x), x.isnan()

    check_fused(function, special_values(dtype).to(DEVICE).requires_grad_(), -1e9)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32], ids=str)
def test_integers(dtype):
    check_fused(lambda x: (x.nan_to_num(), x.isfinite(), x.isinf(), x.isnan()), noise(9, dtype=dtype))
    torch.testing.assert_close(fuse(torch.expm1)(x := noise(9, dtype=dtype)), x.expm1())


def test_the_modules_work_too():
    layers, x = (torch.nn.GELU("tanh"), torch.nn.Softplus(2), torch.nn.LogSigmoid()), noise(9)
    torch.testing.assert_close(fuse(lambda x: [each(x) for each in layers])(x), [each(x) for each in layers])


@pytest.mark.gpu
@each_smooth
def test_autocast_gives_torchs_dtypes(function):
    x = noise(9, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(fuse(function)(x, x + 1), function(x, x + 1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: gelu(x, approximate="fast"), "gelu: approximate must be 'none' or 'tanh'"),
        (lambda x: gelu(x.int()), "gelu: the operand has dtype torch.int32"),
        (lambda x: x.lerp(x.double(), 0.5), "lerp: end has dtype torch.float64"),
        (lambda x: x.lerp(x, x.double()), "lerp: weight has dtype torch.float64"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(RuntimeError, match=message):
        fuse(function)(noise(3))
