"""The statistical model of a series. Every function takes and returns arrays."""
