"""Formulas over tallies, each with its needs, its range and its direction."""
