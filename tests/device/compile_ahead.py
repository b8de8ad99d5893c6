"""Compiles every kernel for the target named on the command line. A script, as the interpreter cannot compile."""

import importlib
import pkgutil
import re
import sys
from dataclasses import replace

import torch
from triton.backends.compiler import GPUTarget

import triton_ops
from tests.device.miscompilations import (
    pads_with_wrong_integers,
    reads_an_unset_uniform_register,
    reduces_over_interleaved_threads,
)
from tests.ops.attention.support import probs_of
from tests.ops.elementwise.plans import plan_for as pointwise_plan
from tests.ops.indexer.support import indexer_backward_of
from tests.ops.moe.support import with_every_gate_option
from tests.ops.topk.support import plan_for
from tests.support import BINARY_NAMES
from triton_ops.core import gpu as device
from triton_ops.core.compilation import compile_side_by_side, variant_of
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.core.tensors import contiguous
from triton_ops.ops.attention.heuristic import choose_blocks, choose_config, choose_gather, choose_masked
from triton_ops.ops.elementwise.configs import Flat, traversal_of
from triton_ops.ops.elementwise.ir.inference import infer
from triton_ops.ops.elementwise.ir.primitives import PRIMITIVES, PUBLIC
from triton_ops.ops.elementwise.ir.program import Instruction, Program, infer_results
from triton_ops.ops.elementwise.plan import plan_elementwise
from triton_ops.ops.head.log_softmax import GatherLogSoftmax, GatherLogSoftmaxMoments, TopkLogSoftmax
from triton_ops.ops.head.log_softmax_backward import LogSoftmaxBackward
from triton_ops.ops.moe.moe_route import MoeRoute, RouteBackward
from triton_ops.ops.thresholds.configs import Band, Sample
from triton_ops.ops.thresholds.top_p_configs import Histogram
from triton_ops.ops.thresholds.topk_mask import Keep
from triton_ops.ops.topk.configs import Cluster, Nested, Prune
from triton_ops.ops.topk.in_top_k import InTopK
from triton_ops.ops.topk.topk import Topk
from triton_ops.tuning.calls import parse_line

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SHARED_MEMORY = {80: 166_912, 90: 232_448, 100: 232_448, "gfx942": 65_536}
STREAMING_KERNELS = {"tile_kernel", "block_kernel", "prune_kernel", "maxima_along_kernel", "radix_count_kernel"}
STREAMING_KERNELS |= {"bit_planes_kernel", "band_kernel", "peaks_kernel", "mass_band_kernel", "keep_to_cut_kernel"}
STREAMING_KERNELS |= {"mark_kernel", "sample_kernel", "dispatch_kernel", "sample_rank_kernel", "mass_histogram_kernel"}
STREAMING_KERNELS |= {"sparse_matmul_kernel", "gather_linear_kernel", "pieces_kernel", "table_gradient_kernel"}
STREAMING_KERNELS |= {
    "flat_kernel",
    "tiled_kernel",
    "count_better_kernel",
    "partials_kernel",
    "route_kernel",
    "route_backward_kernel",
}


def all_kernel_names():
    modules = pkgutil.walk_packages(triton_ops.__path__, "triton_ops.")
    modules = [each for each in modules if ".device." in each.name or ".kernels." in each.name]
    return {
        name for module in modules for name in vars(importlib.import_module(module.name)) if name.endswith("_kernel")
    }


def elementwise_plans():
    """Every device function on floats and on integers, and both kernels."""
    for dtype in (torch.float32, torch.int32):
        a = torch.empty(64, 64, dtype=dtype, device="meta")
        for name in ("floor_divide", "remainder", "div_trunc", "pow"):
            yield from (pointwise_plan(name, a, other) for other in (a, 3))
    yield pointwise_plan("select_gt", a, a.T, a[0], a[0, 0])
    yield pointwise_plan("add_scaled", a, a[:, :1], 2)
    yield pointwise_plan("pow", a.bfloat16(), a.bfloat16())
    yield pointwise_plan("log", a, 2.0)


def every_binary_op():
    """One kernel with a result for each op compiles much sooner than a kernel for each."""
    layout = contiguous([64], torch.int32)
    values, results = zip(*(infer(PUBLIC[name], [layout, layout]) for name in BINARY_NAMES), strict=True)
    return plan_elementwise(
        traversal_of(dict(enumerate(values, 2)), [layout, layout, *results]), Flat(block=128, warps=1)
    )


def every_step_of_a_chain():
    layout = contiguous([64], torch.float32)
    steps = {name: Instruction(name, ["x"] * len(op.operands)) for name, op in PRIMITIVES.items() if name not in PUBLIC}
    steps |= {
        "masked_fill": Instruction("masked_fill", ["x", "to_bool", 0]),
        "full_like": Instruction("full_like", ["x", 2]),
    }
    values, results = zip(*infer_results(Program("", ["x"], steps, list(steps), {}), [layout]), strict=True)
    return plan_elementwise(traversal_of(dict(enumerate(values, 1)), [layout, *results]), Flat(block=128, warps=1))


