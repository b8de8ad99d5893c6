"""How close the looked-up config comes to a whole sweep's best, on random top-k shapes that have no entry.

Needs a GPU, and stores nothing.
"""

import argparse
import math
import random
import statistics
from collections.abc import Iterator

import torch

from triton_ops.core.tensors import contiguous
from triton_ops.ops.topk.cases import TopkCase
from triton_ops.tuning.sweeps.sweep import sweep


def random_calls(seed: int) -> Iterator[TopkCase]:
    """Sizes are uniform in log space. One call in four keeps a length that is no multiple of 8."""
    generator = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    while True:
        rows, n = between(1, 2**15), between(16, 2**20)
        n = n if generator.random() < 0.25 else n // 8 * 8
        k = between(1, min(n // 2, 2048))
        dtype = generator.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        largest, is_sorted = generator.random() < 0.8, generator.random() < 0.8
        if rows * n <= 2**28:
            yield TopkCase(contiguous((rows, n), dtype), k, largest=largest, sorted=is_sorted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20)
    arguments = parser.parse_args()
    calls = [call for call, _ in zip(random_calls(arguments.seed), range(arguments.count), strict=False)]

    print("best µs, looked up µs, heuristic µs, call")
    looked_up, heuristic = [], []
    for job, outcome, error in sweep(calls, torch.device("cuda", 0)):
        if error or outcome.failures:
            raise SystemExit(f"{job.call}: {error or outcome.failures}")
        # The best is the fastest on randn, even if hard data would keep it from winning.
        best, found, default = (
            min(outcome.screened.values()).us,
            outcome.screened[job.in_use].us,
            outcome.screened[job.configs[0]].us,
        )
        looked_up.append(found / best)
        heuristic.append(default / best)
        print(f"{best:8.2f} {found:8.2f} {default:8.2f}  {job.call}", flush=True)
    for name, ratios in (("Looked up", looked_up), ("Heuristic", heuristic)):
        print(f"{name}: {statistics.geometric_mean(ratios):.3f} times the best, at worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
