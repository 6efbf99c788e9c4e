"""The reference: selection, serialization and compatibility with a job."""
