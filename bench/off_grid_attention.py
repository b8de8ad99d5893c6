"""Both passes of sparse attention beside masked SDPA, by the wall clock, on shapes that have no entry. Needs a GPU.

SDPA gets a ready mask, as in a model whose layers share one, so it does better here than in `triton-ops bench`.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.timing import wall_microseconds

_CAUSAL_HEADS = (
    "9x64 --kv-heads 3 --k 256",
    "16x64 --kv-heads 4 --k 512",
    "16x64 --kv-heads 4 --k 2048",
    "32x128 --kv-heads 8 --k 1024",
    "8x256 --k 300",
    "24x96 --kv-heads 2 --k 64 --block 16",
    "48x160 --dv 128 --kv-heads 4 --k 32 --block 32 --per-head",
    "16x128 --kv-heads 16 --k 8 --block 64 --sinks",
)
SHAPES = (
    *(f"{tokens}x{heads} --lengths --dtype bf16" for tokens in (4096, 16384) for heads in _CAUSAL_HEADS),
    *(f"4096x16x576 --latent --dv 512 --k 2048 --lengths --dtype {dtype}" for dtype in ("bf16", "fp32")),
    "4096x32x512 --latent --k 640 --sinks --lengths --dtype bf16",
    "4096x32x128 --kv-heads 8 --k 2048 --dtype fp16",
    "4096x8x64 --kv-heads 2 --k 512 --lengths",
    "4x4096x12x64 --kv-heads 12 --k 256 --lengths --dtype bf16",
    "12000x9x64 --kv-heads 3 --k 1000 --dtype bf16",
)


def milliseconds(shape: str, device: torch.device) -> list[float]:
    """Returns ours, and then SDPA's."""
    (call,) = parse_line(f"sparse_attention --shape {shape}")
    inputs = call.make_inputs("randn", device)
    leaves = [inputs[at].requires_grad_() for at in call.differentiated]
    grad = torch.randn_like(call.ours(*inputs)[0])

    def both_passes(forward: Callable[..., Sequence[Tensor]]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(forward(*inputs)[0], leaves, grad)

    with mock.patch.object(type(call), "_mask", return_value=call._mask(*inputs[3:7])):
        steps = [both_passes(call.ours), both_passes(call.baseline)]
        for step in steps:
            step()
        return [each / 1000 for each in wall_microseconds(steps, rounds=3, repeats=5)]


if __name__ == "__main__":
    for shape in SHAPES:
        ours, theirs = milliseconds(shape, torch.device("cuda"))
        print(f"{ours:8.2f} ms, SDPA {theirs:8.2f} ms, {theirs / ours:5.2f}x  {shape}", flush=True)
