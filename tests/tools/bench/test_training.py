"""Tiny versions of the training loops in `bench/training`, and the examples."""

import itertools
import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.patch.support import needs_known_attention
from tests.support import DEVICE, ROOT
from triton_ops.tools.bench.report.content import sections_of
from triton_ops.tools.bench.results import Run
from triton_ops.tools.bench.results_file import load_training


def run_training(monkeypatch, words, output):
    monkeypatch.setattr(sys, "argv", ["training", "--tiny", *words.split(), "--output", str(output)])
    runpy.run_path(str(ROOT / "bench" / "training"), run_name="__main__")


@pytest.mark.parametrize(
    ("words", "other_versions"),
    [
        ("qwen3 --compiled", 5),
        ("qwen3_moe", 3),
        *(
            pytest.param(f"{task} --version torch --version triton_ops", 1, marks=needs_known_attention)
            for task in ("glm5_8k", "qwen4_8k", "qwen3_prompts")
        ),
        ("moe", 4),
        ("sae --compiled", 5),
        ("sae_skewed", 3),
        ("distill", 4),
        ("policy", 4),
        pytest.param("sae --graph", 3, marks=pytest.mark.gpu),
    ],
)
def test_every_version_has_the_same_loss_curve(words, other_versions, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench" / "training")
    monkeypatch.setattr("architectures.Architecture.MORE_VERSIONS", {})  # on a GPU, Liger would tune for minutes
    output, task = tmp_path / "runs.json", words.split()[0]
    run_training(monkeypatch, f"--steps 8 --task {words}", output)
    plain, *others = (run["losses"] for run in json.loads(output.read_text())["tasks"][task].values())
    assert len(set(plain)) == 8
    assert others == [pytest.approx(plain, rel=1e-5)] * other_versions
    assert load_training(output).tasks[task]["torch"].losses == plain


def test_versions_that_run_one_after_another_get_the_same_batches(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench" / "training")
    from loop import Task, train

    draws = itertools.count(1.0)  # which no seed repeats

    def build(uses_ops, tiny):
        model = torch.nn.Linear(1, 1)
        return Task(model, lambda: torch.tensor([next(draws)]), lambda batch: model(batch).sum(), learning_rate=0.01)

    task = SimpleNamespace(build=build, TAKES_TURNS=False)
    plain, *others = (run.losses for run in train(task, 3, torch.device("cpu"), True, False, False).values())
    assert len(set(plain)) == 3
    assert others == [plain] * 3


def test_a_version_that_runs_out_of_memory_is_recorded_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench" / "training")
    from architectures import Architecture

    def build(task, uses_ops, tiny, build=Architecture.build):
        if not uses_ops:
            raise torch.OutOfMemoryError
        return build(task, uses_ops, tiny)

    monkeypatch.setattr(Architecture, "build", build)
    run_training(monkeypatch, "--steps 1 --task qwen3 --version torch --version triton_ops", tmp_path / "runs.json")
    training = load_training(tmp_path / "runs.json")
    assert (list(training.tasks["qwen3"]), training.out_of_memory) == (["triton_ops"], {"qwen3": ["torch"]})


def test_what_a_version_replaces_in_transformers_reaches_no_later_one(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench" / "training")
    from architectures import Architecture
    from transformers.models.qwen3 import modeling_qwen3

    found, norm = [], modeling_qwen3.Qwen3RMSNorm

    def build_as_liger_does(task, uses_ops, tiny, build=Architecture.build):
        found.append(modeling_qwen3.Qwen3RMSNorm)
        monkeypatch.setattr(modeling_qwen3, "Qwen3RMSNorm", type("Theirs", (norm,), {}))
        return build(task, uses_ops, tiny)

    monkeypatch.setattr(Architecture, "build", build_as_liger_does)
    run_training(monkeypatch, "--steps 1 --task qwen3 --task qwen3_prompts --version torch", tmp_path / "runs.json")
    assert found == [norm, norm]


@pytest.mark.parametrize(("more", "trained_again"), [("", 1), ("--version enabled", 2)])
def test_only_the_same_command_goes_on_after_an_interruption(more, trained_again, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench" / "training")
    import loop

    def train(*arguments, train=loop.train):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return train(*arguments)

    calls, output = itertools.count(), tmp_path / "runs.json"
    monkeypatch.setattr(loop, "train", train)
    words = "--steps 1 --task sae --task sae_batch --version torch"
    with pytest.raises(KeyboardInterrupt):
        run_training(monkeypatch, words, output)
    assert "training run was interrupted" in repr(sections_of(Run(None), load_training(output)))
    run_training(monkeypatch, f"{words} {more}", output)
    training = load_training(output)
    assert (next(calls) - 2, list(training.tasks), training.unfinished) == (trained_again, ["sae", "sae_batch"], None)
    assert (tmp_path / "runs.1.json").exists() == bool(more)


def test_an_output_that_cannot_be_written_is_refused_before_any_training(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_training(monkeypatch, "--task sae", tmp_path / "no folder" / "runs.json")
    printed = capsys.readouterr()
    assert (printed.out, "--output: cannot write" in printed.err) == ("", True)


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "lines_to_change.py"))
    assert "the same" in capsys.readouterr().out


def test_the_autoencoder_example_sends_its_auxiliary_loss_to_the_dead_latents_alone():
    example = runpy.run_path(str(ROOT / "examples" / "gpt2_autoencoder.py"))
    model, x = example["Autoencoder"](8, 12, 1, False).to(DEVICE), torch.randn(3, 8, device=DEVICE)
    model.idle_steps[:6] = 100
    model(x)[1].backward()
    for parameter in model.parameters():
        assert parameter.grad[model.idle_steps > 100].any()
        assert not parameter.grad[model.idle_steps < 100].any()
    assert all(0 < each < 1 for each in example["train"](x, latents=12, k=2, rows=3, steps=1))


def test_the_autoencoder_example_scales_its_batch_top_k_by_the_decoders_norms():
    example = runpy.run_path(str(ROOT / "examples" / "gpt2_autoencoder.py"))
    model, x = example["Autoencoder"](8, 12, 2, True).to(DEVICE), torch.randn(3, 8, device=DEVICE)
    model.decoder.data *= torch.rand(12, 1, device=DEVICE) * 9
    scores = x @ model.encoder.T
    scaled = scores * model.decoder.norm(dim=1)
    expected = (scores.relu() * (scaled >= scaled.flatten().topk(6).values[-1])) @ model.decoder
    torch.testing.assert_close(model.reconstruct_batch(x)[0], expected)
    assert all(0 < each < 1 for each in example["train"](x, latents=12, k=2, rows=3, steps=1, batch_topk=True))


def test_the_neighbours_example():
    example, points = runpy.run_path(str(ROOT / "examples" / "gpt2_neighbours.py")), torch.randn(40, 8, device=DEVICE)
    indices = example["nearest"](points[:3], points, 4)
    assert indices[:, 0].tolist() == [0, 1, 2]
    assert [example["are_nearest"](points[:3], points, each) for each in (indices, indices.flip(-1))] == [True, False]


def test_the_indexers_example_keeps_the_models_loss_with_all_keys_and_trains_only_the_indexers():
    from transformers import LlamaConfig, LlamaForCausalLM

    run = runpy.run_path(str(ROOT / "examples" / "smollm_indexers.py"))["run"]
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.5}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=20, hidden_size=16, intermediate_size=8, num_hidden_layers=1, **heads)
    )
    run.__globals__["HELD_OUT"], windows = 1, torch.randint(20, (1, 6), device=DEVICE).repeat(2, 1)
    dense = model.to(DEVICE)(windows, labels=windows).loss.item()
    with_all, before, after = run(model, windows, k=2, steps=4)
    assert with_all == pytest.approx((1, dense), rel=1e-5)
    assert before[0] <= after[0] < 1
    assert {"indexer" in name for name, x in model.named_parameters() if x.requires_grad} == {True}


def test_the_head_example_matches_the_unfused_lines_and_notices_when_it_does_not(monkeypatch):
    from transformers import GPT2Config, GPT2LMHeadModel

    run = runpy.run_path(str(ROOT / "examples" / "gpt2_head.py"))["run"]
    sizes = {"vocab_size": 40, "n_embd": 8, "n_layer": 2, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    model, prompt = GPT2LMHeadModel(GPT2Config(**sizes)).to(DEVICE).eval(), torch.tensor([1, 2], device=DEVICE)
    assert run(model, prompt, 4)
    right = run.__globals__["linear_gather_log_softmax"]
    monkeypatch.setitem(run.__globals__, "linear_gather_log_softmax", lambda x, *a, **k: right(x * 1.01, *a, **k))
    assert not run(model, prompt, 4)
