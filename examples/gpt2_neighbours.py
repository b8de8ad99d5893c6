"""Finds the nearest tokens in GPT-2's embeddings by Euclidean distance, and checks them against all the distances.

pip install transformers
python examples/gpt2_neighbours.py " king" " Paris" " seven"
"""

import argparse

import torch
from torch import Tensor

from triton_ops import linear_topk


def nearest(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """|q - p|^2 is |q|^2 - 2 (q.p - |p|^2 / 2), so the nearest point has the largest score with this bias."""
    return linear_topk(queries, points, k, bias=points.square().sum(-1) / -2).indices


def are_nearest(queries: Tensor, points: Tensor, indices: Tensor) -> bool:
    """By their distances in float64, because float32 may order two points that are almost equally far either way."""
    distances = torch.cdist(queries.double(), points.double()).square()
    best = distances.topk(indices.shape[-1], largest=False).values
    return torch.allclose(distances.gather(-1, indices), best, rtol=0, atol=1e-5 * distances.max().item())


def main() -> None:
    from transformers import AutoModel, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="+", help="each is looked up token by token")
    parser.add_argument("--k", type=int, default=8)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    options = parser.parse_args()
    tokenizer, device = AutoTokenizer.from_pretrained(options.model), "cuda" if torch.cuda.is_available() else "cpu"
    points = AutoModel.from_pretrained(options.model).get_input_embeddings().weight.detach().to(device)
    ids = [each for word in options.words for each in tokenizer.encode(word)]
    if not ids:
        parser.error("the words have no tokens")
    indices = nearest(points[ids], points, options.k)
    for token, row in zip(ids, indices.tolist(), strict=True):
        print(f"{tokenizer.decode([token])!r}: {', '.join(repr(tokenizer.decode([each])) for each in row)}")
    if not are_nearest(points[ids], points, indices):
        raise SystemExit("These are not the nearest by the float64 distances.")
    print(f"They are the nearest of all {len(points)} tokens.")


if __name__ == "__main__":
    main()
