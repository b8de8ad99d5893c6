"""`topk` and `in_top_k`. Each config of `configs.py` names an algorithm, which has a file in `kernels/`."""
