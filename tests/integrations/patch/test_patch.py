"""What `patch` does to a model as a whole."""

import copy
import inspect
import io

import accelerate
import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import triton_ops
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
from tests.integrations.patch.test_head import Doubled

pytestmark = needs_known_attention
EVERY_OP = {"indexer_topk", "sparse_attention", "moe_route", "moe_experts", "linear_cross_entropy"}


def batch():
    return {"input_ids": (tokens := random_tokens(2, 12)), "labels": tokens, "use_cache": False}


def test_it_changes_one_model_and_no_class_and_can_be_undone(tmp_path):
    theirs, ours, patched = with_patched_copy(tiny_glm())
    assert str(patched).splitlines() == [
        "attention: replaced model.layers.*.self_attn (3 modules)",
        "router: replaced model.layers.*.mlp.gate (2 modules)",
        "experts: replaced model.layers.*.mlp.experts (2 modules)",
        "head: replaced lm_head",
    ]
    assert patched.replaced["router"] == ["model.layers.1.mlp.gate", "model.layers.2.mlp.gate"]
    assert (str(ours), inspect.signature(ours.forward)) == (str(theirs), inspect.signature(theirs.forward))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert [ops_run(tmp_path, lambda x=x: x(**batch()))[1] for x in (theirs, ours)] == [set(), EVERY_OP]
    assert triton_ops.patch(ours).replaced == patched.replaced
    patched.undo()
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))


def test_it_leaves_no_trace_in_the_random_numbers_or_the_list_of_calls(tmp_path):
    model, state = tiny_glm(), torch.get_rng_state()
    with torch.device("meta"):
        patched, ops = ops_run(tmp_path, lambda: triton_ops.patch(model))
    assert (all(patched.replaced.values()), ops, state.equal(torch.get_rng_state())) == (True, set(), True)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_has_its_own_weights(copied, tmp_path):
    (theirs, ours, patched), inputs = with_patched_copy(tiny_glm()), batch()
    twin = copied(ours)
    patched.undo()
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(ours.parameters()) * 0, ours.parameters())
    actual, ops = ops_run(tmp_path, lambda: loss_and_gradients(twin, **inputs))
    assert_alike(actual, loss_and_gradients(theirs, **inputs))
    assert ops >= EVERY_OP


def test_save_pretrained_writes_the_same_files(tmp_path):
    for name, model in zip(("theirs", "ours"), with_patched_copy(tiny_glm())[:2], strict=True):
        model.save_pretrained(tmp_path / name)
    theirs, ours = ({x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("theirs", "ours"))
    assert ours == theirs


def test_a_model_whose_weights_accelerate_has_offloaded(tmp_path):
    (theirs, ours, _), inputs = with_patched_copy(tiny_glm(), []), batch()
    accelerate.cpu_offload(ours, execution_device=theirs.device)
    assert all(triton_ops.patch(ours).replaced.values())
    with torch.no_grad():
        actual, ops = ops_run(tmp_path, lambda: ours(**inputs))
        torch.testing.assert_close(actual[:2], theirs(**inputs)[:2], rtol=1e-4, atol=1e-4)
    assert ops == EVERY_OP


def test_a_forward_that_something_else_has_replaced_is_left():
    model = tiny_glm()
    model.lm_head.forward = lambda x: x
    assert triton_ops.patch(model).left["head"] == {"lm_head": "something else has replaced its forward"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.nn.Linear(1, 1),), TypeError, "model must be a model of transformers or hold one, not Linear"),
        (("gpt2",), TypeError, "not str"),
        ((None, ["heads"]), ValueError, "parts holds 'heads', which is not one of attention, router, experts, head"),
        ((None, 3), TypeError, "parts must be strings, not int"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=f"patch: .*{message}"):
        triton_ops.patch(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["glm_moe_dsa", "deepseek_v4", "qwen4_moe", "minimax_m3_vl", "gpt_oss", "gemma2"])
def test_it_compiles_as_one_graph(kind):
    changes = {"glm_moe_dsa": "index_n_heads", "deepseek_v4": "index_n_heads", "qwen4_moe": "indexer_n_heads"}
    model = tiny_model(kind, **{changes[kind]: 32} if kind in changes else {})
    (theirs, ours, _), inputs = with_patched_copy(model), batch()
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    loss, gradients = loss_and_gradients(compiled, **inputs)
    gradients = {name.removeprefix("_orig_mod."): x for name, x in gradients.items()}
    assert_alike((loss, gradients), loss_and_gradients(theirs, **inputs))
    logits = compiled(**inputs).logits
    assert logits.read is None
    with pytest.raises(RuntimeError, match="which would lose their gradient"):
        Doubled.apply(logits)
    torch.testing.assert_close(logits + 0, theirs(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert (logits + 0).requires_grad


@pytest.mark.gpu
def test_inductor_holds_no_logits():
    model, tokens = tiny_model("llama", vocab_size=2**17, num_hidden_layers=1).bfloat16(), random_tokens(8, 2048)
    triton_ops.patch(model)
    compiled = torch.compile(model, fullgraph=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(tokens, labels=tokens, use_cache=False).loss.backward()
    assert torch.cuda.max_memory_allocated() - before < tokens.numel() * 2**17 * 2 / 4


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_causal_model_that_has_a_tiny_form(part):
    """The others need a config of their own. Falcon-H1 takes too long without its kernels."""
    kinds, compared, faults = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES} - {"falcon_h1"})[part::4], 0, {}
    for kind in kinds:
        inputs = batch()
        try:
            assert sum(x.numel() for x in tiny_model(kind, "meta").parameters()) < 5e6
            model = tiny_model(kind)
            expected = loss_and_gradients(model, **inputs)
        except Exception:
            continue
        try:
            triton_ops.patch(model)
            assert_alike(loss_and_gradients(model, **inputs), expected)
            compared += 1
        except Exception as error:
            faults[kind] = error
    assert (faults, compared > len(kinds) * 0.6) == ({}, True)
