"""The options that describe calls and GPUs, which several commands share."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
import typer

from triton_ops.configs.files import StoreError, folder_name, read_gpu
from triton_ops.configs.folders import stored_files
from triton_ops.configs.notation import Flags
from triton_ops.runtime.device import DEFAULT_MULTIPROCESSORS, INTERPRETED, Gpu, gpu_of

Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="SIZES", help="Such as 4096x32768: topk's input, or another op's result."),
]
Ks = Annotated[list[str] | None, typer.Option("--k", metavar="K", help="For topk: how many to take.")]
Dtypes = Annotated[
    list[str] | None, typer.Option("--dtype", metavar="DTYPE", help="Such as bf16 or int64. [default: float32]")
]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="DIM", help="For topk: the dimension. [default: -1]")]
Smallest = Annotated[bool, typer.Option("--smallest", help="For topk: largest=False.")]
Unsorted = Annotated[bool, typer.Option("--unsorted", help="For topk: sorted=False.")]
Operands = Annotated[
    list[str] | None,
    typer.Option(
        "--operand", metavar="NAME=TEXT", help="For other ops: an operand that differs, such as b=8192 or b=pyfloat."
    ),
]
GpuName = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="A GPU model, or part of its name, in place of this one.")
]


def flags_of(**given: Sequence[str] | bool | None) -> Flags:
    return {
        name: [""] if isinstance(values, bool) else [value.strip().lower() for value in values]
        for name, values in given.items()
        if values
    }


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Unlike typer's own errors, these do not repeat the usage, which would bury the cause."""
    try:
        yield
    except (ValueError, StoreError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def local_device(index: int = 0) -> torch.device | None:
    """Where the kernels run on this machine, if anywhere."""
    if INTERPRETED:
        return torch.device("cpu")
    return torch.device("cuda", index % torch.cuda.device_count()) if torch.cuda.is_available() else None


def stored_gpus() -> dict[str, Gpu]:
    """By the name of the folder."""
    gpus: dict[str, Gpu] = {}
    for path in stored_files():
        with contextlib.suppress(StoreError):
            if path.parent.name not in gpus and (gpu := read_gpu(path)):
                same_model = folder_name(gpu.name) == path.parent.name  # not so in a folder copied from another GPU's
                gpus[path.parent.name] = gpu if same_model else gpu._replace(name=path.parent.name)
    return gpus


def matches(name: str, folder: str) -> bool:
    """By whole words, so that A10 is not A100."""
    return set(folder_name(name).split("-")) <= set(folder.split("-"))


def named_gpu(name: str) -> Gpu:
    """A model for which nothing is stored is planned for as an H100 is."""
    if not folder_name(name):
        raise ValueError(f"--gpu must name a GPU model, such as H100, not {name!r}")
    known = stored_gpus()
    if device := local_device():
        known[folder_name(gpu_of(device).name)] = gpu_of(device)
    if folder_name(name) in known:
        return known[folder_name(name)]
    found = [gpu for folder, gpu in known.items() if matches(name, folder)]
    if len(found) > 1:
        raise ValueError(f"--gpu {name!r} could be any of {', '.join(repr(gpu.name) for gpu in found)}")
    return found[0] if found else Gpu(name.strip(), DEFAULT_MULTIPROCESSORS)
