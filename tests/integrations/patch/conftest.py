import pytest

from tests.support import DEVICE
from triton_ops.core import entry


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch):
    """Whole models would take it minutes. The kernels have their own tests, and run here too on a GPU."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr("triton_ops.core.op.runs_kernels", lambda device: False)
    entry.drop_plans()
    yield
    entry.drop_plans()
