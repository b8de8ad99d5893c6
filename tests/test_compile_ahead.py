import pytest
from compile_ahead import TARGETS
from support import ROOT, run_python


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_with_wide_loads(target):
    result = run_python(ROOT / "tests" / "compile_ahead.py", target)
    assert result.returncode == 0, result.stderr
