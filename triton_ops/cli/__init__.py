"""The `triton-ops` command."""
