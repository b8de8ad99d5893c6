"""`triton-ops env`."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch
import triton
from torch.utils import collect_env

import triton_ops
from triton_ops.tools.cli.configs import survey
from triton_ops.tools.cli.terminal import new_console, say
from triton_ops.tuning.folders import FOLDER_VARIABLE, folders, stored_files, why_no_folder

# By name, because a report goes to strangers and other variables may hold secrets.
_VARIABLES = (
    FOLDER_VARIABLE,
    "TRITON_INTERPRET",
    "TRITON_CACHE_DIR",
    "TRITON_PTXAS_PATH",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)


def env() -> None:
    """Print what a bug report needs."""
    console = new_console()
    for line in (*_software(), *_gpus(), *_store()):
        say(console, line)


def _software() -> Iterator[str]:
    yield f"triton-ops: {triton_ops.__version__} in {Path(triton_ops.__file__).parent}"
    yield from (f"{module.__name__}: {module.__version__}" for module in (torch, triton, numpy))
    yield f"Python: {platform.python_version()} on {platform.platform()}, {len(os.sched_getaffinity(0))} cores"
    yield from (f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)


def _gpus() -> Iterator[str]:
    yield f"ROCm: {torch.version.hip}" if torch.version.hip else f"CUDA: {torch.version.cuda or 'not in this torch'}"
    if not torch.cuda.is_available():
        yield "GPU: none"
        return
    yield f"Driver: {collect_env.get_nvidia_driver_version(collect_env.run) or 'unknown'}"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {size}"


def _store() -> Iterator[str]:
    for name, folder in folders().items():
        yield f"Configs, {name}: {folder}{'' if os.path.exists(folder) else ' (does not exist)'}"
        if fault := why_no_folder(folder):
            yield f"  {fault}"
        for path in stored_files():
            if folder in path.parents[:2]:
                entries, faults = survey(path)
                unusable = f", {len(faults)} not ({faults[0]})" if faults else ""
                yield f"  {path.relative_to(folder)}: {len(entries)} usable" + unusable
