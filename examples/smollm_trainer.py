"""Fine-tunes SmolLM2-135M with transformers' Trainer, once as it is and once patched, and compares the losses.

pip install transformers accelerate
python examples/smollm_trainer.py                          # on the GPU, if there is one
python examples/smollm_trainer.py --context 64 --steps 5   # small enough for a CPU
"""

import argparse
import copy
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import triton_ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def losses_of(model: Any, windows: Tensor, steps: int) -> list[float]:
    """The first half of each window is a prompt, which has no loss."""
    labels = windows.masked_fill(torch.arange(windows.shape[1]) < windows.shape[1] // 2, -100)
    examples = [{"input_ids": x, "labels": y} for x, y in zip(windows, labels, strict=True)]
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "dataloader_pin_memory": False}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, max_steps=steps, learning_rate=1e-4, logging_steps=1, **batches, **quiet)
        trainer = Trainer(model, settings, train_dataset=examples)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def run(model: Any, windows: Tensor, steps: int) -> bool:
    patched = copy.deepcopy(model)
    print(triton_ops.patch(patched))
    theirs, ours = (losses_of(each, windows, steps) for each in (model, patched))
    for step, pair in enumerate(zip(theirs, ours, strict=True), 1):
        print(f"step {step}: {pair[0]:.4f} as it is, {pair[1]:.4f} patched")
    return torch.allclose(torch.tensor(ours), torch.tensor(theirs), rtol=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=512, help="the tokens in an example")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids)
    if arguments.steps < 1 or not 4 <= arguments.context <= 8192:
        parser.error("--steps must be at least 1, and --context from 4 to 8192")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if not run(model, tokens.unfold(0, arguments.context, arguments.context), arguments.steps):
        sys.exit("The losses differ.")
    print("The losses are the same.")


if __name__ == "__main__":
    main()
