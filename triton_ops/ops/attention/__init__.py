"""Attention over the keys that an indexer chose: `sparse_attention`.

`attention_backward.py` has its gradients, and `attention_probs.py` the probabilities that it may return. Neither has a
public function. `heuristic.py` picks an algorithm for each pass, and `plan.py` hands it to one of these:

    gather_plan.py   a program for each query. `key_plan.py` has its ways to the keys' gradient
    blocks_plan.py   a program for each block of keys
    masked_plan.py   flash attention under a bitmask

The first two take the queries in the chunks of `lists.py`. `arguments.py` has what all three share.
"""
