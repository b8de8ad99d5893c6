import pytest

from tests.device.compile_ahead import TARGETS
from tests.ops.topk.support import plan_for
from tests.support import run_python
from triton_ops.core.compilation import check_size


def test_a_kernels_cache_key_does_not_depend_on_what_the_process_did_before():
    script = """if True:
        import sys
        from tests.ops.elementwise.plans import plan_for as pointwise_plan
        from tests.ops.topk.support import plan_for, torch
        from triton_ops.core.compilation import variant_of
        a = torch.empty(8, device="meta")
        plans = [plan_for((4096, n), 64) for n in (4096, 32768, 65536)]
        plans += [pointwise_plan(op, a, a) for op in ("mul", "pow")]
        variants = [variant_of(plan.launches[0]) for plan in plans[:: int(sys.argv[1])]]
        print(*sorted(variant.source.hash() for variant in dict.fromkeys(variants)))
    """
    forwards, backwards = (run_python("-c", script, step).stdout.split() for step in (1, -1))
    assert forwards == backwards
    assert len(set(forwards)) == 5


def test_a_launch_overlaps_only_if_its_kernel_waits():
    script = """if True:
        from tests.device.compile_ahead import TARGETS
        from tests.ops.topk.support import plan_for
        from triton_ops.core.compilation import variant_of
        launch = next(each for each in plan_for((1, 65536), 4).launches if each.pdl)
        binary = variant_of(launch).compile(TARGETS["sm_90"])
        print(binary.metadata.launch_pdl, "griddepcontrol.wait" in binary.asm["ptx"])
    """
    result = run_python("-c", script, TRITON_OVERRIDE_ARCH="sm80")
    assert result.stdout.split() == ["False", "False"], result.stderr


def test_a_cache_that_keeps_only_binaries_gets_the_fast_histogram_too(tmp_path):
    script = """if True:
        from tests.device.compile_ahead import TARGETS
        from tests.ops.topk.support import plan_for
        from triton_ops.core.compilation import variant_of
        launch = next(each for each in plan_for((1, 2**24), 2**14).launches if "byte" in each.named)
        binary = variant_of(launch).compile(TARGETS["sm_90"])
        print(binary.name, "ptx" in binary.asm, "VOTE.ANY R" in binary.asm["sass"])
    """
    result = run_python("-c", script, TRITON_STORE_BINARY_ONLY="1", TRITON_CACHE_DIR=str(tmp_path))
    assert result.stdout.split() == ["radix_count_kernel", "False", "False"], result.stderr


def test_the_driver_is_asked_for_shared_memory_that_triton_does_not_count():
    script = """if True:
        import re
        from tests.device.compile_ahead import TARGETS
        from tests.ops.topk.support import plan_for
        from triton_ops.core import compilation
        (launch,) = plan_for((4096, 512), 100).launches
        for compilation._UNASKED_SHARED_BYTES in (48 * 1024, 1024):
            binary = compilation.variant_of(launch).compile(TARGETS["sm_90"])
            print(binary.metadata.shared, binary.packed_metadata[2])
        print(sum(map(int, re.findall(r"smem.(\\d+)", binary.asm["ptx"]))))
    """
    result = run_python("-c", script)
    unclaimed, launched, claimed, still_launched, declared = map(int, result.stdout.split())
    assert unclaimed == launched == still_launched
    assert 1024 < declared <= claimed - launched < declared + 2048  # the system keeps 1 KB


def test_rocm_is_not_given_more_threads_than_it_counts():
    (launch,) = plan_for((2**28, 256), 200, sorted=False).launches
    check_size(launch, TARGETS["sm_90"])
    with pytest.raises(RuntimeError, match=r"input is too large: .* a launch on ROCm has 4294967295"):
        check_size(launch, TARGETS["gfx942"])


def test_no_bit_depends_on_tritons_defaults():
    script = """if True:
        from tests.device.compile_ahead import TARGETS, UNNAMED_GPU, parse_line, torch, variant_of
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        for line in ("grouped_linear --shape 64x32 --experts 2 --n 64", "moe_dispatch --shape 8x8 --k 2 --experts 2"):
            (call,) = parse_line(line)
            for launch in call.plan(call.problem(UNNAMED_GPU), None).launches:
                binary = variant_of(launch).compile(TARGETS["sm_90"])
                print(binary.metadata.enable_fp_fusion, binary.asm["ttir"].count("inputPrecision = tf32x3"))
    """
    result = run_python("-c", script, TRITON_F32_DEFAULT="tf32x3", TRITON_ALWAYS_COMPILE="1")
    assert (set(result.stdout.splitlines()), result.stderr) == ({"False 0"}, "")
