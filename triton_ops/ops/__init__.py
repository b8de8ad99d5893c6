"""The ops, a folder for each family. A family may build on those before it, in this order: elementwise, topk,
thresholds, sparse, head, moe, indexer, attention.

    <op>.py       a public function and its description
    base.py       what several descriptions share
    configs.py    the problem, the configs and the heuristic that picks one
    space.py      which configs are legal, and which a sweep tries
    plan.py       the launches for a problem and a config
    reference.py  the same results in plain torch
    cases.py      the flags, inputs and baselines, which `import triton_ops` does not load
    kernels/      the Triton code

`common/` has the host code that several families use.
"""
