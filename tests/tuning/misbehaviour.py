"""Functions for worker processes, which find them by importing this module."""

import os
import signal
import time

import torch

from triton_ops.tuning.sweeps import trial

_find_fault = trial.find_fault


def find_fault_or_misbehave(setting, config):
    """Blocks of 2, 4 and 8 warps crash, hang and run out of memory."""
    on_gpu = setting.device.type == "cuda"
    if config.warps == 2:
        if on_gpu:  # an assertion on the device, after which every CUDA call of the process fails
            torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
        os.kill(os.getpid(), signal.SIGKILL)
    if config.warps == 4:
        time.sleep(600)
    if config.warps == 8:
        if on_gpu:
            torch.empty(2**40, device="cuda")
        raise torch.OutOfMemoryError
    return _find_fault(setting, config)


def always_wrong(setting, config):
    return "was wrong"
