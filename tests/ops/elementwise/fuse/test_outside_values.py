"""Whatever a fused function reads or calls gives eager's result, or a refusal that names it."""

import dataclasses
import functools
import gc
import itertools
import math
import pickle
import threading
import types
import warnings

import numpy as np
import pytest
import torch

from tests.ops.elementwise.fuse.support import check_fused, noise
from triton_ops import fuse

may_trace_again = pytest.mark.filterwarnings("ignore:fuse.*is traced again")


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


@may_trace_again
@pytest.mark.parametrize("function", [StraightThrough, Reversed])
@pytest.mark.parametrize("then", [lambda y: y, lambda y: y * 2], ids=["returned", "used"])
def test_an_autograd_function_is_refused_where_its_backward_matters(function, then):
    fused, x = fuse(lambda x: then(function.apply(x))), noise(5)
    with pytest.raises(NotImplementedError, match=f"autograd.Function {function.__name__}, whose backward"):
        fused(x)
    assert torch.equal(fused(x.detach()), then(function.apply(x.detach())))


@may_trace_again
def test_a_refusal_is_raised_even_if_the_function_catches_it():
    def forgiving(x):
        try:
            return x.sin()
        except Exception:
            return x

    with pytest.raises(NotImplementedError, match="sin"):
        fuse(forgiving)(noise(3))


@dataclasses.dataclass
class Settings:
    scale: float = 2.0

    @property
    def doubled(self):
        return 2 * self.scale

    def apply(self, x):
        return x * self.scale


class Scaling(torch.nn.Module):
    scale = 2.0

    def forward(self, x):
        return x * self.scale


def readers():
    """Functions, each with a way to change what it reads."""
    config, nested, table, settings = {"scale": 2.0}, {"a": [{"scale": 2.0}]}, [2.0, 1.0], Settings()
    module, space, key = Scaling(), types.SimpleNamespace(step=lambda x: x * 2, number=np.float32(2)), "scale"

    def setting(owner, name="scale"):
        return functools.partial(setattr, owner, name)

    def helper(x):
        return x * config["scale"]

    in_config = functools.partial(config.__setitem__, "scale")
    return {
        "an item": (lambda x: x * config["scale"], in_config),
        "get": (lambda x: x * config.get("scale", 1), in_config),
        "a variable key": (lambda x: x * config[key], in_config),
        "a default": (lambda x, own=config: x * own["scale"], in_config),
        "a helper": (lambda x: helper(x) + 1, in_config),
        "a partial": (functools.partial(lambda own, x: x * own["scale"], config), in_config),
        "nested items": (lambda x: x * nested["a"][0]["scale"], functools.partial(nested["a"][0].__setitem__, "scale")),
        "a list that grows": (lambda x: x * sum(table), table.append),
        "a property": (lambda x: x * settings.doubled, setting(settings)),
        "a method": (settings.apply, setting(settings)),
        "an alias": (lambda x: (lambda own: x * own.scale)(settings), setting(settings)),
        "a module": (lambda x: module(x), setting(module)),
        "a NumPy number": (lambda x: x * space.number, lambda value: setattr(space, "number", np.float32(value))),
        "another helper": (lambda x: space.step(x), lambda value: setattr(space, "step", lambda x: x + value)),
    }


@pytest.mark.filterwarnings("error:fuse")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", readers())
def test_a_change_outside_is_noticed(name, compiled):
    (function, change), x = readers()[name], noise(4).detach()
    fused = fuse(function)
    torch._dynamo.reset()
    ours = torch.compile(lambda x: fused(x), fullgraph=True, backend="aot_eager") if compiled else fused
    for value in (3.0, 5.0):
        assert torch.equal(ours(x), function(x))
        change(value)
    assert torch.equal(ours(x), function(x))


def caught_by(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in caught if str(each.message).startswith("fuse")]


def test_what_cannot_be_watched_is_run_on_every_call_with_one_warning():
    steps, array, x = itertools.count(1), np.ones(2), noise(3).detach()
    counting, reading = fuse(lambda x: x * next(steps)), fuse(lambda x: x * array[0])

    def run():
        for step in (1, 2, 3):
            array[0] = step
            assert torch.equal(counting(x), x * step)
            assert torch.equal(reading(x), x * step)

    first, second = caught_by(run)
    assert ("calls next" in first, "reads the ndarray array" in second) == (True, True)


def test_a_compiled_call_of_such_a_function_leaves_the_graph():
    steps, x = itertools.count(1), noise(3).detach()
    counting = fuse(lambda x: x * next(steps))
    with pytest.raises(Exception, match="cannot be part of a graph, because it calls next"):
        torch.compile(lambda x: counting(x), fullgraph=True, backend="eager")(x)
    compiled = torch.compile(lambda x: counting(x) + 0, backend="eager")
    with pytest.warns(UserWarning, match="traced again"):
        assert [torch.equal(compiled(x), x * step) for step in (1, 2)] == [True, True]


SCHEDULE = tuple(1 + step / 8 for step in range(4000))
STATE = {"scale": 0}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, step: x * SCHEDULE[step], "each value of step"),
        (lambda x, step: x * STATE["scale"], "STATE['scale']"),
    ],
    ids=["indexed", "changing"],
)
def test_a_value_that_changes_at_every_step_takes_bounded_memory(function, cause):
    fused, x, live = fuse(function), noise(3).detach(), []

    def run():
        for step in range(120):
            STATE["scale"] = SCHEDULE[step]
            assert torch.equal(fused(x, step), function(x, step))
            if step in (40, 119):
                gc.collect()
                live.append(len(gc.get_objects()))

    (message,) = caught_by(run)
    assert cause in message
    assert live[1] - live[0] < 500


@may_trace_again
def test_tracing_changes_nothing_that_another_thread_sees():
    seen, originals = [], (math.sqrt, torch.is_tensor, isinstance)

    def look():
        seen.append([pickle.loads(pickle.dumps(each)) for each in originals])
        seen.append([math.sqrt, torch.is_tensor, isinstance])

    def function(x, n):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return x * math.sqrt(n)

    check_fused(function, noise(3), 4)
    assert seen == [list(originals)] * 4


def test_a_number_may_be_converted():
    fused, x = fuse(lambda x, n: x * float(n) + int(n)), noise(3).detach()
    for n in (2, 2.5, 2):
        assert torch.equal(fused(x, n), x * float(n) + int(n))
