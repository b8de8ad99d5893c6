"""The options that describe calls and GPUs, which several commands share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
import typer

from triton_ops.configs.files import StoreError, folder_name, read_gpu
from triton_ops.configs.folders import stored_files
from triton_ops.runtime.device import DEFAULT_MULTIPROCESSORS, INTERPRETED, Gpu, gpu_of


def _values(flag: str, metavar: str, help: str) -> Any:
    return Annotated[list[str] | None, typer.Option(flag, metavar=metavar, help=help)]


def _switch(flag: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(flag, help=help)]


_CALL_OPTIONS = {
    "shape": _values("--shape", "SIZES", "Such as 4096x32768: the input, or an elementwise op's result."),
    "k": _values("--k", "K", "How many to take."),
    "dtype": _values("--dtype", "DTYPE", "Such as bf16 or int64. [default: float32]"),
    "dim": _values("--dim", "DIM", "For topk and topk_mask: the dimension. [default: -1]"),
    "by": _values("--by", "WHAT", "For topk and topk_mask: value or abs. [default: value]"),
    "smallest": _switch("--smallest", "For topk: largest=False."),
    "unsorted": _switch("--unsorted", "For topk: sorted=False."),
    "lengths": _switch("--lengths", "For topk: with a length for each row."),
    "score": _values("--score", "NAME", "For moe_route: softmax or sigmoid. [default: softmax]"),
    "bias": _switch("--bias", "For moe_route: with a bias."),
    "groups": _values("--groups", "COUNT", "For moe_route. [default: 1]"),
    "top_groups": _values("--top-groups", "COUNT", "For moe_route. [default: 1]"),
    "operand": _values("--operand", "NAME=TEXT", "For elementwise ops: one that differs, such as b=8192 or b=pyfloat."),
}
GpuName = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="A GPU model, or part of its name, in place of this one.")
]


def describing_calls(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that describe calls, and hands them to it as its parameter `flags`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        given = {name.replace("_", "-"): arguments.pop(name) for name in _CALL_OPTIONS}
        flags = {
            name: [""] if values is True else [value.strip().lower() for value in values]
            for name, values in given.items()
            if values
        }
        command(flags=flags, **arguments)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _CALL_OPTIONS.items()
    ]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (own[0], *added, *own[1:])]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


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
