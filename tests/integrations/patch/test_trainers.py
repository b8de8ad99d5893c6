"""A patched model in the trainers of transformers and TRL, under `run --patch`, and on several ranks."""

import copy
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

import triton_ops
from tests.integrations.patch.support import CLASSES, needs_known_attention, ops_run, tiny_glm, tiny_model
from tests.support import DEVICE, ROOT, blocks_of, run_python
from triton_ops.integrations.transformers import lazy_logits

pytestmark = needs_known_attention
SETTINGS = {"max_steps": 3, "learning_rate": 0.01, "logging_steps": 1, "per_device_train_batch_size": 2}
SETTINGS |= {"gradient_accumulation_steps": 4, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
SETTINGS |= {"use_cpu": DEVICE.type == "cpu", "bf16": False, "optim": "sgd", "gradient_checkpointing": True}


def trained(model, trainer_of, tmp_path):
    """Returns the loss and the gradient's norm in each step, as it is and patched, and the ops that the second ran."""
    triton_ops.patch(ours := copy.deepcopy(model))
    curves = []
    for each in (model, ours):
        _, ops = ops_run(tmp_path, (trainer := trainer_of(each)).train)
        curves.append([(x["loss"], x["grad_norm"]) for x in trainer.state.log_history if "loss" in x])
    assert len(curves[0]) == 3
    return *torch.tensor(curves), ops


def examples():
    """Each has another number of labels."""
    tokens = torch.randint(3, CLASSES, (24, 12))
    return [{"input_ids": x, "labels": x.where(torch.arange(12) > at % 9, -100)} for at, x in enumerate(tokens)]


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}], ids=["plain", "smoothing"])
def test_trainer_with_accumulation_and_checkpointing(options, tmp_path):
    settings, data = TrainingArguments(tmp_path, **SETTINGS | options), examples()
    theirs, ours, ops = trained(tiny_glm(), lambda model: Trainer(model, settings, train_dataset=data), tmp_path)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    assert ("sparse_attention" in ops, "linear_cross_entropy" in ops) == (True, not options)


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_mixed_precision_casts_the_logits_and_never_computes_them(backend, tmp_path, monkeypatch):
    reads, logits_of, data = [], lazy_logits.Recipe.logits_of, examples()
    monkeypatch.setattr(lazy_logits.Recipe, "logits_of", lambda *x: reads.append(1) or logits_of(*x))
    triton_ops.patch(model := tiny_model("llama"))
    settings = TrainingArguments(tmp_path, **SETTINGS | {"bf16": True}, torch_compile_backend=backend)
    trainer = Trainer(model, settings, train_dataset=data)
    trainer.train()
    assert (trainer.evaluate(data)["eval_loss"] > 0, reads) == (True, [])
    predictions = trainer.predict(data).predictions
    assert (predictions.shape, bool(reads), (predictions == predictions).all()) == ((24, 12, CLASSES), True, True)


def words(count):
    return "".join(f"w{each} " for each in torch.randint(3, CLASSES, (count,)).tolist())


def tiny_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({f"w{each}": each for each in range(CLASSES)}, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", eos_token="w2")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trl(method, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[method]
    data = datasets.Dataset.from_list([{name: words(6 + at % 5) for name in ("prompt", *columns)} for at in range(24)])
    options = {"num_generations": 2, "max_completion_length": 5} if method == "GRPO" else {}

    def lengths(completions, **_):
        return [float(len(each)) for each in completions]

    def trainer_of(model):
        others = {"DPO": {"ref_model": copy.deepcopy(model)}, "GRPO": {"reward_funcs": lengths}}.get(method, {})
        settings = getattr(trl, f"{method}Config")(str(tmp_path), **SETTINGS | options)
        return getattr(trl, f"{method}Trainer")(
            model, args=settings, train_dataset=data, processing_class=tiny_tokenizer(), **others
        )

    theirs, ours, ops = trained(tiny_glm(), trainer_of, tmp_path)
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=1e-5)
    assert theirs[:, 1].all()
    assert {"sparse_attention", "moe_experts"} <= ops


@pytest.mark.slow
def test_the_guide_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    _, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # or on a GPU, transformers would download some
    for each in (tiny_model("mixtral", num_hidden_layers=2), tiny_tokenizer()):
        each.save_pretrained("tiny")
    guide, names = ROOT / "docs" / "guides" / "fine-tuning.md", {"name": "tiny"}
    names["dataset"] = datasets.Dataset.from_list([{name: x.tolist() for name, x in examples()[0].items()}])
    for block in blocks_of(guide, "py"):
        assert "moe_experts" in ops_run(tmp_path, partial(exec, block, names))[1]
    summary = re.search("^attention: .*?^head: .*?$", guide.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert summary[0] in capsys.readouterr().out


def test_the_example(capsys):
    run = runpy.run_path(str(ROOT / "examples" / "smollm_trainer.py"))["run"]
    assert run(tiny_model("llama"), torch.randint(CLASSES, (8, 6)), steps=2)
    assert "head: replaced lm_head" in capsys.readouterr().out


@pytest.mark.slow
def test_run_patches_each_model_that_a_script_loads(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    (script := tmp_path / "train.py").write_text(
        "import sys, torch\nfrom transformers import AutoModelForCausalLM as Auto\n"
        "model, tokens = Auto.from_pretrained(sys.argv[1]), torch.ones(1, 4, dtype=torch.int64)\n"
        "print(Auto.from_config(model.config)(tokens, labels=tokens).loss.ndim)"
    )
    result = run_python("-m", "triton_ops", "run", "--patch", "--record", tmp_path / "calls.txt", script, tmp_path)
    assert (result.stdout, result.stderr.count("triton-ops patched MixtralForCausalLM:\n  attention: the")) == (
        "0\n",
        2,
    )
    assert "linear_cross_entropy" in (tmp_path / "calls.txt").read_text()


@pytest.mark.slow
def test_ddp_and_fsdp2():
    result = run_python(Path(__file__).with_name("on_ranks.py"), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout.count("agrees")) == (0, 2 * 10), result.stderr[-5000:]
