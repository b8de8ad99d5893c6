"""Where configs are stored."""

import os
from pathlib import Path

FOLDER_VARIABLE = "TRITON_OPS_CONFIG_DIR"

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the folder inside the package, and a checkout beside it.
SHIPPED = (_PACKAGE if (_PACKAGE / "autotune_configs").is_dir() else _PACKAGE.parent) / "autotune_configs"


def folders() -> dict[str, Path]:
    """By name, in the order of lookup. Sweeps write to the first."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "triton-ops" / "configs"
    chosen = os.environ.get(FOLDER_VARIABLE, "").strip()
    first = {FOLDER_VARIABLE: Path(os.path.abspath(os.path.expanduser(chosen)))} if chosen else {}
    return {**first, "user cache": cache, "shipped": SHIPPED}


def is_shipped(path: Path) -> bool:
    return path.is_relative_to(SHIPPED)


def writable_folder() -> Path:
    return next(iter(folders().values()))


def stored_files() -> list[Path]:
    return [path for folder in dict.fromkeys(folders().values()) for path in sorted(folder.glob("*/*.json"))]
