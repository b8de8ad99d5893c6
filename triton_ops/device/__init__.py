"""Triton functions that several families use. Nothing here checks input or chooses a config.

    Addressing   rows, windows, segments, loads, layout, clear
    Selection    keys, entries, bitmasks, bitonic, rounds, radix, histogram, counting_sort, runs
    Arithmetic   conversion, unary, softmax, matmul (the GEMM main loop, with TMA), reductions
    Hardware     smem (shared memory), pdl (programmatic dependent launch), target, portable, gluon

A kernel's docstring gives its tensors' shapes as `inputs -> outputs`. A `Rows` argument has the strides of each.
"""
