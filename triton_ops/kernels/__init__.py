"""Triton code only. Nothing here checks input or chooses a config."""
