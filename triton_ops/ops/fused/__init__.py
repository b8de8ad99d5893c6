"""The training ops built on top-k. Each is a `FusedCall`, which `registration` turns into a registered op."""
