"""`topk`: a call goes from `checks` to `planning` to a launch."""
