"""Whatever is passed for whichever argument, an error is ours: it names the op and the argument."""

import contextlib
import inspect
import re

import numpy as np
import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

import triton_ops
from tests.support import DEVICE
from tests.support.usual_calls import usual_calls

ODD_VALUES = [
    *(torch.tensor(each, device=DEVICE) for each in (2.5, 0.5 + 1j)),
    *(1j, [1], "x", b"x", 2**70, -(2**70), 10**400, np.array([1, 2]), np.array(1.5), object(), torch.float32),
]


@pytest.mark.filterwarnings("ignore:.*was resized")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchFunctionMode], ids=["direct", "dispatched"])
@pytest.mark.parametrize("name", usual_calls())
def test_an_odd_value_works_or_is_named(name, mode):
    function, given, unnamed = getattr(triton_ops, name), usual_calls()[name], []
    for argument in inspect.signature(function).parameters:
        for value in ODD_VALUES:
            try:
                with mode():
                    function(**given | {argument: value.clone() if torch.is_tensor(value) else value})
            except Exception as error:
                if not re.match(rf"{name}: .*\b{argument}\b", str(error)):
                    unnamed.append((argument, repr(value)[:30], str(error)[:100]))
    assert unnamed == []


def test_a_large_int_is_a_temperature_like_any_other():
    logits = torch.randn(2, 4, device=DEVICE)
    with BaseTorchFunctionMode():
        log_probs, _ = triton_ops.topk_log_softmax(logits, 2, temperature=2**70)
    torch.testing.assert_close(log_probs.exp(), torch.full_like(log_probs, 0.25))
