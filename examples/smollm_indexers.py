"""Gives each layer of SmolLM2-135M an indexer, trains the indexers against the model's own attention, and prints what
top-k attention keeps of that attention and of the model's loss.

pip install transformers
python examples/smollm_indexers.py                                      # on the GPU, if there is one
python examples/smollm_indexers.py --context 128 --k 16 --steps 150     # small enough for a CPU
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from triton_ops import indexer_topk, sparse_attention

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INDEXER_HEADS, HELD_OUT = 4, 8  # the last windows of the text are not trained on


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotary embeddings to x of shape (batch, tokens, heads, d)."""
    left, right = x.chunk(2, -1)
    return x * cos[:, :, None] + torch.cat([-right, left], -1) * sin[:, :, None]


class Indexer(nn.Module):
    def __init__(self, width: int, d: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.query, self.key, self.weights = (nn.Linear(width, each) for each in (INDEXER_HEADS * d, d, INDEXER_HEADS))

    def forward(self, hidden: Tensor, rotation: Any, lengths: Tensor, k: int) -> tuple[Tensor, Tensor]:
        hidden = self.norm(hidden.float())
        query = rotated(self.query(hidden).unflatten(-1, (INDEXER_HEADS, -1)), *rotation)
        key = rotated(self.key(hidden)[:, :, None], *rotation)[:, :, 0]
        return indexer_topk(query, key, (1 + self.weights(hidden)) / key.shape[-1] ** 0.5, k, lengths=lengths)


class TopkAttention(nn.Module):
    """Takes the place of a Llama layer's attention. A pass leaves the indexer's loss, or the mass of its keys."""

    def __init__(self, dense: Any) -> None:
        super().__init__()
        self.dense, self.k = dense, 0
        self.indexer = Indexer(dense.q_proj.in_features, dense.head_dim).to(dense.q_proj.weight.device)

    def forward(self, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> tuple[Tensor, None]:
        dense, lengths = self.dense, torch.arange(1, hidden_states.shape[1] + 1, device=hidden_states.device)
        projections = (dense.q_proj, dense.k_proj, dense.v_proj)
        query, key, value = (each(hidden_states).unflatten(-1, (-1, dense.head_dim)) for each in projections)
        query, key = rotated(query, *position_embeddings), rotated(key, *position_embeddings)
        scores, indices = self.indexer(hidden_states, position_embeddings, lengths, self.k)
        output, logsumexp, probs = sparse_attention(
            query, key, value, indices, return_logsumexp=True, return_probs=torch.is_grad_enabled()
        )
        if probs is not None:
            log_probs = scores.masked_fill(indices < 0, torch.finfo(scores.dtype).min).log_softmax(-1)
            self.loss = nn.functional.kl_div(log_probs, probs, reduction="none").sum(-1).mean()
        else:
            # One block holds every key. Only the queries that see more than k have anything to lose.
            every_key = {"indices": torch.zeros_like(indices[..., :1]), "block": len(lengths), "lengths": lengths}
            whole = sparse_attention(query, key, value, **every_key, return_logsumexp=True).logsumexp
            self.mass = (logsumexp - whole)[:, min(self.k, len(lengths) - 1) :].exp().mean()
        return dense.o_proj(output.flatten(-2)), None


def run(model: Any, windows: Tensor, k: int, steps: int) -> list[tuple[float, float]]:
    """Returns the mass and the loss with all keys, with untrained indexers, and with trained ones."""
    torch.manual_seed(0)
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn = TopkAttention(layer.self_attn)
    layers, results = [layer.self_attn for layer in model.model.layers], []

    def forward(ids: Tensor, k: int) -> Any:
        for layer in layers:
            layer.k = k
        return model(ids, labels=ids, use_cache=False).loss

    @torch.no_grad()
    def evaluate(title: str, k: int) -> None:
        loss = forward(windows[-HELD_OUT:], k).item()
        results.append((mass := torch.stack([layer.mass for layer in layers]).mean().item(), loss))
        print(f"{title}: the keys hold {mass:.1%} of the attention's mass, and the loss is {loss:.3f}", flush=True)

    evaluate("All keys", context := windows.shape[1])
    evaluate(f"{k} keys, before training", k)
    optimizer = torch.optim.Adam([each for layer in layers for each in layer.indexer.parameters()], 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(1, steps + 1):
        # An indexer learns only about the keys that it chose, so a new one starts by choosing all.
        forward(windows[torch.randint(len(windows) - HELD_OUT, (1,))], context)
        (divergence := torch.stack([layer.loss for layer in layers]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % max(steps // 10, 1) == 0:
            print(f"Step {step}: the indexers' KL divergence is {divergence.item():.3f}", flush=True)
    evaluate(f"{k} keys, after training", k)
    return results


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: Python's own language reference)")
    for flag, default in {"context": 1024, "k": 128, "steps": 500}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"(default: {default})")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if not (0 < options.k < options.context and options.steps > 0):
        parser.error("--k must be positive and below --context, and --steps positive")
    try:
        text = (
            options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(dict.fromkeys(topics.values()))
        )
    except (OSError, UnicodeError) as error:
        parser.error(f"--text {options.text} cannot be read as UTF-8: {error}")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0].to(device)
    if len(ids) < (needed := (HELD_OUT + 1) * options.context):
        parser.error(f"the text has {len(ids)} tokens, and at least {needed} are needed")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
        run(model.to(device), ids.unfold(0, options.context, options.context), options.k, options.steps)
