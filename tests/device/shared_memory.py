"""Compiles each op's default and shipped configs for five NVIDIA targets, and checks that they fit in shared memory.

A script, as the interpreter cannot compile. Its arguments may name fewer targets. Every shipped call is planned with
and without each optional operand, and the largest launch of each kind is compiled.
"""

import contextlib
import functools
import itertools
import json
import math
import multiprocessing
import os
import re
import sys
from dataclasses import replace
from unittest import mock

import torch
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tests.ops.attention.support import probs_of
from tests.ops.indexer.support import indexer_backward_of
from tests.ops.moe.support import with_every_gate_option
from triton_ops.core.compilation import variant_of
from triton_ops.core.gpu import Gpu
from triton_ops.core.plan import Buffer, View
from triton_ops.core.tensors import contiguous
from triton_ops.ops.head.linear_log_softmax import LinearLogSoftmaxMoments
from triton_ops.tuning.calls import parse_line, tunable_ops
from triton_ops.tuning.folders import SHIPPED

GPUS = {
    "sm_80": Gpu("A100", 108, 166_912, "sm_80"),
    "sm_86": Gpu("A10", 72, 101_376, "sm_86"),
    "sm_90": Gpu("H100", 132, 232_448, "sm_90"),
    "sm_100": Gpu("B200", 148, 232_448, "sm_100"),
    "sm_120": Gpu("RTX 5090", 170, 101_376, "sm_120"),
}
# These are on the paths that no shipped call takes: few rows, float32 with and without TF32, float16 and float64.
MORE_LINES = """
linear_topk --shape 64x1024 --n 1048576 --k 10 --dtype bf16
linear_topk_log_softmax --shape 4096x1024 --n 50257 --k 4 --dtype fp16
linear_gather_log_softmax --shape 64x1024 --n 151936 --k 1 --dtype bf16
linear_log_softmax_backward --shape 64x1024 --n 151936 --k 1 --dtype bf16
linear_cross_entropy --shape 64x1024 --n 151936 --dtype fp16 --unrounded
linear_cross_entropy --shape 4096x1024 --n 151936 --dtype bf16
moe_experts --shape 8192x2048 --k 8 --experts 64 --inner 1024
moe_experts_backward --shape 8192x2048 --k 8 --experts 64 --inner 1024
moe_experts_backward --shape 8192x2048 --k 8 --experts 64 --inner 1024 --dtype fp16
moe_route --shape 4096x4096 --k 8 --groups 8 --top-groups 4 --dtype fp64
gather_log_softmax --shape 4096x151936 --k 64 --dtype fp64
topk --shape 4096x32768 --k 2048 --dtype fp64
indexer_topk --shape 2048x128x256 --k 64 --block 2 --dtype fp16
indexer_topk --shape 2048x128x256 --k 64 --block 2
indexer_topk --shape 2048x4x256 --k 64 --block 256 --key-mask --dtype bf16
indexer_topk --shape 2048x16x250 --k 64 --key-mask --dtype bf16
sparse_attention_backward --shape 2048x64x576 --k 64 --dtype bf16
sparse_attention_backward --shape 2048x32x128 --k 64
"""


def listed_calls():
    """Each with its shipped config, or None."""
    entries = [entry for path in sorted(SHIPPED.glob("*/*.json")) for entry in json.loads(path.read_text())["entries"]]
    for entry in [*entries, *({"call": line, "config": None} for line in MORE_LINES.strip().splitlines())]:
        (call,) = parse_line(entry["call"])
        yield call, call.space.decode(entry["config"])


def optional_fields(call):
    """The changes to a description that add an optional operand or result, and those that take one away."""
    if call.name == "pointwise" or call.family == "attention":
        return [], []
    first, fields = call.specs[0], {each.name for each in call.parameters if each.is_described}
    row = contiguous(first.shape[:-1], torch.float32)
    of_rows, table = row._replace(dtype=torch.int64), getattr(call, "table_spec", None)
    bias = contiguous(table.shape[:-1], table.dtype) if table else contiguous(first.shape[-1:], torch.float32)
    moment = {"normalisers": contiguous((*row.shape, 3), torch.float32)}
    present = [
        {"bias": bias},
        {"temperatures": row},
        {"softcap": float},
        {"ignore_index": int},
        {"return_stats": True},
        {"round_logits": False},
        {"label_smoothing": float},
        {"grad_logit_sum": row, "class_weights": bias},
        {"grad_entropy": row, "grad_logsumexp": row, **moment},
        {"mask": of_rows},
        {"return_scores": True, "return_counts": True},
        {"ps": row},
        *({name: of_rows} for name in ("lengths", "starts", "ks") if getattr(call, "dim", -1) == -1),
    ]
    absent = [{"bias": None}, {"keeps": False}, {"weights_dtype": None, "down_dtype": None}]
    return [[each for each in kind if each.keys() <= fields] for kind in (present, absent)]


