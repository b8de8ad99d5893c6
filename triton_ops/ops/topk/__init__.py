"""`topk` and `in_top_k`.

Top-k is large enough to have its problem in `problem.py` and its heuristic in `heuristic.py`. Its `plan.py` puts
together the launches of `algorithms.py` and `sorting.py`, whose kernels share `arguments.py`.
"""
