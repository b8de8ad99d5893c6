"""`kthvalue`, `median` and `quantile`, and what the masks that cut a row share with them."""
