"""Triton kernels for choosing things on a GPU."""

from triton_ops.ops.topk.api import topk

__version__ = "0.1.0"
__all__ = ["topk"]
