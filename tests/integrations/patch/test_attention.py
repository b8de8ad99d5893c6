"""Patched top-k attention gives the results of the model's own code."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
from triton_ops.integrations.transformers import attention, versions

pytestmark = needs_known_attention
KINDS = ["glm_moe_dsa", "deepseek_v4", "qwen4", "minimax_m3_vl"]  # one for each way to choose
RELATIVES = ["deepseek_v32", "axk2", "hy_v4", "hy_v4_vl", "mistral_large4", "dots3_note_text", "glm5_next"]
RELATIVES += ["qwen4_moe", "qwen4_exp"]
TOKENS = 21
# One sequence is whole, two are padded on either side, and one has holes.
IS_TOKEN = torch.tensor([[1] * 21, [0] * 7 + [1] * 14, [1] * 16 + [0] * 5, [1, 1, 0] * 7], device=DEVICE)
each_kind = pytest.mark.parametrize("kind", KINDS)
every_kind = pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(x, marks=pytest.mark.slow) for x in RELATIVES)])


def pair(kind, **changes):
    """With many heads, no two keys tie at a score of 0."""
    if kind != "minimax_m3_vl":
        changes["indexer_n_heads" if kind.startswith("qwen4") else "index_n_heads"] = 32
    theirs, ours, patched = with_patched_copy(tiny_model(kind, **changes), ["attention"])
    assert patched.replaced["attention"], patched
    return theirs, ours


def padded_batch():
    """Padding predicts nothing."""
    tokens = random_tokens(*IS_TOKEN.shape)
    labels = tokens.where((IS_TOKEN * IS_TOKEN.roll(1, 1)).bool(), -100)
    return {"input_ids": tokens, "attention_mask": IS_TOKEN, "labels": labels, "use_cache": False}


@every_kind
def test_with_padding(kind, tmp_path):
    (theirs, ours), batch = pair(kind), padded_batch()
    actual, ops = ops_run(tmp_path, lambda: loss_and_gradients(ours, **batch))
    assert_alike(actual, loss_and_gradients(theirs, **batch))
    assert {"indexer_topk", "sparse_attention"} <= ops


@every_kind
def test_packed_documents(kind):
    (theirs, ours), tokens, lengths = pair(kind), random_tokens(1, 36), [13, 2, 21]
    ends = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False, "cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
    batch["position_ids"] = torch.cat([torch.arange(each, device=DEVICE) for each in lengths])[None]
    assert_alike(loss_and_gradients(ours, **batch), loss_and_gradients(theirs, **batch))


@every_kind
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(kind, cache):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "attention_mask": IS_TOKEN[:2]}
    prompts = random_tokens(2, TOKENS)
    theirs, ours = (model.eval().generate(prompts, **options).logits for model in pair(kind))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        self.seen |= {x.shape for x in tree_leaves(results) if torch.is_tensor(x)}
        return results


@each_kind
def test_no_tensor_has_a_value_for_each_pair_of_tokens(kind):
    tokens, largest = random_tokens(1, 1001), []
    for model in with_patched_copy(tiny_model(kind))[:2]:
        with Shapes() as shapes:
            loss_and_gradients(model, input_ids=tokens, labels=tokens, use_cache=False)
        largest.append(max(sorted([1, 1, *each])[-2] for each in shapes.seen if 1001 in each))
    assert largest[1] < 1001 / 3 < largest[0]


@pytest.mark.parametrize(("dropout", "calls"), [(0.0, "--latent"), (0.3, "--kv-heads 2")])
def test_lora_on_every_linear_layer(dropout, calls, tmp_path):
    def with_lora(model):
        torch.manual_seed(0)
        return get_peft_model(
            model, LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
        )

    batch, (theirs, ours) = padded_batch(), map(with_lora, pair("deepseek_v32", first_k_dense_replace=9))
    actual, _ = ops_run(tmp_path, lambda: loss_and_gradients(ours, **batch))
    assert_alike(actual, loss_and_gradients(theirs, **batch))
    assert any("kv_b_proj.lora_A" in name for name in actual[1])
    assert calls in (tmp_path / "calls.txt").read_text()


@each_kind
def test_checkpointing(kind):
    (theirs, ours), batch = pair(kind), padded_batch()
    ours.activation_checkpointing_enable()
    assert_alike(loss_and_gradients(ours, **batch), loss_and_gradients(theirs, **batch))


@each_kind
@pytest.mark.parametrize("autocasts", [False, True], ids=["bfloat16", "autocast"])
def test_in_16_bits(kind, autocasts):
    """Rounding changes a few choices in either model, so each is held against float32."""
    (theirs, ours), batch = pair(kind), padded_batch()
    exact, counts, errors = theirs(**batch).logits, IS_TOKEN.bool(), []
    for model in (theirs, ours):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocasts):
            outputs = (model if autocasts else model.bfloat16())(**batch)
        outputs.loss.backward()
        errors.append((outputs.logits - exact)[counts].norm(dim=-1).quantile(0.25))
    assert errors[1] < 1.5 * errors[0]


@each_kind
def test_a_call_that_wants_the_attention_weights_runs_the_models_own_code(kind):
    (theirs, ours), tokens = pair(kind), random_tokens(1, 9)
    for model in (theirs, ours):
        model.set_attn_implementation("eager")
    expected = theirs(tokens, output_attentions=True).attentions
    assert expected
    torch.testing.assert_close(ours(tokens, output_attentions=True).attentions, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("kolibri1_1", {}, "is not a version that has been tested"),
        ("qwen4", {"attention_dropout": 0.1}, "no dropout"),
        ("deepseek_v32", {"index_head_dim": 320}, "has head_dim = 320, and the limit is 256"),
    ],
)
def test_what_is_left_is_listed(kind, changes, reason):
    patched = triton_ops.patch(tiny_model(kind, "meta", **changes), ["attention"])
    assert not patched.replaced["attention"]
    assert reason in str(patched)


def test_other_code_under_a_known_name_is_left_with_all_the_layers():
    model = tiny_model("glm_moe_dsa")
    known = type(indexer := model.model.layers[0].self_attn.indexer)
    indexer.__class__ = type(known.__name__, (known,), {"forward": lambda self, **x: known.forward(self, **x) * 0})
    patched = triton_ops.patch(model, ["attention"])
    assert (patched.replaced["attention"], len(patched.left["attention"])) == ([], 3)


def test_an_indexer_that_is_swapped_afterwards_is_noticed():
    theirs, ours = pair("deepseek_v32")
    ours.model.layers[0].self_attn.indexer = theirs.model.layers[0].self_attn.indexer
    with pytest.raises(RuntimeError, match="indexer was replaced after the model was patched"):
        ours(random_tokens(1, 9))


def test_the_tests_see_every_version_that_is_listed():
    seen = set()
    for kind in (*KINDS, *RELATIVES):
        triton_ops.patch(model := tiny_model(kind, "meta"), ["attention"])
        bases = {type(each).triton_ops_base for each in model.modules() if hasattr(each, "triton_ops_base")}
        seen |= {attention.source_version(each.forward, getattr(each, "expand_kv", None)) for each in bases}
    assert seen == versions.KINDS.keys()
