"""`top_p_mask`."""