def fused_plans():
    """The optional parts are switched on, so that each is compiled once."""
    logits, tokens = contiguous((4, 20001), torch.bfloat16), contiguous((64, 24), torch.float32)
    grad, indices = contiguous((4, 600), torch.float32), contiguous((4, 600), torch.int32)
    weights, experts = contiguous((64, 2), torch.float32), contiguous((64, 2), torch.int64)
    # Without the scores, a replay would read only the chosen logits.
    replay = {"mask": (mask := contiguous((64,), torch.bool)), "experts": experts, "return_scores": True}
    calls = [
        InTopK(logits, contiguous((4,), torch.int64), 5, finite_only=True),
        GatherLogSoftmax(logits, indices),
        LogSoftmaxBackward(grad, logits, indices, contiguous((4, 2), torch.float32), distinct=False),
        TopkLogSoftmax(contiguous((64, 120), torch.float32), 2),  # long enough for a vector in each thread
        Keep(logits, indices, None, -1, "value"),
        MoeRoute(tokens, contiguous((24,), torch.float32), 2, "sigmoid", 2, return_scores=True, return_counts=True),
        MoeRoute(doubles := tokens._replace(dtype=torch.float64), None, 2, "softmax", 2),
        GatherLogSoftmaxMoments(doubles, experts, softcap=float),
        MoeRoute(tokens, None, 2, "softmax", 2),
        MoeRoute(contiguous((64, 2304), torch.float32), None, 2, "sqrt_softplus", return_counts=True, **replay),
        RouteBackward(weights, tokens, tokens, experts, "softmax", True, mask, may_repeat=True),
    ]
    yield from (call.plan(call.problem(UNNAMED_GPU), None) for call in calls)
    long_rows = contiguous((4096, 9001), torch.float32)
    with_lengths = Topk(long_rows, 2, by="abs", lengths=contiguous((4096,), torch.int32))
    yield with_lengths.plan(with_lengths.problem(UNNAMED_GPU), None)


def cluster_plans(target):
    """Where there are clusters, each kernel is compiled for several members."""
    members = 4 if target.arch in (90, 100) else 1
    for line, config in {
        "nanquantile --shape 64x20001 --q 0.3 --dtype bf16": Sample(members, 1024, 8, 4096, 4),
        "top_p_mask --shape 64x40000": Histogram(members, 4096, 4),
        "topk --shape 8x8192 --k 512 --unsorted": Cluster(members, 4),
    }.items():
        (call,) = parse_line(line)
        yield call.plan(call.problem(UNNAMED_GPU), config)


def threshold_plans():
    """Each other algorithm, with the optional parts. A list's steps are the same kernels, and are left out."""
    lines = [
        "quantile --shape 4096x1024 --q 0.5 --dtype bf16",
        "nanquantile --shape 1x4194304 --quantiles 2 --interpolation nearest",
        "nanmedian --shape 2x65536 --dtype fp64",
        "topk_mask_per_row --shape 64x32 --by abs --dtype int8",
        "top_p_mask --shape 256x16384 --dtype bf16",
        "topk --shape 4096x64 --k 4 --starts --int32",
    ]
    for call in (call for line in lines for call in parse_line(line)):
        config = Band(16, 4096, 1, 8192, 4) if call.name == "nanquantile" else None
        plan = call.plan(call.problem(UNNAMED_GPU._replace(architecture="sm_80")), config)
        kept = {each.kernel: each for each in reversed(plan.launches) if each.kernel.__name__ != "tile_kernel"}
        yield replace(plan, steps=list(kept.values()))


def product_calls():
    """The optional parts are switched on here too."""
    lines = [
        "sparse_matmul --shape 1x256 --n 64 --k 512 --dtype bf16",
        "gather_linear --shape 64x256 --n 64 --k 4 --dtype bf16 --bias",
        "table_gradient --shape 512x256 --n 64 --k 16 --dtype bf16 --float32-table",
        "linear_topk --shape 1024x128 --n 50257 --k 8 --dtype bf16 --bias",
        "linear_topk --shape 1024x128 --n 50257 --k 8",
    ]
    yield from (call for line in lines for call in parse_line(line))
    row, normalisers = contiguous((1024,), torch.float32), contiguous((1024, 3), torch.float32)
    for op, options in {
        "linear_gather_log_softmax": {"ignore_index": int, "return_stats": True},
        "linear_topk_log_softmax": {},
        "linear_log_softmax_backward": {"normalisers": normalisers, "grad_entropy": row, "grad_logsumexp": row},
    }.items():
        (call,) = parse_line(f"{op} --shape 1024x128 --n 50257 --k 8 --dtype bf16 --bias")
        yield replace(call, temperatures=row, softcap=float, **options)
    (call,) = parse_line("linear_cross_entropy --shape 1024x128 --n 50257 --dtype bf16")
    yield call
    (call,) = parse_line("linear_cross_entropy --shape 1024x128 --n 50257 --dtype fp16 --bias --unrounded")
    numbers = dict.fromkeys(("softcap", "label_smoothing", "z_loss"), float)
    yield replace(call, temperatures=row, class_weights=call.bias, **numbers)


