"""The language-model head: log-probabilities at a few classes, and the cross-entropy.

`log_softmax.py` has the ops on logits. `linear_log_softmax.py` and `cross_entropy.py` have those that start from hidden
states. Each has its backward pass in a file beside it, and `temperature.py` has the gradient of a temperature.
`counted.py` leaves ignored tokens out, and `matmuls.py` goes from the logits' gradient to those of the factors.
"""
