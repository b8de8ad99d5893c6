"""Compiles every kernel for the target named on the command line. A script, as the interpreter cannot compile."""

import importlib
import pkgutil
import re
import sys

import torch
from topk_support import plan_for
from triton.backends.compiler import GPUTarget

import triton_ops.kernels
from triton_ops.ops.topk.configs import Nested
from triton_ops.runtime.compilation import variant_of

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
STREAMING_KERNELS = {"tile_kernel", "block_kernel", "prune_kernel", "maxima_along_kernel", "radix_count_kernel"}


def all_kernel_names():
    modules = pkgutil.walk_packages(triton_ops.kernels.__path__, "triton_ops.kernels.")
    return {
        name for module in modules for name in vars(importlib.import_module(module.name)) if name.endswith("_kernel")
    }


def main(target):
    contiguous = [
        plan_for((4096, 64), 4),
        plan_for((4096, 256), 20, torch.float64, largest=False),
        plan_for((4096, 9001), 8, torch.bfloat16),
        plan_for((1, 65536), 40, torch.float16, largest=False, sorted=False, config=Nested(chunk=32, group=128)),
        plan_for((2, 2**16), 2**15, torch.int8),
    ]
    strided = plan_for((20000, 64), 4, dim=0).launches[0]
    compiled = set()
    for variant in {variant_of(step) for step in (strided, *(step for plan in contiguous for step in plan.launches))}:
        binary, name = variant.compile(target), variant.kernel.__name__
        compiled.add(name)
        if target.backend == "cuda" and name in STREAMING_KERNELS:
            assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", binary.asm["ptx"]), name
    assert compiled == all_kernel_names(), all_kernel_names() - compiled


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
