"""The language-model head: log-probabilities at a few classes, from logits or straight from hidden states.

`log_softmax.py` has the ops on logits, and `linear_log_softmax.py` those that never hold them. Each has its backward
pass in a file beside it, and `temperature.py` has the gradient of a temperature.
"""
