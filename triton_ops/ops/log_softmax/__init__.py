"""The log-softmax ops that start from logits, and what they share with those that start from hidden states."""
