"""Imported once by the server from which workers are forked, so that none of them has to repeat this work."""

from triton.runtime.cache import triton_key

import triton_ops.autotune.trial  # noqa: F401

triton_key()  # hashes all of Triton, which takes most of a second
