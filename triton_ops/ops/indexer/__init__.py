"""The indexer of top-k attention: `indexer_topk` chooses each query's keys.

`indexer_backward.py` has the gradients of its scores, which have no public function, and `backward_plan.py` their
launches.
"""
