"""The GPU that is here, and those that a user names."""

import contextlib
from typing import Annotated

import torch
import typer

from triton_ops.core.gpu import INTERPRETED, Gpu, gpu_of, is_part_of, model_named
from triton_ops.tuning.folders import stored_files, why_stray
from triton_ops.tuning.store import StoreError, folder_name, read_gpu

GpuName = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="A GPU model, or part of its name, in place of this one.")
]


def local_device(index: int = 0) -> torch.device | None:
    """Where the kernels run on this machine, if anywhere."""
    if INTERPRETED:
        return torch.device("cpu")
    return torch.device("cuda", index % torch.cuda.device_count()) if torch.cuda.is_available() else None


def stored_gpus() -> dict[str, Gpu]:
    """Gives the GPUs that have stored configs, by the name of their folder."""
    gpus: dict[str, Gpu] = {}
    for path in stored_files():
        with contextlib.suppress(StoreError):
            if path.parent.name not in gpus and not why_stray(path) and (gpu := read_gpu(path)):
                same_model = folder_name(gpu.name) == path.parent.name  # not so in a folder copied from another GPU's
                gpus[path.parent.name] = gpu if same_model else gpu._replace(name=path.parent.name)
    return gpus


def named_gpu(name: str) -> Gpu:
    """The one that is here or has stored configs, or else what is known of a model of that name."""
    if not folder_name(name):
        raise ValueError(f"--gpu must name a GPU model, such as H100, not {name!r}")
    known = stored_gpus()
    if device := local_device():
        known[folder_name(gpu_of(device).name)] = gpu_of(device)
    if folder_name(name) in known:
        return known[folder_name(name)]
    found = [gpu for folder, gpu in known.items() if is_part_of(name, folder)]
    if len(found) > 1:
        raise ValueError(f"--gpu {name!r} could be any of {', '.join(repr(gpu.name) for gpu in found)}")
    return found[0] if found else model_named(name.strip())
