"""From the State and the reference to Measurements."""
