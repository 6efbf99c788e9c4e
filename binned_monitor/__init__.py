"""The private parts of binned_metrics.py. docs/architecture.md is the map."""

VERSION = "3.0.0"
