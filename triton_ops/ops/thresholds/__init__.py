"""`kthvalue`, `median`, `quantile`, `topk_mask` and `top_p_mask`: the ops that find where a row is cut, or keep it up
to there.
"""