def ragged_plans():
    for line in ("linear_batch_topk --shape 64x64 --n 64 --k 4", "sparse_matmul --shape 64x64 --n 64 --k 4 --ragged"):
        (call,) = parse_line(line)
        plan = call.plan(call.problem(UNNAMED_GPU), None)
        yield replace(plan, steps=[each for each in plan.launches if each.kernel.fn.__module__.endswith("ragged")])


def experts_calls():
    """With descriptors and with gathers, and with runs that may be cut into pieces."""
    lines = [
        "moe_dispatch --shape 64x256 --k 2 --experts 8 --dtype bf16",
        "moe_experts --shape 8192x256 --k 8 --experts 8 --inner 256 --dtype bf16",
        "moe_experts_backward --shape 8192x256 --k 8 --experts 8 --inner 512 --dtype bf16 --activation gelu",
        "moe_experts_backward --shape 64x256 --k 2 --experts 8 --inner 64 --dtype fp16 --activation relu",
        "grouped_linear --shape 64x21 --experts 8 --n 21 --bias --transposed",
    ]
    calls = [call for line in lines for call in parse_line(line)]
    return [*calls, *(each for call in calls[1:3] for each in with_every_gate_option(call))]


def experts_plans(target):
    """Their products are checked here, against the shared memory of a GPU with that target."""
    gpu = UNNAMED_GPU._replace(shared_memory=SHARED_MEMORY[target.arch])
    for call in experts_calls():
        yield (plan := call.plan(call.problem(gpu), None))
        for binary in [variant_of(x).compile(target) for x in plan.launches if "TILE" in x.named and x.stages]:
            assert binary.metadata.shared <= gpu.shared_memory, (call.name, binary.name)


def product_plans():
    """Their top-k launches are left to the other plans."""
    for call in product_calls():
        plan = call.plan(call.problem(UNNAMED_GPU), None)
        yield replace(plan, steps=[each for each in plan.launches if ".topk." not in each.kernel.fn.__module__])


