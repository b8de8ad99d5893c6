"""Sweeps: they try an op's other plans, and store the fastest that is exact. Nothing here runs in training."""
