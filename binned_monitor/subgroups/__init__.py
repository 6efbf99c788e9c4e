"""The search for subgroups in which the model has degraded."""
