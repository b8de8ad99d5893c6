"""Imported once by the server from which workers are forked, so that none of them has to repeat this work."""

import triton_ops.tuning.sweeps.trial  # noqa: F401
from triton_ops.core.compat import hash_triton

hash_triton()
