"""Nucleus sampling on GPT-2's real logits, checked against a float64 cut and timed beside transformers' warpers.

pip install transformers
python examples/gpt2_logits.py save logits.pt      # computes on the CPU
python examples/gpt2_top_p.py logits.pt            # on the machine with the GPU
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import triton_ops
from triton_ops.tuning.timing import gpu_microseconds, rotating_copies

SETTINGS = ((0.5, None, 1.0), (0.9, None, 1.0), (0.95, None, 0.7), (0.99, None, 1.0), (0.95, 50, 0.7))


def warpers(p: float, k: int | None, temperature: float) -> LogitsProcessorList:
    """In the order in which `generate` applies them."""
    steps = [TemperatureLogitsWarper(temperature)] * (temperature != 1)
    return LogitsProcessorList([*steps, *([TopKLogitsWarper(k)] if k else []), TopPLogitsWarper(p)])


def kept_in_float64(logits: torch.Tensor, p: float, k: int | None, temperature: float) -> torch.Tensor:
    running = (logits.sort(descending=True).values[:, :k].double() / temperature).softmax(-1).cumsum(-1)
    return (running < p).sum(-1) + 1


def main(path: Path) -> None:
    logits = torch.load(path, weights_only=True).cuda()
    print(f"{torch.cuda.get_device_name()}, logits of shape {list(logits.shape)}, {logits.dtype}")
    for p, k, temperature in SETTINGS:
        ours = partial(triton_ops.top_p_mask, p=p, k=k, temperature=temperature)
        theirs = partial(warpers(p, k, temperature), None)
        exact = kept_in_float64(logits, p, k, temperature)
        wrong = [(each(logits).isfinite().sum(-1) != exact).sum().item() for each in (ours, theirs)]
        print(f"p={p} k={k} temperature={temperature}: {exact.median()} kept in the median, and at most {exact.max()}")
        print(f"  rows that differ from the float64 cut: ours {wrong[0]}, transformers {wrong[1]}")
        for rows in (1, len(logits)):
            times = gpu_microseconds([ours, theirs], rotating_copies([logits[-rows:].clone()]))
            print(f"  {rows} rows: ours {times[0]:.1f} µs, transformers {times[1]:.1f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    main(options.file)
