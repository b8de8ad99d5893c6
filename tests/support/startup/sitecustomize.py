"""Runs first in every Python process that a test starts. Looking for garbage would take a quarter of its time."""

import gc

gc.set_threshold(100_000)
