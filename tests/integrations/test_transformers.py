"""`register_with_transformers`, against the library's own eager experts."""

import copy
import importlib.metadata
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn.functional import linear
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import triton_ops
from tests.ops.sparse.support import integers
from tests.support import DEVICE, run_python

TINY = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.3}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "deepseek_v3": LATENT
    | {"n_routed_experts": 4, "moe_intermediate_size": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 2.0},
}


@pytest.fixture(autouse=True, scope="module")
def _registered():
    triton_ops.register_with_transformers()


def recorded(tmp_path, step):
    """Its result, and the names of our ops that it ran."""
    with triton_ops.record_shapes(path := tmp_path / "calls.txt"):
        result = step()
    return result, {line.split()[0] for line in path.read_text().splitlines()[1:]}


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_has_the_values_and_gradients_of_its_eager_implementation(name, tmp_path):
    def step(model):
        logits = model(tokens).logits
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    config, tokens = (
        transformers.AutoConfig.for_model(name, **TINY | MODELS[name]),
        torch.randint(16, (2, 5)).to(DEVICE),
    )
    eager, ours = (
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), experts_implementation=each).to(DEVICE)
        for each in ("eager", "triton_ops")
    )
    for parameter_name, parameter in eager.named_parameters():
        if "bias" in parameter_name:
            torch.nn.init.normal_(parameter)
    ours.load_state_dict(eager.state_dict())
    actual, ops = recorded(tmp_path, lambda: step(ours))
    torch.testing.assert_close(actual, step(eager), rtol=1e-4, atol=1e-5)
    assert "moe_experts" in ops


def experts_module(activation, has_gate=True, has_bias=False, is_transposed=False, has_post_expert_norm=False):
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn, self.names = ACT2FN[activation], ("gate_up_proj" if has_gate else "up_proj", "down_proj")
            for name, shape in zip(self.names, ((6 + 6 * has_gate, 8), (8, 6)), strict=True):
                self.register_parameter(name, torch.nn.Parameter(torch.randn(3, *shape[:: -1 if is_transposed else 1])))
                self.register_parameter(
                    f"{name}_bias", torch.nn.Parameter(torch.randn(3, shape[0])) if has_bias else None
                )

        def _apply_post_expert_norm(self, outputs, experts):
            return torch.nn.functional.rms_norm(outputs, (8,), eps=1e-3) * (experts[..., None] + 1)

        def project(self, x, name, expert):
            weight, bias = getattr(self, name)[expert], getattr(self, f"{name}_bias")
            return linear(x, weight.T if is_transposed else weight, bias[expert] if has_bias else None)

        def forward(self, input, experts, weights):
            total = 0
            for expert in torch.arange(3, device=DEVICE):
                hidden = (self._apply_gate if has_gate else self.act_fn)(self.project(input, self.names[0], expert))
                outputs = self.project(hidden, "down_proj", expert)
                outputs = self._apply_post_expert_norm(outputs, expert) if has_post_expert_norm else outputs
                total = total + outputs * (weights * (experts == expert)).sum(-1, keepdim=True)
            return total

    options = {"has_gate": has_gate, "has_bias": has_bias, "is_transposed": is_transposed}
    use_experts_implementation(Experts, **options)
    module = Experts(SimpleNamespace(_experts_implementation="eager")).to(DEVICE)
    module.has_post_expert_norm = has_post_expert_norm  # the earliest versions do not take it as an option
    return module


@pytest.mark.parametrize(
    ("activation", "options", "is_fused"),
    [
        *((each, {}, True) for each in ("swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu")),
        ("relu2", {}, False),
        ("silu", {"has_gate": False}, False),
        ("silu", {"has_bias": True}, True),
        ("silu", {"is_transposed": True}, True),
        ("relu2", {"has_bias": True, "is_transposed": True}, False),
        ("silu", {"has_post_expert_norm": True}, False),
    ],
    ids=str,
)
def test_all_that_the_interface_allows_with_absent_experts(activation, options, is_fused, tmp_path):
    def step(implementation):
        module.config._experts_implementation = implementation
        result = module(input, experts, weights)
        return result, torch.autograd.grad(result, [input, weights, *module.parameters()], grad)

    module, grad = experts_module(activation, **options), integers(5, 8)
    input, weights = (torch.randn(5, width, device=DEVICE, requires_grad=True) for width in (8, 2))
    experts = torch.tensor([[0, 3], [3, 3], [2, 0], [3, 2], [0, 2]], device=DEVICE)
    actual, ops = recorded(tmp_path, lambda: step("triton_ops"))
    torch.testing.assert_close(actual, step("eager"), rtol=1e-4, atol=1e-4)
    assert ("moe_experts" in ops) == is_fused


@pytest.mark.parametrize(
    "options", [{}, {"has_bias": True, "is_transposed": True, "has_gate": False}], ids=["fused", "in steps"]
)
def test_it_compiles_as_one_graph_and_follows_autocast(options):
    def step(forward):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            result = forward(*operands)
        return result, torch.autograd.grad(result.sum(), list(module.parameters()))

    module = experts_module("relu", **options)
    module.config._experts_implementation = "triton_ops"
    operands = integers(3, 8), integers(3, 2).long(), integers(3, 2)
    result, _ = expected = step(module)
    torch.testing.assert_close(step(torch.compile(module, fullgraph=True, backend="aot_eager")), expected)
    assert result.dtype == torch.float32
    assert torch.equal(result, result.bfloat16().float())


@pytest.mark.parametrize("tokens", [0, 3])
def test_the_steps_with_no_tokens_or_with_a_zero_tensor_as_the_gradient(tokens):
    module = experts_module("relu2", has_bias=True, is_transposed=True)
    module.config._experts_implementation = "triton_ops"
    input, weights = (integers(tokens, width).requires_grad_() for width in (8, 2))
    leaves, result = [input, weights, *module.parameters()], module(input, integers(tokens, 2).long(), weights)
    torch.testing.assert_close(torch.autograd.grad(result.sgn().sum(), leaves), list(map(torch.zeros_like, leaves)))


def test_the_library_is_optional():
    script = """if True:
        import sys, triton_ops
        assert "transformers" not in sys.modules
        sys.modules["transformers"] = None
        triton_ops.register_with_transformers()
    """
    assert "ImportError: register_with_transformers needs transformers 5" in run_python("-c", script).stderr


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str)
def test_tokens_and_experts_of_different_dtypes_give_what_grouped_mm_does(name, dtypes):
    config = transformers.AutoConfig.for_model(name, **TINY | MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, dtypes[1])
    hidden = torch.randn(5, config.hidden_size, device=DEVICE).to(dtypes[0]).requires_grad_()
    (weights, chosen), results = torch.rand(5, 4, device=DEVICE).topk(2), []
    for implementation in ("triton_ops", "grouped_mm"):
        model.set_experts_implementation(implementation)
        result = model.model.layers[0].mlp.experts(hidden, chosen, weights)
        results.append((result, *torch.autograd.grad(result.sum(), hidden)))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype == dtypes[0]
        assert (ours - theirs).norm() < 2 * torch.finfo(torch.bfloat16).eps * theirs.norm()


def test_a_version_that_would_refuse_the_name_is_named(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "5.6.2" if name == "transformers" else version(name)
    )
    with pytest.raises(ImportError, match=r"needs transformers 5\.7 or later: .*5\.6\.2"):
        triton_ops.register_with_transformers()
