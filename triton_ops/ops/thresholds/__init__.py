"""`kthvalue`, the medians, the quantiles, `topk_mask` and `top_p_mask`, which all find where a row is cut.

`configs.py` and `plan.py` are those of the ranks. Top-p has its own in `top_p_configs.py` and `top_p_plan.py`.
"""
