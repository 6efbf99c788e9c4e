"""The HTML report: Findings become sections of charts and tables, which one template lays out."""
