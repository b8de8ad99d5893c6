"""Patched routers and experts."""

import pytest
import torch

import triton_ops
from tests.integrations.patch.support import (
    assert_alike,
    loss_and_gradients,
    needs_known_attention,
    ops_run,
    random_tokens,
    tiny_model,
    with_patched_copy,
)
from tests.support import DEVICE

PARTS = ["router", "experts"]
pytestmark = needs_known_attention  # earlier versions have other routers


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mixtral", {}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("deepseek_v3", {"routed_scaling_factor": 2.5}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
        ("deepseek_v4", {"swiglu_limit": 0.5, "mlp_layer_types": ["moe"] * 3}),
        ("gpt_oss", {"swiglu_limit": 0.5}),
        ("minimax_m2", {}),
        ("granitemoe", {}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_loss_with_its_auxiliary_term_and_the_routers_logits(kind, changes, tmp_path):
    theirs, ours, patched = with_patched_copy(tiny_model(kind, **changes), PARTS)
    batch = {"input_ids": (tokens := random_tokens(2, 9)), "labels": tokens, "output_router_logits": True}
    actual, ops = ops_run(tmp_path, lambda: loss_and_gradients(ours, **batch))
    assert_alike(actual, loss_and_gradients(theirs, **batch))
    torch.testing.assert_close(ours(**batch).router_logits, theirs(**batch).router_logits, rtol=1e-4, atol=1e-4)
    assert {"moe_route", "moe_experts"} <= ops
    assert patched.left == {"router": {}, "experts": {}}


@pytest.mark.parametrize(
    ("kind", "replaced"), [("llama4_text", []), ("jetmoe", []), ("lfm2_moe", ["experts"]), ("phimoe", ["experts"])]
)
def test_what_is_not_replaced_is_listed(kind, replaced, tmp_path):
    theirs, ours, patched = with_patched_copy(tiny_model(kind), PARTS)
    assert [(bool(patched.replaced[x]), bool(patched.left[x])) for x in PARTS] == [
        (x in replaced, x not in replaced) for x in PARTS
    ]
    batch = {"input_ids": (tokens := random_tokens(2, 9)), "labels": tokens}
    actual, ops = ops_run(tmp_path, lambda: loss_and_gradients(ours, **batch))
    assert_alike(actual, loss_and_gradients(theirs, **batch))
    assert ("moe_experts" in ops) == bool(replaced)


def router_with(change):
    """Returns a model whose first router has the usual name, and other code."""
    model = tiny_model("mixtral")
    usual = type(router := model.model.layers[0].mlp.gate)
    router.__class__ = type(
        usual.__name__, (usual,), {"forward": lambda self, x: change(self, *usual.forward(self, x))}
    )
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda self, logits, weights, experts: (logits, weights * 1.001, experts),
        lambda self, logits, weights, experts: (logits, weights, experts.flip(-1)),
        lambda self, logits, weights, experts: (logits, weights + self.training * torch.rand_like(weights), experts),
        lambda self, logits, weights, experts: (logits, weights.detach(), experts),
        lambda self, logits, weights, experts: (logits, weights.half(), experts),
    ],
    ids=["a scale", "another order", "noise in training", "no gradient", "another dtype"],
)
def test_a_router_is_known_by_what_it_computes(change):
    patched = triton_ops.patch(router_with(change).eval(), ["router"])
    assert (len(patched.replaced["router"]), list(patched.left["router"])) == (3, ["model.layers.0.mlp.gate"])


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_a_router_keeps_its_dtypes(kind, autocasts):
    models = with_patched_copy(tiny_model(kind), ["router"])[:2]
    hidden = torch.randn(9, 32, device=DEVICE).to(torch.float32 if autocasts else torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocasts):
        theirs, ours = (each.to(hidden.dtype).model.layers[1].mlp.gate(hidden) for each in models)
    assert torch.equal(ours[0], theirs[0])
    assert autocasts or [x.dtype for x in ours] == [x.dtype for x in theirs]


def test_settings_that_change_afterwards_are_followed():
    theirs, ours, _ = with_patched_copy(tiny_model("gpt_oss"), PARTS)
    for layer in (*theirs.model.layers, *ours.model.layers):
        layer.mlp.router.top_k, layer.mlp.experts.limit = 3, 0.25
    batch = {"input_ids": (tokens := random_tokens(2, 9)), "labels": tokens}
    assert_alike(loss_and_gradients(ours, **batch), loss_and_gradients(theirs, **batch))


def test_a_gate_with_a_setting_of_its_own_runs_its_own_code():
    model = tiny_model("mixtral", experts_implementation="batched_mm")
    usual = type(experts := model.model.layers[0].mlp.experts)

    def gate(self, hidden):
        return usual._apply_gate(self, hidden) * getattr(self, "gain", 1)

    experts.__class__, experts.gain = type(usual.__name__, (usual,), {"_apply_gate": gate}), 2
    (theirs, ours, patched), tokens = with_patched_copy(model, ["experts"]), random_tokens(2, 9)
    assert len(patched.replaced["experts"]) == 4
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, rtol=1e-4, atol=1e-4)


def test_quantised_experts_are_left():
    model = tiny_model("mixtral")
    experts = model.model.layers[0].mlp.experts
    experts.down_proj = torch.nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn))
    assert "left model.layers.0.mlp.experts, because its weights are quantised" in str(triton_ops.patch(model))