def forms_of(call):
    """As it is, with each optional operand, with all of them, and without each that it has."""
    present, absent = optional_fields(call)
    every = {name: value for each in present for name, value in each.items()}
    yield from (replace(call, **each) for each in ({}, *present, every, *absent))
    if call.name == "linear_gather_log_softmax":
        yield from (LinearLogSoftmaxMoments(**replace(call, **each).__getstate__()) for each in ({}, every))
    if call.name.startswith("moe_experts"):
        yield from with_every_gate_option(call)
    if call.name == "indexer_topk":
        yield indexer_backward_of(call)
    if call.name == "sparse_attention":
        yield probs_of(call)


def kind_and_size(launch):
    """Of two launches of one kind, that of the larger size takes at least as much shared memory.

    A pipelined kernel's use is hard to foresee and near the limit, so each of its tiles and operands makes a kind.
    """
    constants = {name: x for name, x in launch.named.items() if name.isupper()}
    sizes = [x for x in constants.values() if type(x) is int and x > 0]
    width = max((x.dtype.itemsize for x in launch.arguments[:1] if isinstance(x, Buffer)), default=0)
    if not launch.stages:
        slots = getattr(constants.get("EXPERTS"), "slots", 1)
        return launch.kernel, (slots * width * math.prod(sizes), launch.warps, -launch.arguments.count(None))
    operands = [(x is None, isinstance(x, Buffer), isinstance(x, View)) for x in launch.arguments]
    tile = repr({name: x for name, x in constants.items() if name not in ("K_STEPS", "ACTIVATION")})
    return (launch.kernel, launch.warps, launch.stages, tile, *operands), constants.get("K_STEPS", 0)


def largest_launches(gpu):
    largest = {}
    for (listed, shipped), precision in itertools.product(listed_calls(), ("ieee", "tf32")):
        torch.backends.cuda.matmul.fp32_precision = precision
        for call in forms_of(listed) if precision == "ieee" or listed.family in ("experts", "attention") else ():
            problem = call.problem(gpu)
            is_legal = shipped and hasattr(call, "space") and not call.space.why_illegal(shipped, problem)
            for config in {None, shipped if is_legal else None}:
                for launch in call.plan(problem, config).launches:
                    kind, size = kind_and_size(launch)
                    if kind not in largest or size > largest[kind][0]:
                        largest[kind] = size, launch, str(call)
    return [each[1:] for each in largest.values()]


class Allocated(Exception):
    """It ends a compilation early, and carries the bytes of shared memory."""


def shared_bytes(launch, target):
    """With what inline PTX declares. Triton stops once it has laid the memory out, which saves most of its time."""
    make_llir = CUDABackend.make_llir

    def up_to_the_allocation(backend, module, *others):
        def stop(passes, *_):
            passes.run(module, "allocate")
            raise Allocated(module.get_int_attr("ttg.shared") + sum(map(int, re.findall(r"smem\[(\d+)", str(module)))))

        is_probe = launch.kernel.__name__ not in str(module)  # a kernel may compile another, to see what Triton does
        with contextlib.nullcontext() if is_probe else mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            return make_llir(backend, module, *others)

    try:
        with (
            mock.patch.object(CUDABackend, "make_llir", up_to_the_allocation),
            mock.patch.dict(os.environ, TRITON_ALWAYS_COMPILE="1"),
        ):
            variant_of(launch).compile(target)
    except Allocated as allocated:
        return allocated.args[0]
    raise AssertionError("Triton's passes have changed")


@functools.cache
def cases_for(name):
    return largest_launches(GPUS[name])


def size_of_case(name, number):
    return shared_bytes(cases_for(name)[number][0], GPUTarget("cuda", int(name.removeprefix("sm_")), 32))


def faults_on(name):
    cases, limit = cases_for(name), GPUS[name].shared_memory
    with multiprocessing.get_context("fork").Pool() as pool:
        sizes = pool.map(functools.partial(size_of_case, name), range(len(cases)), chunksize=1)
    print(f"{name}: the largest of {len(cases)} launches takes {max(sizes)} of {limit} bytes", flush=True)
    return [
        f"{name}: {size} bytes for {call}: {launch}"
        for size, (launch, call) in zip(sizes, cases, strict=True)
        if size > limit
    ]


if __name__ == "__main__":
    assert {call.function for call, _ in listed_calls()} >= {op.name for op in tunable_ops()} - {"pointwise"}
    sys.exit("\n".join(fault for name in sys.argv[1:] or GPUS for fault in faults_on(name)) or None)
