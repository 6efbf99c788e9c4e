"""Passes over the rows of a source, which produce aggregates."""
