"""From tables and files to clean arrays."""
