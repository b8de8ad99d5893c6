"""Chains of elementwise steps as values: `primitives` and `program` are typed by `inference`, and `lowering` makes
`values`.
"""
