"""Finding the one element at which a row is cut, by its rank or by the probability before it. No winners are listed."""