def check_the_tiled_products(call, target):
    """A call's must use one instruction, and fit in the shared memory that its config is checked against."""
    plan = call.plan(problem := call.problem(UNNAMED_GPU._replace(architecture=f"sm_{target.arch}")), None)
    binaries = [each.compile(target) for each in {variant_of(x) for x in plan.launches if "K_STEPS" in x.named}]
    used = [{*re.findall(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync", each.asm["ptx"])} for each in binaries]
    assert all(each == used[0] != set() for each in used), call.name
    assert all(each.metadata.shared <= plan.config.shared_memory(problem) for each in binaries), call.name
    if target.arch == 90:  # with more, the assembler has made each instruction of the product wait for the last
        assert all(each.asm["sass"].count("WARPGROUP.ARRIVE") == 1 for each in binaries), call.name


def check_the_histograms(binary):
    """They count in shared memory. Our own would count an element twice if two threads held it."""
    ptx = binary.asm["ptx"]
    for instruction in ("red.shared.add", "atom.shared.add.u32 place"):
        sizes = re.findall(re.escape(instruction) + r".*-> tensor<(\d+)x", binary.asm["ttgir"])
        assert ptx.count(instruction) * 32 * binary.metadata.num_warps == sum(map(int, sizes)), binary.name
    assert binary.name != "radix_count_kernel" or "vote.sync" not in ptx


def indexer_plans(target):
    """Both passes, with TMA and with pointers, and with every option."""
    gpu = UNNAMED_GPU._replace(shared_memory=SHARED_MEMORY[target.arch])
    for flags in ("32x128 --lengths", "3x24 --lengths --starts --key-mask --block 100 --no-relu --no-weights"):
        (call,) = parse_line(f"indexer_topk --shape 512x{flags} --k 2048 --keys 32768 --dtype bf16")
        for each in (call, indexer_backward_of(call)):
            plan = each.plan(each.problem(gpu), None)
            yield replace(plan, steps=[x for x in plan.launches if "HEADS" in x.named or x is plan.launches[-1]])


def attention_plans(target):
    """Both passes of each algorithm, with few options and with all."""
    gpu = UNNAMED_GPU._replace(shared_memory=SHARED_MEMORY[target.arch], architecture=f"sm_{target.arch}")
    every_option = "--starts --lengths --key-mask --kv-heads 2 --per-head"
    for flags, choose in (
        ("64x576 --k 256 --latent --dv 512", choose_config),
        ("96x512 --k 256 --latent", choose_config),
        ("16x64 --k 200", choose_gather),
        (f"6x80 --dv 40 --k 30 --block 12 {every_option}", choose_gather),
        (f"6x128 --k 30 --block 12 {every_option}", choose_masked),
        ("9x64 --k 200 --kv-heads 3", choose_masked),
        (f"32x64 --k 4 --block 100 {every_option}", choose_blocks),
    ):
        lines = (
            f"{op} --shape 512x{flags} --dtype bf16" for op in ("sparse_attention --sinks", "sparse_attention_backward")
        )
        forward, backward = (parse_line(line)[0] for line in lines)
        plans = []
        for call in (forward, backward):
            problem = call.problem(gpu)
            plans.append(call.plan(problem, choose(problem)))
        if choose is choose_gather:
            plans.append(probs_of(forward).plan(probs_of(forward).problem(gpu), None))
        for plan in plans:
            yield replace(plan, steps=[x for x in plan.launches if "attention" in x.kernel.fn.__module__])


def main(target):
    device.HAS_INLINE_SMEM = target.backend == "cuda"
    plans = [
        plan_for((4096, 64), 4),
        plan_for((4096, 256), 8),
        plan_for((4096, 512), 4, torch.int8),
        plan_for((4096, 256), 20, torch.float64, largest=False),
        plan_for((4096, 9001), 8, torch.bfloat16),
        plan_for((1, 65536), 40, torch.float16, largest=False, sorted=False, config=Nested(chunk=32, group=128)),
        plan_for((2, 2**16), 2**15, torch.int8),
        plan_for((4096, 65536), 200, torch.int16, config=Prune(32, 256, headroom=1, warps=16, split=False)),
        plan_for((2, 5000), 5000),
        plan_for((2, 9000), 9000, sorted=False),
        plan_for((2**17, 32), 2048, dim=0, sorted=False),
        *elementwise_plans(),
        *fused_plans(),
        *threshold_plans(),
        *cluster_plans(target),
        *ragged_plans(),
        *product_plans(),
        *experts_plans(target),
        *indexer_plans(target),
        *attention_plans(target),
        every_binary_op(),
    ]
    strided = plan_for((20000, 64), 4, dim=0).launches[0]
    # A strided row is read one element at a time, and beside a float64 result a float32 two at a time.
    narrow = {
        variant_of(plan.launches[0]) for plan in (plan_for((60, 3), 40, dim=0, sorted=False), every_step_of_a_chain())
    }
    compiled = set()
    variants = narrow | {variant_of(step) for step in (strided, *(step for plan in plans for step in plan.launches))}
    for variant, binary in compile_side_by_side(variants, target).items():
        compiled.add(name := variant.kernel.__name__)
        if target.backend == "cuda":
            check_the_histograms(binary)
            assert not reduces_over_interleaved_threads(binary), name
            assert not pads_with_wrong_integers(binary), name
            # A kernel that reads its input before it waits relies on this order in the launch before it.
            assert re.findall(r"griddepcontrol\.(\w+)", binary.asm["ptx"])[:1] != ["launch_dependents"], name
        if target.arch == 90 and "warp_group_dot" in binary.asm["ttgir"]:
            assert not reads_an_unset_uniform_register(binary), name
        if variant.cluster > 1:  # Triton must take each member for a whole program, and leave the cluster to the launch
            assert binary.packed_metadata[1] == variant.cluster, name
            assert not re.search("reqnctapercluster|clusterid", binary.asm["ptx"]), name
        if name.startswith("latent_"):  # they are near the limit of registers, past which every matmul would wait
            assert not re.search(r"\b(STL|LDL)\b", binary.asm["sass"]), name
        if target.arch == 90 and name == "scores_kernel":  # its queries go to shared memory once, before the loop
            assert "local_alloc %" not in binary.asm["ttgir"].rpartition("scf.for")[2]
        if target.backend == "cuda" and name in STREAMING_KERNELS and variant not in narrow:
            assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", binary.asm["ptx"]), name
    in_gluon = {"latent_forward_kernel", "latent_backward_kernel"} if target.arch != 90 else set()
    with_tma = set() if SHARED_MEMORY[target.arch] >= device.SMEM_WITH_TMA else {"recomputed_totals_kernel"}
    assert compiled == all_kernel_names() - in_gluon - with_tma, all_kernel_names() - compiled
    for call in product_calls() if target.backend == "cuda" else ():
        check_the_tiled_products(call, target)


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
