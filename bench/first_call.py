"""The wall time of a process's first `topk` with an empty Triton cache, on several shapes. Needs a GPU."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.data import USUAL_DATA

CALLS = (
    "--shape 16384x256 --k 8",
    "--shape 32x24000 --k 300",
    "--shape 2048x16000 --k 4000",
    "--shape 4096x151936 --k 64 --dtype bf16",
    "--shape 512x100000 --k 1000 --dtype fp64",
    "--shape 2048x65536 --k 2048",
    "--shape 1024x100001 --k 4000 --dtype bf16",
    "--shape 64x262144 --k 2048",
    "--shape 1x16777216 --k 16384",
)


def seconds_for(words: str) -> float:
    (call,) = parse_line(f"topk {words}")
    inputs = call.make_inputs(USUAL_DATA, torch.device("cuda", 0))
    torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        start = time.perf_counter()
        call.ours(*inputs)
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| `topk` | Seconds |\n|---|--:|")
    for words in CALLS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            print(f"| `{words}` | {process.submit(seconds_for, words).result():.1f} |", flush=True)


if __name__ == "__main__":
    main()
