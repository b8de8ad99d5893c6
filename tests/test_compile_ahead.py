import pytest
from compile_ahead import TARGETS
from support import ROOT, run_python


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_with_wide_loads(target):
    result = run_python(ROOT / "tests" / "compile_ahead.py", target)
    assert result.returncode == 0, result.stderr


def test_a_kernels_cache_key_does_not_depend_on_what_the_process_did_before():
    script = """if True:
        import sys
        from pointwise_plans import plan_for as pointwise_plan
        from topk_support import plan_for, torch
        from triton_ops.runtime.compilation import _Source, variant_of
        a = torch.empty(8, device="meta")
        plans = [plan_for((4096, n), 64) for n in (4096, 32768, 65536)]
        plans += [pointwise_plan(op, a, a) for op in ("mul", "pow")]
        variants = [variant_of(plan.launches[0]) for plan in plans[:: int(sys.argv[1])]]
        print(*sorted(_Source(variant).hash() for variant in dict.fromkeys(variants)))
    """
    forwards, backwards = (run_python("-c", script, step).stdout.split() for step in (1, -1))
    assert forwards == backwards
    assert len(set(forwards)) == 5
