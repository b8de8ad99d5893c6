"""What `fuse` returns can stand wherever the function did."""

import copy
import inspect
import os
import pickle
import sys

import pytest
import torch

from tests.support import DEVICE, run_python
from triton_ops import fuse


def helper(x, factor=2):
    """Doubles."""
    return x * factor


@fuse
def decorated(x):
    return x * 2


def rebound(x):
    return x * 2


rebound = fuse(rebound)


def scaled(self, x):
    return x * self.factor


class Layer(torch.nn.Module):
    factor, method = 2, fuse(scaled)

    def __init__(self):
        super().__init__()
        self.activation = fuse(helper)

    def forward(self, x):
        return self.activation(x)


@pytest.mark.parametrize("function", [fuse(helper), decorated, rebound, Layer()])
def test_it_can_be_pickled_copied_and_compiled(function):
    x = torch.randn(5, device=DEVICE)
    for each in (pickle.loads(pickle.dumps(function)), copy.deepcopy(function)):
        assert torch.equal(each(x), function(x))
        assert torch.equal(torch.compile(each, fullgraph=True, backend="aot_eager")(x), function(x))


def test_another_process_opens_its_pickle(tmp_path):
    (path := tmp_path / "fused.pickle").write_bytes(pickle.dumps(fuse(helper)))
    script = "import pickle, sys, torch; print(pickle.load(open(sys.argv[1], 'rb'))(torch.tensor([-1, 1])).tolist())"
    assert run_python("-c", script, path, PYTHONPATH=os.pathsep.join(sys.path)).stdout == "[-2, 2]\n"


def test_it_keeps_its_name_its_docstring_and_its_signature():
    fused = fuse(helper)
    assert (fused.__name__, fused.__doc__, inspect.signature(fused)) == (
        "helper",
        "Doubles.",
        inspect.signature(helper),
    )
    assert (Layer().method.__self__.factor, Layer.method.__wrapped__) == (2, scaled)


def test_an_export_does_not_make_max_a_reason_to_trace_again():
    script = """if True:
        import torch, triton_ops
        at_least = triton_ops.fuse(lambda x, low: x * max(low, 0.25))
        class Model(torch.nn.Module):
            def forward(self, x):
                return at_least(x, 2.0)
        torch.export.export(Model(), (torch.ones(2),), strict=False)
        print(at_least(torch.ones(1), 3.0).item(), triton_ops.fuse(lambda x, n: x * max(n, 1))(torch.ones(1), 2).item())
    """
    result = run_python("-c", script)
    assert (result.stdout, "traced again" in result.stderr) == ("3.0 2.0\n", False), result.stderr


@pytest.mark.parametrize(
    "function", [lambda x, n: x * n if type(n) is float else x, lambda x, n: x * (type(n) in (int, float))]
)
def test_comparing_the_type_of_a_stand_in_is_refused(function):
    with pytest.raises(NotImplementedError, match=r"compares type\(n\).*Use isinstance"):
        fuse(function)(torch.ones(2, device=DEVICE), 2.0)
