"""Ways to run a training op under a chosen config, on inputs that would show a stray read."""

import contextlib

import torch

from tests.support import DEVICE
from triton_ops import pin_config
from triton_ops.tuning.data import DATA_KINDS, make_input
from triton_ops.tuning.space import encode


def pinned(op, config):
    """`config` is as `pin_config` takes it, or else one of top-k's own."""
    if config is None:
        return contextlib.nullcontext()
    return pin_config(op, config if isinstance(config, dict) else encode(config))


def config_of(algorithm, **fields):
    return {"algorithm": algorithm, **fields}


def hard_rows(n, dtype=torch.float32):
    """One row of each kind of data."""
    return torch.cat([make_input(kind, (1, n), dtype, -1, DEVICE) for kind in DATA_KINDS])


LAYOUTS = {
    "odd-length": lambda x, n: x[: 3 * (n - 1)].view(3, n - 1),
    "offset": lambda x, n: x[1 : 2 * n + 1].view(2, n),
    "gaps-between-rows": lambda x, n: x[: 4 * n].view(2, 2 * n)[:, 5 : n - 2],
    "shifted-batch": lambda x, n: x[: 6 * n].view(2, 3, n)[:, :-1],
    "every-other": lambda x, n: x[: 2 * n : 2],
    "transposed": lambda x, n: x[: 3 * n].view(n, 3).T,
    "permuted": lambda x, n: x[: 6 * n].view(2, 3, n).transpose(0, 1),
    "expanded-batch": lambda x, n: x[:n].expand(2, n),
}


def laid_out(layout, n, dtype=torch.float32):
    """Rows along the last dimension. All that lies beside them is NaN, which outranks and spoils everything."""
    memory = torch.full((6 * n,), torch.nan, dtype=dtype, device=DEVICE)
    used = LAYOUTS[layout](torch.arange(6 * n, device=DEVICE), n).unique()
    memory[used] = torch.randn(len(used), device=DEVICE).round(decimals=1).to(dtype)
    return LAYOUTS[layout](memory, n)


def with_gradient(function, input, grads):
    """The results of `function`, and the gradient that `grads` for the first of them give the input."""
    input = input.detach().requires_grad_()
    results = function(input)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    return *results, *torch.autograd.grad(results[: len(grads)], input, grads)


def assert_close(actual, expected):
    """To float32's rounding, or to one rounding in a shorter dtype."""
    rtol = max(1e-5, torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=rtol, atol=2e-6, equal_nan=True)


def assert_softmax_term_close(gradient, expected, logits, indices, temperature=1):
    """Away from the indices a gradient is as small as its probability, so the absolute tolerance shrinks with that."""
    limits, probabilities = torch.finfo(gradient.dtype), (logits.double() / temperature).softmax(-1)
    allowed = max(1e-5, limits.eps) * expected.abs() + 2e-6 * probabilities + max(limits.tiny * limits.eps, 1e-44)
    assert not ((gradient - expected).abs() > allowed).scatter(-1, indices.long(), False).any()
