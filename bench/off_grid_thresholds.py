"""How close the thresholds come to memory speed, on random shapes that have no entry. Needs a GPU.

A call's floor is the time in which 3.0 TB/s read its input, and for a mask also write its result.
"""

import argparse
import math
import random
import statistics
from collections.abc import Iterator

import torch

from triton_ops.ops.thresholds.kernels.mass import MOST_CLASSES
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.timing import gpu_microseconds, rotating_copies

BYTES_PER_MICROSECOND = 3e6
FAMILIES = ("ranks", "peaked top-p", "flat top-p")


def random_lines(family: str, seed: int, count: int) -> Iterator[str]:
    """Rows have 1000 to 4,000,000 elements, and an input has 50 to 800 MB. Both are uniform in log space."""
    generator = random.Random(seed)

    def between(low: float, high: float) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    for _ in range(count):
        n, share = between(1000, 4e6 if family == "ranks" else MOST_CLASSES), generator.random()
        dtype, size = generator.choice([("fp32", 4), ("fp32", 4), ("bf16", 2), ("fp16", 2)])
        rows = math.ceil(between(50e6, 800e6) / (n * size))
        op = generator.choice([f"kthvalue --k {math.ceil(share * n)}", "median", f"quantile --q {share:.3f}"])
        yield f"{op if family == 'ranks' else 'top_p_mask'} --shape {rows}x{n} --dtype {dtype}"


def times_the_floor(family: str, line: str) -> float:
    (call,) = parse_line(line)
    inputs = call.make_inputs("randn", torch.device("cuda"))
    if family == "flat top-p":  # the usual logits are 3 * randn, with p = 0.95
        inputs[:2] = inputs[0].div_(10), 0.6
    (microseconds,) = gpu_microseconds([call.ours], rotating_copies(inputs))
    return microseconds * BYTES_PER_MICROSECOND / (inputs[0].nbytes * (1 if family == "ranks" else 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=60)
    arguments = parser.parse_args()
    for family in FAMILIES:
        ratios = []
        for line in random_lines(family, arguments.seed, arguments.count):
            ratios.append(times_the_floor(family, line))
            print(f"{ratios[-1]:6.2f}  {line}", flush=True)
        print(f"{family}: {statistics.geometric_mean(ratios):.2f} times the floor, at worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
