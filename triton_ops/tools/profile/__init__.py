"""Finds what triton-ops could replace in a training script, and what that could gain."""
