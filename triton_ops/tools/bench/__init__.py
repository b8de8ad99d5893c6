"""Measuring speed: workloads, timing and results."""
