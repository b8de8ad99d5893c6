"""On a GPU, `from_pretrained` gives a model kernels from the Hub, and each change of its mode sets them again."""

import types

import pytest
import torch

from tests.integrations.patch.support import (
    assert_alike,
    loss_and_gradients,
    needs_known_attention,
    ops_run,
    random_tokens,
    tiny_glm,
    tiny_model,
    with_patched_copy,
)
from tests.support import DEVICE

pytestmark = needs_known_attention
kernels = pytest.importorskip("kernels")


class Repository(types.SimpleNamespace):
    __hash__ = object.__hash__  # `kernels` caches each layer by its repository


def stand_ins(calls):
    """`kernelize` binds each `forward` to the model's own module, so `type(self)` is that module's class."""

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            calls.append("norm")
            return type(self).forward(self, hidden_states)

    class Silu(torch.nn.Module):
        def forward(self, input):
            calls.append("silu")
            return torch.nn.functional.silu(input)

    layers = {"RMSNorm": Norm, "SiLU": Silu}
    return {name: {DEVICE.type: Repository(load=lambda each=each: each)} for name, each in layers.items()}


@pytest.mark.parametrize("kind", ["glm", "qwen3_moe"])
def test_they_change_neither_what_is_patched_nor_what_then_runs(kind, tmp_path):
    model, tokens, calls = tiny_glm() if kind == "glm" else tiny_model(kind), random_tokens(2, 12), []
    _, plain, expected = with_patched_copy(model)

    def kernelize(model):
        with kernels.use_kernel_mapping(stand_ins(calls), inherit_mapping=False):
            kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE.type)

    def step(model):
        return ops_run(tmp_path, lambda: loss_and_gradients(model, input_ids=tokens, labels=tokens))

    kernelize(model)
    _, ours, patched = with_patched_copy(model)
    assert (str(patched), calls) == (str(expected), [])  # a real one would fail on a probe's CPU tensors
    kernelize(ours)
    result, ops = step(ours)
    assert "norm" in calls
    assert ops == step(plain)[1]
    assert_alike(result, loss_and_gradients(model, input_ids=tokens, labels=tokens))
