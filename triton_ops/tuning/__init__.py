"""The config store, its lookup, and the sweeps that fill it. It knows no particular op."""
