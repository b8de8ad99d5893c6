"""The kernels of the indexer."""
