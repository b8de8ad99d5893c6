"""Where configs are stored."""

import os
from collections.abc import Sequence
from pathlib import Path

from triton_ops.tuning.store import folder_name

FOLDER_VARIABLE = "TRITON_OPS_CONFIG_DIR"

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the folder inside the package, and a checkout beside it.
SHIPPED = (_PACKAGE if (_PACKAGE / "autotune_configs").is_dir() else _PACKAGE.parent) / "autotune_configs"


def folders() -> dict[str, Path]:
    """Returns the folders by name, in the order of lookup. Sweeps write to the first."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "triton-ops" / "configs"
    chosen = os.environ.get(FOLDER_VARIABLE, "").strip()
    first = {FOLDER_VARIABLE: Path(os.path.abspath(os.path.expanduser(chosen)))} if chosen else {}
    return {**first, "user cache": cache, "shipped": SHIPPED}


def is_shipped(path: Path) -> bool:
    return path.is_relative_to(SHIPPED)


def writable_folder() -> Path:
    return next(iter(folders().values()))


def why_no_folder(folder: Path) -> str | None:
    """A folder that does not exist yet is no fault, because a sweep makes it."""
    if os.path.isfile(folder):
        name = next(name for name, each in folders().items() if each == folder)
        return f"{folder} ({name}) is a file, not a folder. Configs are read from FOLDER/GPU/OP.json"
    return None


def stored_files(searched: Sequence[Path] = ()) -> list[Path]:
    """Lists the files in these folders, or by default in all the `folders`. Stray files are among them."""
    return [path for folder in dict.fromkeys(searched or folders().values()) for path in _files_in(folder)]


def stray_files(folder: Path, gpu_name: str, op: str) -> list[Path]:
    """Lists the files that seem to be meant for this GPU and op, but that no lookup reads."""
    return [
        path
        for path in _files_in(folder)
        if op_of(path) == op and why_stray(path)
        if path.parent == folder or folder_name(path.parent.name) == folder_name(gpu_name)
    ]


def op_of(path: Path) -> str:
    return path.name.lower().partition(".")[0].strip()


def why_stray(path: Path) -> str | None:
    if path.parent in folders().values():
        return f"it must be in a folder that is named after its GPU, such as {folder_name('NVIDIA H100 80GB HBM3')}"
    wanted = Path(folder_name(path.parent.name), f"{op_of(path)}.json")
    return None if path.parts[-2:] == wanted.parts else f"its name must be exactly {wanted}"


def _files_in(folder: Path) -> list[Path]:
    pattern = "[!.]*.[jJ][sS][oO][nN]"
    return sorted([*folder.glob(pattern), *folder.glob(f"*/{pattern}")])
