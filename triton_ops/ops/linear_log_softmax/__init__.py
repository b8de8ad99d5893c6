"""The log-softmax ops that start from hidden states, and never hold the logits."""
