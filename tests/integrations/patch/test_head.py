"""The patched head, and the logits that it does not compute."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy

import triton_ops
from tests.integrations.patch.support import (
    CLASSES,
    assert_alike,
    loss_and_gradients,
    ops_run,
    random_tokens,
    tiny_model,
    with_patched_copy,
)


def pair(kind="llama", **changes):
    return with_patched_copy(tiny_model(kind, **changes), ["head"])[:2]


def labelled():
    tokens = random_tokens(2, 9)
    return {"input_ids": tokens, "labels": tokens.where(tokens % 3 > 0, -100)}


@pytest.mark.parametrize(
    ("kind", "changes", "arguments"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {}, {"num_items_in_batch": torch.tensor(31)}),
        ("llama", {}, {"shift_labels": torch.arange(18).view(2, 9), "ignore_index": 4}),
        ("cohere", {"logit_scale": 0.3}, {}),
        ("granite", {"logits_scaling": 4.0}, {}),
        ("gemma2", {"final_logit_softcapping": 1.5}, {}),
        ("phi", {}, {}),
    ],
    ids=["tied", "num_items_in_batch", "shift_labels", "scale", "divisor", "softcap", "bias"],
)
def test_the_loss_needs_no_logits(kind, changes, arguments, tmp_path):
    (theirs, ours), batch = pair(kind, **changes), labelled() | arguments
    actual, ops = ops_run(tmp_path, lambda: loss_and_gradients(ours, **batch))
    assert_alike(actual, loss_and_gradients(theirs, **batch))
    assert ops == {"linear_cross_entropy"}
    logits = ours(**batch).logits
    assert (logits.float().to(logits.device).contiguous().shape, len(logits), logits.read) == ((2, 9, CLASSES), 2, None)
    assert torch.equal(logits, theirs(**batch).logits)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def changed_in_place(logits):
    first, second = (logits.view(-1, CLASSES) for _ in range(2))
    first[:, 0] = 0
    logits.float().div_(2)
    return cross_entropy(second, logits.new_zeros(18, dtype=torch.int64))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.logsumexp(-1),
        lambda x: torch.cat([x[:, :-1], x.float()], 1),
        lambda x: Doubled.apply(x / 3),
        lambda x: triton_ops.gather_log_softmax(x, torch.ones(2, 9, dtype=torch.int64, device=x.device)),
        lambda x: cross_entropy(x.view(-1, CLASSES), x.detach().view(-1, CLASSES).softmax(-1)),
        lambda x: cross_entropy((x * -1).view(-1, CLASSES), x.argmax(-1).flatten()),
        lambda x: cross_entropy(x.reshape(18, CLASSES).tanh().tanh(), torch.arange(18, device=x.device)),
        lambda x: cross_entropy(x.view(-1, CLASSES), torch.arange(18, device=x.device), label_smoothing=0.1),
        changed_in_place,
    ],
    ids=["an op", "a list", "a Function", "our op", "probabilities", "negated", "two caps", "smoothing", "in place"],
)
def test_whoever_reads_the_logits_gets_them_with_their_gradient(read):
    def step(model):
        outputs = model(**batch)
        (loss := outputs.loss + read(outputs.logits).square().mean()).backward()
        return loss, {name: x.grad for name, x in model.named_parameters()}

    batch, (theirs, ours) = labelled(), pair("gemma2", tie_word_embeddings=True)
    assert_alike(step(ours), step(theirs))


def test_a_compiled_function_can_read_them():
    (theirs, ours), batch = pair(), labelled()
    read = torch.compile(lambda x: (x.float() / 2).logsumexp(-1).mean(), backend="aot_eager")
    expected, actual = (torch.autograd.grad(read(x(**batch).logits), x.lm_head.weight) for x in (theirs, ours))
    torch.testing.assert_close(actual, expected)


def test_the_logits_can_be_printed_saved_and_copied(tmp_path):
    (theirs, ours), batch = pair(), labelled()
    with torch.inference_mode():
        expected, logits = theirs(**batch).logits, ours(**batch).logits
    torch.save(logits, tmp_path / "logits.pt")
    assert torch.equal(torch.load(tmp_path / "logits.pt"), expected)
    assert (logits.tolist(), str(logits), logits.stride()) == (expected.tolist(), str(expected), expected.stride())
    assert (logits.cpu().numpy() == expected.cpu().numpy()).all()


@pytest.mark.parametrize("change", [lambda x: x.detach()[1, 1].add_(1), lambda x: x.data.mul_(2)], ids=["one", "data"])
def test_a_first_read_after_the_weight_has_changed_raises(change):
    _, model = pair()
    early, late = (model(**labelled()).logits for _ in range(2))
    total = early.sum()
    change(model.lm_head.weight)
    assert early.sum() == total
    with pytest.raises(RuntimeError, match="the head's weight has since been changed"):
        late.sum()


def test_without_labels_or_with_hooks_the_logits_are_ordinary():
    _, model = pair()
    assert type(model(random_tokens(1, 4)).logits) is torch.Tensor
    model.lm_head.register_forward_hook(lambda *_: None)
    assert type(model(**labelled()).logits) is torch.Tensor


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_a_head_that_peft_has_wrapped(option, is_patched_first):
    def with_lora(model):
        torch.manual_seed(0)
        return get_peft_model(
            model, LoraConfig(**{"target_modules": ["q_proj"], option: ["lm_head"]}, init_lora_weights=False)
        )

    theirs, ours, _ = with_patched_copy(tiny_model("llama"), ["head"] * is_patched_first)
    theirs, ours, batch = with_lora(theirs), with_lora(ours), labelled()
    if not is_patched_first:
        assert "and not a plain linear layer" in str(triton_ops.patch(ours))
    assert_alike(loss_and_gradients(ours, **batch), loss_and_gradients(theirs, **batch))


def test_logits_that_are_read_outside_autocast_are_those_of_inside():
    (theirs, ours), batch = pair(), labelled()
    with torch.autocast(batch["labels"].device.type, torch.bfloat16):
        expected, actual = theirs(**batch), ours(**batch)
    torch.testing.assert_close(actual.loss, expected.loss)
    assert (actual.logits.dtype, actual.logits.equal(expected.logits)) == (torch.bfloat16, True)
