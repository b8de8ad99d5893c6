"""`linear_topk`."""
