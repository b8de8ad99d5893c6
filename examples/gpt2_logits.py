"""Top-k of real data: GPT-2's logits for a text, checked against a stable sort and timed beside torch.topk.

pip install transformers
python examples/gpt2_logits.py save logits.pt      # computes on the CPU
python examples/gpt2_logits.py run logits.pt       # on the machine with the GPU
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch

import triton_ops
from triton_ops.tuning.timing import gpu_microseconds, rotating_copies


def save(path: Path, text: str, tokens: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    model = AutoModelForCausalLM.from_pretrained(name)
    with torch.no_grad():
        logits = torch.cat([model(window).logits[0] for window in ids.split(model.config.n_positions, dim=1)])
    torch.save(logits, path)
    print(f"Saved logits of shape {list(logits.shape)} to {path}")


def run(path: Path, k: int) -> None:
    logits = torch.load(path, weights_only=True)
    expected = torch.sort(logits, dim=-1, descending=True, stable=True)
    on_gpu = logits.cuda()
    values, indices = triton_ops.topk(on_gpu, k)
    if not (torch.equal(indices.cpu(), expected.indices[:, :k]) and torch.equal(values.cpu(), expected.values[:, :k])):
        raise SystemExit("The result differs from a stable sort on the CPU.")
    print(f"{list(logits.shape)} {logits.dtype}, k={k}: equal to a stable sort on the CPU")

    calls = [lambda x: triton_ops.topk(x, k), lambda x: torch.topk(x, k)]
    ours, theirs = gpu_microseconds(calls, rotating_copies([on_gpu]))
    print(f"{torch.cuda.get_device_name()}: triton_ops.topk {ours:.1f} µs, torch.topk {theirs:.1f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["save", "run"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: a chapter of Python's own manual)")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--k", type=int, default=50)
    options = parser.parse_args()
    if options.action == "save" and options.file.exists():
        parser.error(f"{options.file} exists; name a new file, or delete this one")
    elif options.action == "save":
        text = options.text.read_text(encoding="utf-8-sig") if options.text else topics["execmodel"]
        save(options.file, text, options.tokens)
    elif torch.cuda.is_available():
        run(options.file, options.k)
    else:
        parser.error("run needs a GPU")
