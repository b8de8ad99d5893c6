"""DTensors, DDP and FSDP2 in real processes. The checks are in `on_ranks.py`."""

from pathlib import Path

import pytest

from tests.support import run_python

SCRIPT = Path(__file__).with_name("on_ranks.py")


@pytest.mark.parametrize(
    ("backend", "device", "ranks"),
    [
        ("gloo", "cpu", 4),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_ranks_agree_with_one_device(backend, device, ranks):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    result = run_python(SCRIPT, backend, device, ranks, **loopback, **hidden)
    assert result.returncode == 0, result.stderr[-5000:]
    assert result.stdout.count("check_") == ranks * SCRIPT.read_text().count("\ndef check_")
