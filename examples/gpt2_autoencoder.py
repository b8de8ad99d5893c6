"""Trains a top-k sparse autoencoder on GPT-2's activations, with an auxiliary loss that revives dead latents.

pip install transformers
python examples/gpt2_autoencoder.py save activations.pt     # computes on the CPU
python examples/gpt2_autoencoder.py train activations.pt    # on the GPU, if there is one
python examples/gpt2_autoencoder.py train activations.pt --batch-topk
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from triton_ops import linear_batch_topk, linear_topk, sparse_matmul

LAYER, CONTEXT = 8, 128
DEAD_AFTER = 10  # steps in which no token has chosen a latent
AUXILIARY_SHARE = 1 / 32


class Autoencoder(torch.nn.Module):
    def __init__(self, width: int, latents: int, k: int, batch_topk: bool) -> None:
        super().__init__()
        directions = torch.nn.functional.normalize(torch.randn(latents, width))
        self.k, self.batch_topk, self.bias = k, batch_topk, torch.nn.Parameter(torch.zeros(latents))
        # Both have a row for each latent, which is the layout that the sparse products read fastest.
        self.encoder, self.decoder = torch.nn.Parameter(directions / 4), torch.nn.Parameter(directions)
        self.register_buffer("idle_steps", torch.zeros(latents, dtype=torch.int64))

    def reconstruct(self, x: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = linear_topk(x, self.encoder, k, bias=bias, sorted=False)
        return sparse_matmul(values.relu(), indices, self.decoder), indices

    def reconstruct_batch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """As in SAELens, a score is scaled by the norm of its decoder's row, and so counts what it would add."""
        norms = self.decoder.norm(dim=1)
        values, indices, offsets = linear_batch_topk(x, self.encoder * norms[:, None], self.k, bias=self.bias * norms)
        return sparse_matmul(values.relu() / norms[indices], indices, self.decoder, offsets=offsets), indices

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The share of the variance that is left unexplained, and the same for the dead latents' fit of the rest."""
        reconstruction, indices = (
            self.reconstruct_batch(x) if self.batch_topk else self.reconstruct(x, self.bias, self.k)
        )
        self.idle_steps.add_(1).index_fill_(0, indices.flatten(), 0)
        error = x - reconstruction
        # A bias of -inf keeps the living latents out. Where one fills a spare place, relu makes its value 0.
        of_dead = self.bias.masked_fill(self.idle_steps < DEAD_AFTER, -torch.inf)
        revival, _ = self.reconstruct(x, of_dead, min(4 * self.k, len(self.bias)))
        return _share(error, x), _share(error.detach() - revival, error.detach())


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return part.square().sum() / whole.square().sum()


def save(path: Path, text: str, tokens: int) -> None:
    from transformers import AutoModel, AutoTokenizer

    name = "openai-community/gpt2"
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    if ids.numel() < CONTEXT:
        raise SystemExit(f"The text has {ids.numel()} tokens, and at least {CONTEXT} are needed.")
    model, windows = AutoModel.from_pretrained(name), ids[0].unfold(0, CONTEXT, CONTEXT)
    with torch.no_grad():
        # The first position's activation is tens of times larger than the others.
        parts = [model(each, output_hidden_states=True).hidden_states[LAYER][:, 1:] for each in windows.split(16)]
    torch.save(activations := torch.cat(parts).flatten(0, 1).half(), path)
    print(f"Saved activations of shape {list(activations.shape)} to {path}")


def train(activations: Tensor, latents: int, k: int, rows: int, steps: int, batch_topk: bool = False) -> list[float]:
    torch.manual_seed(0)
    device, data = activations.device, activations.float()
    data = (data - data.mean(0)) / data.std(0).mean()
    model, losses = Autoencoder(data.shape[1], latents, k, batch_topk).to(device), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=device.type == "cuda")
    for step in range(1, steps + 1):
        with torch.autocast(device.type, torch.bfloat16):
            unexplained, auxiliary = model(data[torch.randint(len(data), (rows,), device=device)])
        (unexplained + AUXILIARY_SHARE * auxiliary).backward()
        optimizer.step()
        optimizer.zero_grad()
        if not batch_topk:  # the scaling already keeps a large norm from hiding behind a small score
            model.decoder.data = torch.nn.functional.normalize(model.decoder.data)
        if step == 1 or step % max(steps // 10, 1) == 0:
            losses.append(unexplained.item())
            dead = (model.idle_steps >= DEAD_AFTER).sum().item()
            print(
                f"Step {step}: {losses[-1]:.1%} of the variance is unexplained, and {dead} latents are dead", flush=True
            )
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["save", "train"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: Python's own language reference)")
    for flag, default in {"tokens": 32768, "latents": 16384, "k": 32, "rows": 4096, "steps": 500}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"(default: {default})")
    parser.add_argument("--batch-topk", action="store_true", help="keep k latents for each token only on average")
    options = parser.parse_args()
    if options.action == "save" and options.file.exists():
        parser.error(f"{options.file} exists; name a new file, or delete this one")
    elif options.action == "save":
        chapters = "\n".join(dict.fromkeys(topics.values()))
        save(options.file, options.text.read_text(encoding="utf-8-sig") if options.text else chapters, options.tokens)
    else:
        loaded = torch.load(options.file, "cuda" if torch.cuda.is_available() else "cpu", weights_only=True)
        train(loaded, options.latents, options.k, options.rows, options.steps, options.batch_topk)
