"""Chains of elementwise steps as values. `inference` gives a `program` its types, and `lowering` its `values`."""
