"""`kthvalue`, `median`, `quantile`, `topk_mask` and `top_p_mask`, which all find where a row is cut."""
