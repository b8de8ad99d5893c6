"""Reads the tensor that a user gives with `--input`."""

from pathlib import Path

import torch


def load_tensor(path: Path, device: torch.device) -> torch.Tensor:
    try:
        saved = torch.load(path, map_location=device, weights_only=True)
    except torch.OutOfMemoryError:
        raise _refusal(path, "does not fit in the GPU's memory") from None
    except Exception as error:  # torch raises a dozen kinds for a file that is not its own
        cause = "is damaged, holds objects other than tensors, or was not written by torch.save"
        raise _refusal(path, f"{cause} ({type(error).__name__})") from None
    if not isinstance(saved, torch.Tensor):
        raise _refusal(path, f"holds a {type(saved).__name__}, not one tensor")
    if saved.is_meta:
        raise _refusal(path, "holds a meta tensor, which has a shape but no values")
    if saved.is_nested:
        raise _refusal(path, "holds a nested tensor, not a dense one")
    if saved.numel() == 0 or saved.ndim == 0:
        raise _refusal(path, f"holds a tensor of shape {list(saved.shape)}, which has nothing to choose from")
    return saved.detach()


def _refusal(path: Path, cause: str) -> ValueError:
    return ValueError(f"--input {path} {cause}. Save the input with torch.save(tensor, FILE).")
