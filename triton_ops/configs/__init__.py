"""Stored block configs: their format, their files and their lookup. It knows no op."""
