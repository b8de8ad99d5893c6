"""torch's own inputs for the ops that it has too, its errors, and its checks of a registered op."""

import pytest
import torch

import triton_ops
from tests.ops.thresholds.support import tensor
from tests.support import DEVICE
from triton_ops import kthvalue, median, quantile, top_p_mask, topk_mask


@pytest.mark.parametrize("name", ["kthvalue", "median", "nanmedian", "quantile", "nanquantile"])
def test_opinfo_values_and_gradients(name):
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds, so not while collecting

    info = next(each for each in op_db if each.name == name)
    samples = list(info.sample_inputs_func(info, str(DEVICE), torch.float32, True))
    assert len(samples) >= 10
    for sample in samples[:: 1 if DEVICE.type == "cuda" or "quantile" not in name else 5]:
        found = []
        for module in (triton_ops, torch):
            results = getattr(module, name)(sample.input, *sample.args, **sample.kwargs)
            values = results if torch.is_tensor(results) else results.values
            found.append((results, torch.autograd.grad(values.square().sum(), sample.input)))
        torch.testing.assert_close(*found)


SHARED_ERRORS = [
    (lambda m, x: m.kthvalue(x, 0), "k = 0 is out of range"),
    (lambda m, x: m.kthvalue(x, 4), "n = 3 elements along dim 1"),
    (lambda m, x: m.kthvalue(x, 1.5), "k must be an int"),
    (lambda m, x: m.kthvalue(x, 1, 2), "dim = 2 is out of range"),
    (lambda m, x: m.kthvalue(x[:, :0], 1), "no elements along dim 1"),
    (lambda m, x: m.median(x[:0], 0), "no elements along dim 0"),
    (lambda m, x: m.median(x, 0, "yes"), "keepdim must be a bool"),
    (lambda m, x: m.median([1, 2]), "input must be a Tensor"),
    (lambda m, x: m.nanmedian(x[:0], 0), "nanmedian: input has no elements"),
    (lambda m, x: m.nanquantile(x, -1), "nanquantile: q must be from 0 to 1"),
    (lambda m, x: m.quantile(x, 1.01), "q must be from 0 to 1, but it is 1.01"),
    (lambda m, x: m.quantile(x, torch.nan), "q must be from 0 to 1"),
    (lambda m, x: m.quantile(x.cpu(), torch.tensor([0.5, -2])), "it holds -2"),
    (lambda m, x: m.quantile(x, [0.5]), "q must be a Python number or a Tensor"),
    (lambda m, x: m.quantile(x, x), "at most one dimension"),
    (lambda m, x: m.quantile(x[:0], 0.5), "no elements"),
    (lambda m, x: m.quantile(x.long(), 0.5), "input has dtype torch.int64"),
    (lambda m, x: m.quantile(x, 0.5, interpolation="cubic"), "interpolation must be one of"),
]


@pytest.mark.parametrize(("call", "message"), SHARED_ERRORS, ids=[message for _, message in SHARED_ERRORS])
def test_bad_input_gets_torchs_kind_of_error(call, message):
    x = torch.rand(2, 3, device=DEVICE)
    with pytest.raises((RuntimeError, IndexError, TypeError)) as theirs:
        call(torch, x)
    with pytest.raises(theirs.type, match=message):
        call(triton_ops, x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: kthvalue(x, x[:, 0]), NotImplementedError, "k has dtype torch.float32"),
        (lambda x: kthvalue(x, tensor(1, 1, 1)), RuntimeError, r"k has shape \[3\], which does not broadcast to \[2\]"),
        (lambda x: topk_mask(x, tensor(1, 1, 1)), RuntimeError, r"topk_mask: k has shape \[3\]"),
        (lambda x: topk_mask(x.half(), tensor(1), fill=1e9), RuntimeError, "topk_mask: fill"),
        (lambda x: median(x, out=(x, x)), TypeError, "out needs a dim"),
        (lambda x: quantile(x, tensor(1)), NotImplementedError, "q has dtype torch.int64"),
        (lambda x: top_p_mask(x, -0.1), ValueError, "p must be from 0 to 1, not -0.1"),
        (lambda x: top_p_mask(x, 95), ValueError, "p must be from 0 to 1, not 95"),
        (lambda x: top_p_mask(x, torch.nan), ValueError, "p must be from 0 to 1"),
        (lambda x: top_p_mask(x, "0.9"), TypeError, "p must be a Python number or a Tensor"),
        (lambda x: top_p_mask(x, x), RuntimeError, r"p has shape \[2, 3\]"),
        (lambda x: top_p_mask(x, 0.9, k=-2), ValueError, "k must be at least 1"),
        (lambda x: top_p_mask(x, 0.9, k=x[:, 0]), NotImplementedError, "k has dtype"),
        (lambda x: top_p_mask(x, 0.9, temperature=0), ValueError, "temperature must be positive"),
        (lambda x: top_p_mask(x.long(), 0.9), NotImplementedError, "logits has dtype torch.int64"),
        (lambda x: top_p_mask(x[:, :0], 0.9), IndexError, "no classes"),
        (lambda x: top_p_mask(x[0, 0], 0.9), RuntimeError, "0-d"),
        (lambda x: top_p_mask(x[:, :1].expand(2, 2**21 + 1), 0.9), RuntimeError, r"the limit is 2\*\*21"),
    ],
)
def test_bad_input_that_torch_has_no_word_on(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.rand(2, 3, device=DEVICE))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("kthvalue", lambda x: (x, 2, 0)),
        ("median", lambda x: (x, 1, True)),
        ("quantile", lambda x: (x, 0.0, 1, "linear", tensor(0.3).requires_grad_())),
        ("top_p_mask", lambda x: (x, 0.6, 1.0, 0.0)),
        ("topk_mask_per_row", lambda x: (x, tensor(2), 0.0, 0, "abs", True)),
        ("topk", lambda x: (x, 8, 1, True, True, "value", None, tensor(1), torch.int32)),
    ],
)
def test_opcheck(name, arguments):
    x = torch.randn(6, 3, device=DEVICE).T.requires_grad_()
    torch.library.opcheck(getattr(torch.ops.triton_ops, name).default, arguments(x))


def test_they_compile_once_for_all_shapes_and_k():
    def everything(x, k):
        of_rows = kthvalue(x, k).values + median(x, 1).values + quantile(x, 0.4, 1)
        return (top_p_mask(x, 0.8, k=k, fill=0) * of_rows[:, None] * median(x)).sum()

    backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=backend)
    for rows, n, k, stance in [(2, 40, 4, "default"), (3, 18, 3, "fail_on_recompile")]:
        x = torch.randn(rows, n, device=DEVICE, requires_grad=True)
        with torch.compiler.set_stance(stance):
            results = [(y := each(x, k), torch.autograd.grad(y, x)) for each in (compiled, everything)]
        torch.testing.assert_close(*results)


def test_a_tensor_of_q_compiles_into_one_graph():
    x, qs = torch.randn(3, 20, device=DEVICE), tensor(0.1, 0.75)
    compiled = torch.compile(quantile, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, qs, 1), torch.quantile(x, qs, 1))
